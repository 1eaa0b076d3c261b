"""A matmul of many rows with one shared matrix, as a JAX primitive.

Under `vmap` an ordinary matmul gains an axis, so the matrix's gradient contracts two axes, for which XLA makes a
transposed copy of an operand. Here all axes that share the matrix are flattened into the rows, so the result and its
derivatives of any order are each one plain matmul. They are flattened only during lowering: any earlier, and a scan
would save each flattened operand again as a residual.

The primitives' names and parameters enter the digests in stored training folders, so they must not change.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dam_kernels.jaxprs.equations import varying_axes

_FEW_ROWS = 32
_LARGE_SIDE = 32  # bfloat16 matmuls with all sides at least this long use the CPU's native bfloat16 kernels


def shared_product(
    rows: jax.Array, matrix: jax.Array, axis: int, precision: Any, dtype: Any, stacked: int = 0
) -> jax.Array:
    """Contracts the last axis of `rows` with `axis` (0 or 1) of `matrix`, accumulating in `dtype`.

    The first `stacked` axes of both are batch axes. After those, all of the matrix's axes but the last
    are its axis 0.
    """
    params = {"axis": axis, "stacked": stacked, "dtype": jnp.dtype(dtype)}
    if _is_on_a_mesh(rows, matrix):
        return _plain_product(rows, matrix, precision=precision, **params)
    # Read now, as dot_general does: the user's `default_matmul_precision` block may have ended by lowering time.
    return _product.bind(rows, matrix, precision=precision or jax.default_matmul_precision.value, **params)


def shared_gradient(a: jax.Array, b: jax.Array) -> jax.Array:
    """aᵀ·b over the rows of all axes but the last: the gradient of a shared matrix."""
    params = {"stacked": 0, "dtype": jnp.result_type(a, b), "precision": jax.default_matmul_precision.value}
    a, b = a.astype(params["dtype"]), b.astype(params["dtype"])
    return _plain_gradient(a, b, **params) if _is_on_a_mesh(a, b) else _gradient.bind(a, b, **params)


def _is_on_a_mesh(*operands: jax.Array) -> bool:
    """Whether an operand is sharded or varying. The matmul is then left to JAX's own rules, which track that."""
    return any(varying_axes(aval) or any(aval.sharding.spec) for aval in map(jax.typeof, operands))


def _contract(a: jax.Array, b: jax.Array, axes: tuple[int, int], stacked: int, precision: Any, dtype: Any) -> jax.Array:
    a, b = (lax.collapse(x, stacked, x.ndim - 1) for x in (a, b))
    numbers = ((stacked + axes[0],), (stacked + axes[1],)), (tuple(range(stacked)),) * 2
    return lax.dot_general(a, b, numbers, precision, dtype)


def _mapped_first(operands: tuple[jax.Array, ...], axes: tuple[Any, ...]) -> list[jax.Array]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    return [lax.broadcast(x, (size,)) if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(operands, axes)]


