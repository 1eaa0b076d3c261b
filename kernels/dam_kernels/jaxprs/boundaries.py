"""An identity primitive that keeps XLA from inlining the jitted call before it, in every derivative too.

XLA's CPU compiler fuses a cheap operation into each of its consumers, and so duplicates it. Optimization barriers do
not stop that, because they are removed first. Along a residual stream, each consumer can end up summing all earlier
layers, depending on the order of the additions. Run time is then quadratic in the depth. Several later compiler passes
are also quadratic in the length of a computation. The GPU compiler has neither problem, and fuses nothing inside a call
that it may not inline, so only the CPU lowering marks the call.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

NAME = "call_boundary"
# With "xla_late", in newer versions, a call is optimised once for all its sites and inlined after fusion.
_INLINEABLE = "xla_late" if hasattr(jax, "Inline") else "false"


def after_call(result: jax.Array) -> jax.Array:
    return _boundary.bind(result)


def _mark_the_call(context: Any, value: Any) -> list[Any]:
    if not isinstance(value.owner, ir.Block) and value.owner.operation.name == "func.call":
        attributes = ir.DictAttr.get({"inlineable": ir.StringAttr.get(_INLINEABLE)})
        value.owner.operation.attributes["mhlo.frontend_attributes"] = attributes
    return [value]


_boundary = Primitive(NAME)
_boundary.def_impl(lambda x: x)
_boundary.def_abstract_eval(lambda x: x)
# The cotangent of one layer's result comes from the next layer's transposed call, which is so marked in its turn.
ad.deflinear2(_boundary, lambda cotangent, _: [after_call(cotangent)])
batching.defvectorized(_boundary)
mlir.register_lowering(_boundary, lambda context, value: [value], cacheable=False)
mlir.register_lowering(_boundary, _mark_the_call, platform="cpu", cacheable=False)
