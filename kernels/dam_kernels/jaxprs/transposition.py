"""Gives a function a custom reverse mode while keeping JAX's forward mode, which `jax.custom_vjp` would lose.

The function's tangent is a linear primitive. Evaluated, it is `jax.jvp` of the function. Transposed, it is the given
pullback, which sees only the function's inputs, so no other residuals are saved.

The primitive's parameter `moving` lists the active inputs, which are those with a tangent. Its name enters the digests
in stored training folders, so it must not change.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from dam_kernels.jaxprs import tracing

Arrays = list[Any]
Some = dict[int, Any]  # some of the inputs or outputs, by their position


class Function(Protocol):
    """From a list of arrays to a list of arrays. It closes over no tracer, and is hashed by its identity."""

    def __call__(self, inputs: Arrays) -> Arrays: ...

    def pullback(self, inputs: Arrays, active: Sequence[int], cotangents: Some) -> Some:
        """The cotangents of the `active` inputs. Any that is left out, here or in `cotangents`, is zero."""

    def mapped(self, inputs: Sequence[bool]) -> tuple["Function", Sequence[bool]]:
        """The function with a new leading axis on all outputs, and the inputs that need it: at least `inputs`."""


def replaced(arrays: Sequence[Any], some: Some) -> Arrays:
    return [some.get(i, array) for i, array in enumerate(arrays)]


def call(function: Function, inputs: Arrays, active_outputs: Any) -> Arrays:
    """Calls `function`. `active_outputs` maps a flag for each input with a tangent to such a flag for each output."""

    @tracing.closes_over_nothing
    def plain(inputs: Arrays) -> Arrays:
        return jax.jit(function)(inputs)  # which traces it once, for here and for the rule

    def jvp(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        flags = [tracing.is_inexact(tangent) and not isinstance(tangent, SymbolicZero) for tangent in tangents[0]]
        outputs = jax.jit(function)(primals[0])
        types = [jax.typeof(output).to_tangent_aval() for output in outputs]
        moving = tuple(i for i, is_active in enumerate(flags) if is_active)
        results = {
            i: types[i]
            for i, is_active in enumerate(active_outputs(flags))
            if is_active and tracing.is_inexact(types[i])
        }
        changes = _bind(function, primals[0], {i: tangents[0][i] for i in moving}, results) if moving else []
        return outputs, replaced(list(map(SymbolicZero, types)), dict(zip(results, changes)))

    with_rule = jax.custom_jvp(plain)
    with_rule.defjvp(jvp, symbolic_zeros=True)
    return with_rule(inputs)


def _bind(function: Function, inputs: Arrays, tangents: Some, results: Some) -> Arrays:
    params = {"function": function, "moving": tuple(tangents), "results": tuple(results.items())}
    return _tangent.bind(*inputs, *tangents.values(), **params)


def _split(operands: Sequence[Any], moving: Sequence[int]) -> tuple[Arrays, Some]:
    return list(operands[: -len(moving)]), dict(zip(moving, operands[-len(moving) :]))


def _forwards(*operands: Any, function: Function, moving: Sequence[int], results: Any) -> Arrays:
    inputs, tangents = _split(operands, moving)

    def of_active(some: Some) -> Arrays:
        outputs = function(replaced(inputs, some))
        return [outputs[i] for i, _ in results]

    return jax.jvp(of_active, ({i: inputs[i] for i in moving},), (tangents,))[1]


def _backwards(cotangents: Arrays, *operands: Any, function: Function, moving: Sequence[int], results: Any) -> Arrays:
    inputs, tangents = _split(operands, moving)
    given = {i: cotangent for (i, _), cotangent in zip(results, cotangents) if not isinstance(cotangent, ad.Zero)}
    wanted = [i for i in moving if ad.is_undefined_primal(tangents[i])]
    found = function.pullback(inputs, wanted, given) if given else {}
    return [*[None] * len(inputs), *map(found.get, moving)]


def _differentiated(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Arrays, Arrays]:
    """Derivatives of a higher order are JAX's own."""
    changes = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    start = {i: operands[i] for i in changes}
    return jax.jvp(lambda some: _forwards(*replaced(operands, some), **params), (start,), (changes,))


def _batched(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[Arrays, list[int | None]]:
    moving, results = params["moving"], params["results"]
    input_axes, tangent_axes = _split(axes, moving)
    if all(axis is None for axis in input_axes):  # many tangents at one point, as in `jacfwd`
        return jax.vmap(lambda *each: _forwards(*each, **params), tuple(axes))(*operands), [0] * len(results)
    example = next(jnp.moveaxis(operand, axis, 0) for operand, axis in zip(operands, axes) if axis is not None)
    size, mesh_axis = len(example), jax.typeof(example).sharding.spec[0]
    flags = [axis is not None or tangent_axes.get(i) is not None for i, axis in enumerate(input_axes)]
    function, wanted = params["function"].mapped(flags)

    def first(operand: Any, axis: int | None, is_mapped: bool) -> Any:
        if axis is not None:
            return jnp.moveaxis(operand, axis, 0)
        if not is_mapped or mesh_axis is None:
            return lax.broadcast(operand, (size,)) if is_mapped else operand
        wanted: Any = core.unmapped_aval(size, 0, jax.typeof(operand), mesh_axis)
        return lax.broadcast(operand, (size,), out_sharding=wanted.sharding)

    inputs, tangents = _split(list(map(first, operands, axes, [*wanted, *(wanted[i] for i in moving)])), moving)
    types = {i: core.unmapped_aval(size, 0, aval, mesh_axis) for i, aval in results}
    found = zip(types, _bind(function, inputs, tangents, types))
    # JAX requires that a tangent is mapped exactly if its primal output is.
    is_mapped = _mapped_outputs(params["function"], list(map(first, operands, axes, flags)), flags)
    return [each if is_mapped[i] else each[0] for i, each in found], [0 if is_mapped[i] else None for i in types]


def _mapped_outputs(function: Function, inputs: Arrays, flags: Sequence[bool]) -> list[bool]:
    seen: list[bool] = []

    @custom_vmap
    def probe(outputs: Arrays, inputs: Arrays) -> Arrays:
        return outputs

    @probe.def_vmap
    def record(size: int, is_mapped: Any, outputs: Arrays, inputs: Arrays) -> Any:
        seen[:] = is_mapped[0]
        return outputs, is_mapped[0]

    axes = [0 if flag else None for flag in flags]
    tracing.trace(jax.vmap(lambda inputs: probe(jax.jit(function)(inputs), inputs), (axes,)), inputs)
    return seen


_tangent = core.Primitive("tangent_with_own_transpose")
_tangent.multiple_results = True
_tangent.def_impl(_forwards)
_tangent.def_abstract_eval(lambda *_, results, **__: [aval for _, aval in results])
mlir.register_lowering(_tangent, mlir.lower_fun(_forwards, multiple_results=True))
ad.primitive_transposes[_tangent] = _backwards
ad.primitive_jvps[_tangent] = _differentiated
batching.primitive_batchers[_tangent] = _batched