def _row_major(x: jax.Array) -> jax.Array:
    """Forces a row-major copy. XLA treats a transpose as a layout, for which its CPU library has no bfloat16 kernel."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _bilinear(
    name: str, plain: Any, on_cpu: Any, shape: Any, cotangents: tuple[Any, Any], batched: Callable[..., Any]
) -> Primitive:
    def on_cpu_in_float32(a: jax.Array, b: jax.Array, **params: Any) -> jax.Array:
        # XLA's CPU library accumulates large, plain bfloat16 matmuls in float32, but some of its other paths cannot.
        # For those the operands are upcast, which changes no value.
        sides = [side for x in (a, b) for side in (math.prod(x.shape[params["stacked"] : -1]), x.shape[-1])]
        is_large = min(sides) >= _LARGE_SIDE
        if is_large and a.dtype == b.dtype == jnp.bfloat16 and params["dtype"] in (jnp.float32, jnp.bfloat16):
            return on_cpu(_row_major(a), _row_major(b), **params | {"dtype": jnp.float32}).astype(params["dtype"])
        common = max(a.dtype, params["dtype"], key=lambda dtype: dtype.itemsize)
        return on_cpu(a.astype(common), b.astype(common), **params)

    primitive = Primitive(name)
    primitive.def_impl(plain)
    primitive.def_abstract_eval(
        lambda a, b, **params: a.update(shape=shape(a, b, **params), dtype=params["dtype"], weak_type=False)
    )
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu_in_float32, multiple_results=False), platform="cpu")
    ad.defbilinear(primitive, *cotangents)
    batching.primitive_batchers[primitive] = batched
    return primitive


# The matmul.


def _product_shape(rows: Any, matrix: Any, *, axis: int, stacked: int, **_: Any) -> tuple[int, ...]:
    return *rows.shape[:-1], math.prod(matrix.shape[stacked:-1]) if axis else matrix.shape[-1]


def _plain_product(rows: jax.Array, matrix: jax.Array, *, axis: int, **params: Any) -> jax.Array:
    return _contract(rows, matrix, (1, axis), **params).reshape(_product_shape(rows, matrix, axis=axis, **params))


def _product_on_cpu(rows: jax.Array, matrix: jax.Array, *, axis: int, stacked: int, **params: Any) -> jax.Array:
    # The CPU library repacks a right operand that is transposed. With few rows, those are the cheaper to repack.
    shape = _product_shape(rows, matrix, axis=axis, stacked=stacked)
    count = math.prod(rows.shape[stacked:-1])
    if not (axis and count <= _FEW_ROWS and 4 * count <= shape[-1]):
        return _plain_product(rows, matrix, axis=axis, stacked=stacked, **params)
    return lax.optimization_barrier(_contract(matrix, rows, (1, 1), stacked, **params)).mT.reshape(shape)


def _rows_cotangent(cotangent: jax.Array, rows: Any, matrix: jax.Array, *, axis: int, **params: Any) -> jax.Array:
    return shared_product(cotangent.astype(matrix.dtype), matrix, 1 - axis, **params).astype(rows.aval.dtype)


def _matrix_cotangent(cotangent: jax.Array, rows: jax.Array, matrix: Any, *, axis: int, **params: Any) -> jax.Array:
    operands = rows, cotangent.astype(rows.dtype)
    result = _gradient.bind(*(operands[::-1] if axis else operands), **params)
    return result.reshape(matrix.aval.shape).astype(matrix.aval.dtype)


def _batched_product(operands: Any, axes: Any, *, stacked: int, **params: Any) -> tuple[jax.Array, int]:
    rows, matrix = operands
    if axes[1] is None:
        return shared_product(jnp.moveaxis(rows, axes[0], stacked), matrix, stacked=stacked, **params), stacked
    rows, matrix = _mapped_first(operands, axes)
    return shared_product(rows, matrix, stacked=stacked + 1, **params), 0


_product = _bilinear(
    "shared_product",
    _plain_product,
    _product_on_cpu,
    _product_shape,
    (_rows_cotangent, _matrix_cotangent),
    _batched_product,
)


# The matrix's gradient: aᵀ·b, over all rows.


def _gradient_shape(a: Any, b: Any, *, stacked: int, **_: Any) -> tuple[int, ...]:
    return *a.shape[:stacked], a.shape[-1], b.shape[-1]


def _plain_gradient(a: jax.Array, b: jax.Array, **params: Any) -> jax.Array:
    return _contract(a, b, (0, 0), **params)


def _gradient_on_cpu(a: jax.Array, b: jax.Array, *, stacked: int, **params: Any) -> jax.Array:
    # In JAX 0.10 the fast CPU library takes no transposed left operand, and the other is slow on many small matrices.
    if not stacked and a.dtype != jnp.bfloat16:
        return _plain_gradient(a, b, stacked=stacked, **params)
    rows, a_width, b_width = math.prod(a.shape[stacked:-1]), a.shape[-1], b.shape[-1]
    if rows * b_width + a_width * b_width < rows * a_width:  # less to transpose: b, and then the result
        return lax.optimization_barrier(_gradient_on_cpu(b, a, stacked=stacked, **params)).mT
    transposed = _row_major(lax.collapse(a, stacked, a.ndim - 1).mT)
    return _contract(transposed, b, (1, 0), stacked, **params)


def _first_cotangent(cotangent: jax.Array, a: Any, b: jax.Array, **params: Any) -> jax.Array:
    return shared_product(b, cotangent.astype(b.dtype), 1, **params).astype(a.aval.dtype)


def _second_cotangent(cotangent: jax.Array, a: jax.Array, b: Any, **params: Any) -> jax.Array:
    return shared_product(a, cotangent.astype(a.dtype), 0, **params).astype(b.aval.dtype)


def _batched_gradient(operands: Any, axes: Any, *, stacked: int, **params: Any) -> tuple[jax.Array, int]:
    return _gradient.bind(*_mapped_first(operands, axes), stacked=stacked + 1, **params), 0


_gradient = _bilinear(
    "shared_gradient",
    _plain_gradient,
    _gradient_on_cpu,
    _gradient_shape,
    (_first_cotangent, _second_cotangent),
    _batched_gradient,
)
