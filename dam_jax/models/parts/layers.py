"""Operations that several models use, written so that differentiating them twice stays cheap.

None has a custom derivative rule, since that would stop the engine from stacking two losses into one batch.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dam_kernels.jaxprs.shared_product import shared_product

# Batches come from NumPy. The tests check their shapes either way, but mypy knows nothing of `jit`'s conversions.
if TYPE_CHECKING:
    AnyArray = Any
else:
    AnyArray = Array | np.ndarray

_MASKED = -1e9  # added to an attention score; finite, so that a row of padding gives no NaN

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: jnp.where(x > 0, x, 0),
    "gelu": partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(jax.nn.gelu, approximate=True)),
    **dict.fromkeys(("silu", "swish"), lambda x: x * lax.logistic(x)),
}


def rematerialised(function: Callable[..., Array]) -> Callable[..., Array]:
    """Rematerialises `function` under both the first and the second derivative, each of which consumes one checkpoint.

    For cheap arithmetic, computing the intermediate arrays again is faster than storing and reading them.
    """
    return jax.checkpoint(jax.checkpoint(function, prevent_cse=False), prevent_cse=False)


def project(x: Array, matrix: AnyArray, axis: int, dtype: Any) -> Array:
    """A matmul of x's last axis with `axis` of a matrix, or of a stack of them. `dtype` rounds only the operands."""
    operands = matrix.dtype if dtype is None else dtype
    return shared_product(x.astype(operands), matrix.astype(operands), axis, None, matrix.dtype, matrix.ndim - 2)


def padding_bias(mask: Bool[AnyArray, "batch key"], dtype: Any) -> Float[Array, "batch 1 1 key"]:
    return jnp.where(mask, 0, _MASKED).astype(dtype)[:, None, None, :]


def causal_bias(length: int, dtype: Any) -> Float[Array, "query key"]:
    return jnp.triu(jnp.full((length, length), _MASKED, dtype), 1)


def attend(
    queries: Float[Array, "rows query inner"],
    keys: Float[Array, "batch key inner"],
    values: Float[Array, "batch key inner"],
    bias: Any,
    heads: int,
    drop: Callable[[Array], Array],
    dtype: Any,
) -> Float[Array, "rows query inner"]:
    """Attention without the 1/√d factor. It uses plain matmuls, since fused kernels have no second derivative.

    `queries` may have several rows for each row of `keys`, so that beams share one copy of the encoder's memory.
    """
    q, k, v = (a.reshape(len(keys), -1, heads, a.shape[-1] // heads).swapaxes(1, 2) for a in (queries, keys, values))
    weights = drop(_softmax(project(q, k, 1, dtype) + bias))
    return project(weights, v, 0, dtype).swapaxes(1, 2).reshape(queries.shape)


def with_cached(new: Float[Array, "rows new inner"], cache: Float[Array, "rows length inner"], at: Any) -> Array:
    """The cache with `new` at position `at`. A layer only reads the result, since returning it would copy the cache."""
    if new.shape[1] > 1:
        return lax.dynamic_update_slice_in_dim(cache, new, at, 1)
    return jnp.where((jnp.arange(cache.shape[1]) == at)[:, None], new, cache)  # XLA fuses this into its consumer


def _softmax(scores: Array) -> Array:
    weights = jnp.exp(scores - lax.stop_gradient(scores).max(-1, keepdims=True))
    return weights * (1 / weights.sum(-1, keepdims=True))


def cross_entropy(logits: Float[Array, "*batch classes"], right: Int[AnyArray, " *batch"]) -> Float[Array, " *batch"]:
    shifted = logits - lax.stop_gradient(logits).max(-1, keepdims=True)
    # A comparison in place of a gather: its derivative fuses with the softmax's, where a scatter would not.
    chosen = jnp.where(right[..., None] == jnp.arange(logits.shape[-1]), shifted, 0).sum(-1)
    return jnp.log(jnp.exp(shifted).sum(-1)) - chosen
