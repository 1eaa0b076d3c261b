"""Rows times a matrix that all tasks share, as a primitive.

Under `vmap` an ordinary product gains a task axis, so its weight gradient contracts two axes, and XLA answers
that by copying an operand transposed. Here every leading axis is folded into the rows first, so the product
and both of its derivatives are each one plain matrix product over all tasks' tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dam_kernels.equations import varying_axes

_primitive = Primitive("shared_product")


def shared_product(rows: jax.Array, matrix: jax.Array, axis: int, precision: Any, dtype: Any) -> jax.Array:
    """Contracts the last axis of `rows` with `axis` of `matrix`, accumulating in `dtype`."""
    if any(varying_axes(aval) or any(aval.sharding.spec) for aval in map(jax.typeof, (rows, matrix))):
        return _plain(rows, matrix, axis=axis, precision=precision, dtype=dtype)  # JAX's own rules track devices
    # Read now, as dot_general does: the user's `default_matmul_precision` block may have ended by lowering time.
    precision = precision or jax.default_matmul_precision.value
    return _primitive.bind(rows, matrix, axis=axis, precision=precision, dtype=jnp.dtype(dtype))


def _fold(rows: jax.Array) -> jax.Array:
    return lax.collapse(rows, 0, rows.ndim - 1)


def _plain(rows: jax.Array, matrix: jax.Array, *, axis: int, precision: Any, dtype: Any) -> jax.Array:
    folded = lax.dot_general(_fold(rows), matrix, (((1,), (axis,)), ((), ())), precision, dtype)
    return folded.reshape(*rows.shape[:-1], matrix.shape[1 - axis])


def _result_type(rows: Any, matrix: Any, *, axis: int, precision: Any, dtype: Any) -> Any:
    return rows.update(shape=(*rows.shape[:-1], matrix.shape[1 - axis]), dtype=dtype, weak_type=False)


def _rows_cotangent(
    cotangent: jax.Array, rows: Any, matrix: jax.Array, *, axis: int, precision: Any, dtype: Any
) -> jax.Array:
    return shared_product(cotangent.astype(matrix.dtype), matrix, 1 - axis, precision, dtype).astype(rows.aval.dtype)


def _matrix_cotangent(
    cotangent: jax.Array, rows: jax.Array, matrix: Any, *, axis: int, precision: Any, dtype: Any
) -> jax.Array:
    operands = _fold(rows), _fold(cotangent.astype(rows.dtype))
    first, second = operands if axis == 0 else operands[::-1]
    return lax.dot_general(first, second, (((0,), (0,)), ((), ())), precision, dtype).astype(matrix.aval.dtype)


def _batched(operands: tuple[jax.Array, jax.Array], axes: tuple[Any, Any], **params: Any) -> tuple[jax.Array, int]:
    rows, matrix = operands
    if axes[1] is None:
        return shared_product(jnp.moveaxis(rows, axes[0], 0), matrix, **params), 0
    return jax.vmap(lambda x, w: _plain(x, w, **params), axes)(rows, matrix), 0


_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_plain, multiple_results=False))
ad.defbilinear(_primitive, _rows_cotangent, _matrix_cotangent)
batching.primitive_batchers[_primitive] = _batched
