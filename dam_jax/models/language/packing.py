"""Sequence packing: several texts in one sequence, with logits for the scored tokens alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.models.language import networks
from dam_jax.models.parts.decoders import Pass
from dam_jax.models.pretrained import Pretrained
from dam_kernels import causal_attention, softmax_cross_entropy

_BLOCK = 512  # tokens; attention and the output layer rematerialise longer sequences block by block


class Packed(NamedTuple):
    tokens: Any  # [sequences, length]
    positions: Any  # of each token in its own text, so a text begins at each zero
    targets: Any  # [sequences, slots]: where the scored tokens are; a slot that is not used has zero
    factors: Any  # [sequences, slots]: what each one's loss is multiplied by


def losses(model: Pretrained, longest_text: int, recompute: bool) -> Callable[[Any, Packed], jax.Array]:
    """A function that gives `[sequences, slots]`. No token sees another text."""
    decoder, config = networks.of(model), model.config

    def of_slots(params: Any, batch: Packed) -> jax.Array:
        segments = jnp.cumsum(batch.positions == 0, -1)
        block = _BLOCK if segments.shape[-1] <= _BLOCK else _BLOCK // 4

        def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, cache: None) -> tuple[jax.Array, None]:
            return causal_attention(queries, keys, values, window=longest_text, segments=segments, block=block), None

        states, _ = decoder.states(config, params, batch.tokens, Pass(batch.positions, attend, recomputes=recompute))
        before = jnp.take_along_axis(states, jnp.maximum(batch.targets - 1, 0)[..., None], 1)
        labels = jnp.where(batch.targets > 0, jnp.take_along_axis(batch.tokens, batch.targets, 1), -1)
        found = softmax_cross_entropy(before, decoder.head(config, params), labels, block=_BLOCK)
        return found * batch.factors.astype(found.dtype)

    return of_slots
