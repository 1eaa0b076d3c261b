"""Causal attention whose memory is linear in the sequence length, up to second derivatives in any mode.

Fused kernels have no second derivative. This is plain JAX: one block of queries at a time, under rematerialisation.
"""

import itertools
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dam_kernels import blocks

# Query blocks are grouped into at most this many stages, each of which reads only the keys up to its own end. Four
# stages skip three eighths of the scores. Each stage is compiled separately.
_MAX_STAGES = 4
_MASKED = -1e30  # the masked score; finite, so that a fully masked query gives no NaN


def causal_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    window: int | None = None,
    key_mask: jax.Array | None = None,
    segments: jax.Array | None = None,
    scale: float | jax.Array | None = None,
    block: int = 128,
) -> jax.Array:
    """softmax(scale · q·kᵀ)·v, where each token sees itself and the tokens before it.

    >>> x = jnp.ones((3, 2, 4))  # three tokens and two heads
    >>> values = jnp.arange(3.0).reshape(3, 1, 1)  # which the heads share
    >>> causal_attention(x, x[:, :1], values, window=2)[:, 0, 0].tolist()
    [0.0, 0.5, 1.5]

    Args:
        queries: `[*batch, tokens, heads, width]`. If there are more keys, as with a cache, these are the last tokens.
        keys: `[*batch, keys, key_heads, width]`. Each key head serves `heads / key_heads` neighbouring heads.
        values: `[*batch, keys, key_heads, value_width]`.
        window: how many tokens each one sees, itself included. By default all before it.
        key_mask: `[*batch, keys]`, False for padding. A query that sees no key gives zeros.
        segments: `[*batch, keys]`, for packed sequences. Tokens attend only within a run of equal numbers.
        scale: by default 1 / √width.
        block: how many queries are handled at once. The largest array is `heads x block x keys`.

    Returns:
        `[*batch, tokens, heads, value_width]`, in the dtype of `values`. The softmax is in at least float32.
    """
    _check(queries, keys, values, window, key_mask, segments)
    blocks.check_size(block)
    *batch, tokens, heads, width = queries.shape
    length, key_heads = keys.shape[-3:-1]
    count = math.ceil(tokens / block)
    block = math.ceil(tokens / count)

    # Padding goes in front, so that each block ends where its keys do.
    scaled = (queries * (width**-0.5 if scale is None else scale)).astype(queries.dtype)
    padded = jnp.pad(scaled, [*[(0, 0)] * len(batch), (count * block - tokens, 0), (0, 0), (0, 0)])
    grouped = jnp.einsum("...nqhgd->n...hgqd", padded.reshape(*batch, count, block, key_heads, -1, width))
    ends = length - block * np.arange(count)[::-1]
    keys, values = jnp.swapaxes(keys, -3, -2), jnp.swapaxes(values, -3, -2)
    reach = _reach(key_mask, segments)

    if count == 1:
        results = _attend(keys, values, reach, window, (grouped[0], length))[None]
    else:
        slides = window is not None and 2 * (window + block) <= length
        stages = 1 if slides else min(_MAX_STAGES, max(1, count // 2))
        parts = []
        for first, last in itertools.pairwise(count * np.arange(stages + 1) // stages):
            end = ends[last - 1]
            seen = keys[..., :end, :], values[..., :end, :], None if reach is None else reach[..., :end]
            parts.append(blocks.map_blocks(partial(_attend, *seen, window), (grouped[first:last], ends[first:last])))
        results = jnp.concatenate(parts)
    return jnp.einsum("n...hgqd->...nqhgd", results).reshape(*batch, count * block, heads, -1)[..., -tokens:, :, :]


def _reach(key_mask: jax.Array | None, segments: jax.Array | None) -> jax.Array | None:
    """For each key, how many consecutive tokens may attend to it, starting with its own."""
    if segments is None:
        return None if key_mask is None else jnp.where(key_mask, key_mask.shape[-1], 0)
    places = jnp.arange(segments.shape[-1])
    ends = jnp.where(segments != jnp.roll(segments, -1, -1), places + 1, len(places))
    reach = lax.cummin(ends, ends.ndim - 1, reverse=True) - places
    return reach if key_mask is None else jnp.where(key_mask, reach, 0)


def _attend(
    keys: jax.Array,
    values: jax.Array,
    reach: jax.Array | None,
    window: int | None,
    own: tuple[jax.Array, jax.Array | int],
) -> jax.Array:
    """Attention for `own`: a block of queries `[*batch, key_heads, group, block, width]`, and its end position."""
    (queries, end), start = own, jnp.int32(0)
    block, accumulator = queries.shape[-2], jnp.promote_types(queries.dtype, jnp.float32)
    if window is not None and (span := window + block - 1) < keys.shape[-2]:
        start = jnp.maximum(end - span, 0)
        keys, values = (lax.dynamic_slice_in_dim(each, start, span, -2) for each in (keys, values))
        reach = None if reach is None else lax.dynamic_slice_in_dim(reach, start, span, -1)
    behind = (end - block + jnp.arange(block))[:, None] - (start + jnp.arange(keys.shape[-2]))
    visible = (behind >= 0) if window is None else (behind >= 0) & (behind < window)
    if reach is not None:
        visible = visible & (behind < reach[..., None, None, None, :])

    rows = lax.collapse(queries, queries.ndim - 3, queries.ndim - 1)  # a group's heads share one matmul
    scores = jnp.einsum("...qd,...kd->...qk", rows, keys, preferred_element_type=accumulator)
    scores = jnp.where(visible, scores.reshape(*queries.shape[:-1], -1), _MASKED)
    largest = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = jnp.exp(scores - largest)
    flat = weights.astype(values.dtype).reshape(*rows.shape[:-1], -1)
    total = jnp.einsum("...qk,...kd->...qd", flat, values, preferred_element_type=accumulator).reshape(
        *queries.shape[:-1], -1
    )
    return (total * ((largest > _MASKED) / weights.sum(-1, keepdims=True))).astype(values.dtype)


def _check(
    queries: jax.Array, keys: jax.Array, values: jax.Array, window: int | None, key_mask: Any, segments: Any
) -> None:
    shapes = f"got queries {queries.shape}, keys {keys.shape} and values {values.shape}"
    if (
        min(queries.ndim, keys.ndim) < 3
        or queries.shape[:-3] != keys.shape[:-3]
        or keys.shape[:-1] != values.shape[:-1]
    ):
        raise ValueError(f"attention takes arrays of [*batch, tokens, heads, width]; {shapes}")
    if 0 in (*queries.shape, *keys.shape) or queries.shape[-1] != keys.shape[-1] or queries.shape[-2] % keys.shape[-2]:
        raise ValueError(f"queries need the keys' width, a multiple of their heads, and no empty axis; {shapes}")
    if queries.shape[-3] > keys.shape[-3]:
        raise ValueError(f"causal attention needs a key for every query; {shapes}")
    if window is not None and window < 1:
        raise ValueError(f"window must be 1 or more, or None; got {window}")
    for name, own in (("key_mask", key_mask), ("segments", segments)):
        if own is not None and own.shape != keys.shape[:-2]:
            raise ValueError(f"{name} must have the shape {keys.shape[:-2]}; got {own.shape}")
