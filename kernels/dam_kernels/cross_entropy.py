"""The loss of a language model's head, with the logits of only one block of tokens in memory at a time."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels import blocks
from dam_kernels.jaxprs.shared_product import shared_product


def softmax_cross_entropy(hidden: jax.Array, head: jax.Array, labels: jax.Array, *, block: int = 256) -> jax.Array:
    """−log softmax(hidden · head)[label] for each token. Two derivatives, in any mode, keep no array of all logits.

    >>> losses = softmax_cross_entropy(jnp.ones((3, 2)), jnp.ones((2, 4)), jnp.array([0, 3, -100]))
    >>> jnp.exp(losses).round(3).tolist()
    [4.0, 4.0, 1.0]

    Args:
        hidden: `[*batch, width]`, the states that the head reads.
        head: `[width, classes]`. For a tied embedding, pass its transpose.
        labels: `[*batch]` integers. A negative one marks a token that is not scored, and has a loss of zero. One that
            is too large gives NaN.
        block: how many tokens are handled at once. The largest array is `block x classes`.

    Returns:
        `[*batch]`, in at least float32.
    """
    if head.ndim != 2 or hidden.shape != (*labels.shape, len(head)):
        raise ValueError(
            "the shapes must be hidden [*batch, width], head [width, classes] and labels [*batch]; "
            f"got {hidden.shape}, {head.shape} and {labels.shape}"
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers; got {labels.dtype}")
    blocks.check_size(block)
    accumulator = jnp.promote_types(jnp.result_type(hidden, head), jnp.float32)
    table = head.astype(jnp.result_type(hidden, head)).T  # a tied embedding's layout, so it is not copied

    def losses(own: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, right = own
        logits = shared_product(rows.astype(table.dtype), table, 1, None, accumulator)
        shifted = logits - lax.stop_gradient(logits).max(-1, keepdims=True)
        # A comparison in place of a gather: its derivative fuses with the softmax's, where a scatter would not.
        chosen = jnp.where(right[:, None] == jnp.arange(head.shape[1]), shifted, 0).sum(-1)
        return jnp.log(jnp.exp(shifted).sum(-1)) - chosen

    right, count = labels.ravel().astype(int), math.ceil(labels.size / block)
    rows = jnp.where(right[:, None] < 0, 0, hidden.reshape(-1, len(head)))  # an unscored state may be anything
    if count <= 1:
        found = losses((rows, right))
    else:
        padding = -labels.size % count
        padded = (
            jnp.pad(rows, ((0, padding), (0, 0))).reshape(count, -1, len(head)),
            jnp.pad(right, (0, padding)).reshape(count, -1),
        )
        found = blocks.map_blocks(losses, padded).ravel()[: labels.size]
    return (found * jnp.select([right < 0, right < head.shape[1]], [0, 1], jnp.nan).astype(accumulator)).reshape(
        labels.shape
    )
