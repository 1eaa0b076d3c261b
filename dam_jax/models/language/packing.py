"""Sequence packing: several texts in one sequence, with logits for the scored tokens alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.models.language import networks
from dam_jax.models.parts.decoders import ForwardOptions
from dam_jax.models.pretrained import Pretrained
from dam_kernels import causal_attention, softmax_cross_entropy

_BLOCK = 512  # tokens; attention and the output layer rematerialise longer sequences block by block


class Packed(NamedTuple):
    tokens: Any  # [sequences, length]
    positions: Any  # each token's position within its own text, so each zero starts a text
    targets: Any  # [sequences, slots]: the indices of the scored tokens, with zero in unused slots
    loss_scales: Any  # [sequences, slots]: a multiplier for each scored token's loss


def losses(model: Pretrained, longest_text: int, recompute: bool) -> Callable[[Any, Packed], jax.Array]:
    """Returns a function that gives the losses `[sequences, slots]`. Attention never crosses between texts."""
    decoder, config = networks.of(model), model.config

    def of_slots(params: Any, batch: Packed) -> jax.Array:
        segments = jnp.cumsum(batch.positions == 0, -1)
        block = _BLOCK if segments.shape[-1] <= _BLOCK else _BLOCK // 4

        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, cache: None) -> tuple[jax.Array, None]:
            return causal_attention(queries, keys, values, window=longest_text, segments=segments, block=block), None

        states, _ = decoder.states(
            config, params, batch.tokens, ForwardOptions(batch.positions, attend, remat=recompute)
        )
        before = jnp.take_along_axis(states, jnp.maximum(batch.targets - 1, 0)[..., None], 1)
        labels = jnp.where(batch.targets > 0, jnp.take_along_axis(batch.tokens, batch.targets, 1), -1)
        found = softmax_cross_entropy(before, decoder.head(config, params), labels, block=_BLOCK)
        return found * batch.loss_scales.astype(found.dtype)

    return of_slots
