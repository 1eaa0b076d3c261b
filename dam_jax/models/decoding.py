"""Greedy and beam decoding with a key-value cache, each one compiled loop that ends when every row has."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dam_jax.models.encoder_decoder import Cache, EncoderDecoder

__all__ = ["Decoded", "beam_search", "greedy"]


class Decoded(NamedTuple):
    """Best first. After a row's last token comes padding."""

    tokens: Int[Array, "batch beams length"]
    log_probability: Float[Array, "batch beams"]
    finished: Bool[Array, "batch beams"]  # False if `length` ran out first


def greedy(
    model: EncoderDecoder,
    params: Any,
    source: Int[Array, "batch source"],
    mask: Bool[Array, "batch source"],
    length: int,
) -> Int[Array, "batch length"]:
    """The likeliest token at each position."""
    return beam_search(model, params, source, mask, length, 1).tokens[:, 0]


@partial(jax.jit, static_argnames=("model", "length", "beams"))
def beam_search(
    model: EncoderDecoder,
    params: Any,
    source: Int[Array, "batch source"],
    mask: Bool[Array, "batch source"],
    length: int,
    beams: int,
    stop: Int[Array, " batch"] | None = None,
) -> Decoded:
    """Keeps the `beams` likeliest prefixes, with no length penalty. A row ends at the end token or its own `stop`."""
    config, batch = model.config, len(source)
    run = partial(model.apply, {"params": params})
    stops = jnp.full(batch, config.end_id) if stop is None else stop

    def extend(state: tuple[Array, Array, Decoded, Cache]) -> tuple[Array, Array, Decoded, Cache]:
        at, last, so_far, cache = state
        logits: Any
        logits, cache = run(last.ravel(), at, cache, method="next_logits")  # type: ignore[assignment]
        logits = logits.reshape(batch, beams, -1)
        # Only a beam's own best few can survive, and picking them first keeps the second top_k small.
        best, options = lax.top_k(logits, beams)
        gains = best - jax.nn.logsumexp(logits, -1, keepdims=True)
        gains = jnp.where(so_far.finished[..., None], jnp.where(jnp.arange(beams) == 0, 0, -jnp.inf), gains)
        options = jnp.where(so_far.finished[..., None], config.pad_id, options)

        scores, chosen = lax.top_k((so_far.log_probability[..., None] + gains).reshape(batch, -1), beams)
        row, parent = jnp.arange(batch)[:, None], chosen // beams
        last = options.reshape(batch, -1)[row, chosen]
        finished = so_far.finished[row, parent] | (last == config.end_id) | (last == stops[:, None])
        if beams > 1:
            cache = cache._replace(own=cache.own[:, (row * beams + parent).ravel()])
        return at + 1, last, Decoded(so_far.tokens[row, parent].at[:, :, at].set(last), scores, finished), cache

    cache: Any = run(source, mask, beams, length, method="start")
    # All beams start alike, so only the first may be extended.
    scores = jnp.full((batch, beams), -jnp.inf, cache.own.dtype).at[:, 0].set(0)
    empty = Decoded(jnp.full((batch, beams, length), config.pad_id, jnp.int32), scores, jnp.zeros((batch, beams), bool))
    start = jnp.int32(0), jnp.full((batch, beams), config.start_id, jnp.int32), empty, cache
    return lax.while_loop(lambda state: (state[0] < length) & ~state[2].finished.all(), extend, start)[2]
