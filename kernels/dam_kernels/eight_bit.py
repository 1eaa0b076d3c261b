"""An int8 matmul for inference on a CPU with VNNI, where it is over three times as fast as float32.

A language model has a few outlier features, which would use up the range of int8. So both operands are first multiplied
by an orthogonal Hadamard matrix, which spreads the outliers and leaves the result unchanged (Ashkboos et al. 2024).
"""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

_BLOCK = 64  # the size of each Hadamard transform
_MAX_INT8, _ZERO_POINT = 127, 128  # the second is the zero point of the unsigned operand


class Matrix(NamedTuple):
    transformed: Array  # `[inputs, outputs]`, in int8
    scales: Array  # of each column
    sums: Array  # of each column of `transformed`


@jax.jit
def rounded(matrix: Array) -> Matrix:
    columns, scales = _quantised(matrix.T.astype(jnp.float32))
    return Matrix(columns.T.astype(jnp.int8), scales[:, 0], columns.astype(jnp.int32).sum(1))


def matmul(x: Array, matrix: Matrix) -> Array:
    """`x @ matrix`, with a relative error of a few percent even with outlier features. It has no derivative."""
    rows, scales = _quantised(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
    whole = _bytes_product.bind((rows + _ZERO_POINT).astype(jnp.uint8), matrix.transformed) - _ZERO_POINT * matrix.sums
    return (whole.astype(jnp.float32) * scales * matrix.scales).reshape(*x.shape[:-1], -1).astype(x.dtype)


@functools.cache
def pays() -> bool:
    """Whether int8 is faster here. Without VNNI or XLA's kernel for it, it is many times slower than float32."""
    cpu = Path("/proc/cpuinfo")
    if jax.default_backend() != "cpu" or not cpu.exists() or "avx512_vnni" not in cpu.read_text():
        return False
    operands = jax.ShapeDtypeStruct((64, 512), jnp.uint8), jax.ShapeDtypeStruct((512, 512), jnp.int8)
    return "ynn_fusion" in (jax.jit(_bytes_product.bind).lower(*operands).compile().as_text() or "")


def _quantised(rows: Array) -> tuple[Array, Array]:
    """Applies the Hadamard transform and quantises each row. Returns the integer values and each row's scale."""
    block = math.gcd(rows.shape[1], _BLOCK)
    hadamard = np.ones((1, 1))
    while len(hadamard) < block:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    transformed = (rows.reshape(-1, block) @ (hadamard / math.sqrt(block)).astype(np.float32)).reshape(rows.shape)
    scales = jnp.maximum(jnp.abs(transformed).max(1, keepdims=True), 1e-30) / _MAX_INT8
    return jnp.round(transformed / scales), scales


# The instruction takes one unsigned and one signed operand. `lax.dot_general` would upcast both to 32 bits first.
_bytes_product = Primitive("bytes_product")
_bytes_product.def_impl(lambda *operands: jax.jit(_bytes_product.bind)(*operands))
_bytes_product.def_abstract_eval(
    lambda x, matrix: x.update(shape=(x.shape[0], matrix.shape[1]), dtype=np.dtype("int32"))
)


def _lowered(context: Any, x: Any, matrix: Any) -> list[Any]:
    axes = stablehlo.DotDimensionNumbers.get([], [], [1], [0])
    result = mlir.ir.RankedTensorType.get(context.avals_out[0].shape, mlir.ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(result, x, matrix, axes)]


mlir.register_lowering(_bytes_product, _lowered)
