"""Many rows times a matrix that they share, as a primitive.

Under `vmap` an ordinary product gains an axis, so its matrix's gradient contracts two axes, and XLA answers that
by copying an operand transposed. Here all the axes that share a matrix are folded into the rows first, so the
product and its derivatives of any order are each one plain matrix product.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dam_kernels.equations import varying_axes

_primitive = Primitive("shared_product")
_gradient = Primitive("shared_product_gradient")


def shared_product(rows: jax.Array, matrix: jax.Array, axis: int, precision: Any, dtype: Any) -> jax.Array:
    """Contracts the last axis of `rows` with `axis` (0 or 1) of `matrix`, accumulating in `dtype`.

    `matrix` may be a stack of matrices, whose leading axes `rows` then has too.
    """
    if any(varying_axes(aval) or any(aval.sharding.spec) for aval in map(jax.typeof, (rows, matrix))):
        return _plain(rows, matrix, axis=axis, precision=precision, dtype=dtype)  # JAX's own rules track devices
    # Read now, as dot_general does: the user's `default_matmul_precision` block may have ended by lowering time.
    precision = precision or jax.default_matmul_precision.value
    return _primitive.bind(rows, matrix, axis=axis, precision=precision, dtype=jnp.dtype(dtype))


def _contract(a: jax.Array, b: jax.Array, stacked: int, axes: tuple[int, int], precision: Any, dtype: Any) -> jax.Array:
    """Of two stacks of matrices, once each has its middle axes folded into one."""
    a, b = (lax.collapse(x, stacked, x.ndim - 1) for x in (a, b))
    numbers = ((stacked + axes[0],), (stacked + axes[1],)), (tuple(range(stacked)),) * 2
    return lax.dot_general(a, b, numbers, precision, dtype)


def _plain(rows: jax.Array, matrix: jax.Array, *, axis: int, precision: Any, dtype: Any) -> jax.Array:
    folded = _contract(rows, matrix, matrix.ndim - 2, (1, axis), precision, dtype)
    return folded.reshape(*rows.shape[:-1], matrix.shape[-1 - axis])


def _result_type(rows: Any, matrix: Any, *, axis: int, precision: Any, dtype: Any) -> Any:
    return rows.update(shape=(*rows.shape[:-1], matrix.shape[-1 - axis]), dtype=dtype, weak_type=False)


def _rows_cotangent(
    cotangent: jax.Array, rows: Any, matrix: jax.Array, *, axis: int, precision: Any, dtype: Any
) -> jax.Array:
    return shared_product(cotangent.astype(matrix.dtype), matrix, 1 - axis, precision, dtype).astype(rows.aval.dtype)


def _matrix_cotangent(cotangent: jax.Array, rows: jax.Array, matrix: Any, *, axis: int, **arithmetic: Any) -> jax.Array:
    operands = rows, cotangent.astype(rows.dtype)
    result = _gradient.bind(*(operands[::-1] if axis else operands), stacked=matrix.aval.ndim - 2, **arithmetic)
    return result.astype(matrix.aval.dtype)


def _batched(operands: tuple[jax.Array, jax.Array], axes: tuple[Any, Any], **params: Any) -> tuple[jax.Array, int]:
    rows, matrix = operands
    if axes[1] is None:
        at = matrix.ndim - 2
        return shared_product(jnp.moveaxis(rows, axes[0], at), matrix, **params), at
    return shared_product(*_mapped_first(operands, axes), **params), 0


def _mapped_first(operands: tuple[jax.Array, jax.Array], axes: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    a, b = (lax.broadcast(x, (size,)) if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(operands, axes))
    return a, b


_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_plain, multiple_results=False))
ad.defbilinear(_primitive, _rows_cotangent, _matrix_cotangent)
batching.primitive_batchers[_primitive] = _batched


def _plain_gradient(a: jax.Array, b: jax.Array, *, stacked: int, precision: Any, dtype: Any) -> jax.Array:
    """aᵀ·b, over all rows."""
    return _contract(a, b, stacked, (0, 0), precision, dtype)


def _gradient_on_cpu(a: jax.Array, b: jax.Array, *, stacked: int, precision: Any, dtype: Any) -> jax.Array:
    # XLA's fast CPU library takes no transposed left operand, and its fallback is slow on many small matrices.
    if not stacked:
        return _plain_gradient(a, b, stacked=stacked, precision=precision, dtype=dtype)
    turned = lax.optimization_barrier(lax.collapse(a, stacked, a.ndim - 1).mT)
    return _contract(turned, b, stacked, (1, 0), precision, dtype)


def _gradient_type(a: Any, b: Any, *, stacked: int, precision: Any, dtype: Any) -> Any:
    return a.update(shape=(*a.shape[:stacked], a.shape[-1], b.shape[-1]), dtype=dtype, weak_type=False)


def _first_cotangent(cotangent: jax.Array, a: Any, b: jax.Array, *, stacked: int, **arithmetic: Any) -> jax.Array:
    return shared_product(b, cotangent.astype(b.dtype), 1, **arithmetic).astype(a.aval.dtype)


def _second_cotangent(cotangent: jax.Array, a: jax.Array, b: Any, *, stacked: int, **arithmetic: Any) -> jax.Array:
    return shared_product(a, cotangent.astype(a.dtype), 0, **arithmetic).astype(b.aval.dtype)


def _batched_gradient(operands: Any, axes: Any, *, stacked: int, **arithmetic: Any) -> tuple[jax.Array, int]:
    return _gradient.bind(*_mapped_first(operands, axes), stacked=stacked + 1, **arithmetic), 0


_gradient.def_impl(_plain_gradient)
_gradient.def_abstract_eval(_gradient_type)
mlir.register_lowering(_gradient, mlir.lower_fun(_plain_gradient, multiple_results=False))
mlir.register_lowering(_gradient, mlir.lower_fun(_gradient_on_cpu, multiple_results=False), platform="cpu")
ad.defbilinear(_gradient, _first_cotangent, _second_cotangent)
batching.primitive_batchers[_gradient] = _batched_gradient
