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


@partial(jax.jit, static_argnames=("model", "length", "beams", "opening"))
def beam_search(
    model: EncoderDecoder,
    params: Any,
    source: Int[Array, "batch source"],
    mask: Bool[Array, "batch source"],
    length: int,
    beams: int,
    stop: Int[Array, " batch"] | None = None,
    limit: Int[Array, ""] | None = None,
    bias: Float[Array, "batch vocab"] | None = None,
    opening: tuple[int, ...] = (),
) -> Decoded:
    """Keeps the `beams` likeliest prefixes, with no length penalty. A row ends at the end token or its own `stop`.

    `limit` shortens `length` without a new compilation. `bias` is added to each token's log-probability in ranking
    the prefixes, and left out of the result's. Every answer follows `opening`, which is neither scored nor returned.
    """
    config, batch = model.config, len(source)
    run: Any = partial(model.apply, {"params": params})
    stops = jnp.full(batch, config.end_id) if stop is None else stop
    row = jnp.arange(batch)[:, None]

    def choose(at: Array, logits: Array, so_far: Decoded, cache: Cache) -> tuple[Array, Array, Decoded, Cache]:
        parents = so_far.finished.shape[1]
        logits = logits.reshape(batch, parents, -1)
        # Only a beam's own best few can survive, and picking them first keeps the second top_k small.
        best, options = lax.top_k(logits if bias is None else logits + bias[:, None], beams)
        gains = best - jax.nn.logsumexp(logits, -1, keepdims=True)
        gains = jnp.where(so_far.finished[..., None], jnp.where(jnp.arange(beams) == 0, 0, -jnp.inf), gains)
        options = jnp.where(so_far.finished[..., None], config.pad_id, options)

        scores, chosen = lax.top_k((so_far.log_probability[..., None] + gains).reshape(batch, -1), beams)
        parent, last = chosen // beams, options.reshape(batch, -1)[row, chosen]
        finished = so_far.finished[row, parent] | (last == config.end_id) | (last == stops[:, None])
        if beams > 1:
            cache = cache._replace(own=cache.own[:, (row * parents + parent).ravel()])
        return at + 1, last, Decoded(so_far.tokens[row, parent].at[:, :, at].set(last), scores, finished), cache

    def extend(state: tuple[Array, Array, Decoded, Cache]) -> tuple[Array, Array, Decoded, Cache]:
        at, last, so_far, cache = state
        logits, cache = run(last.reshape(-1, 1), at + len(opening), cache, method="next_logits")
        return choose(at, logits, so_far, cache)

    # All beams start alike, so the first step is taken once.
    given = jnp.tile(jnp.array([config.start_id, *opening], jnp.int32), (batch, 1))
    logits, cache = run(given, 0, run(source, mask, len(opening) + length, method="start"), method="next_logits")
    padding = jnp.full((batch, 1, length), config.pad_id, jnp.int32)
    start = choose(jnp.int32(0), logits, Decoded(padding, jnp.zeros((batch, 1), logits.dtype), row < 0), cache)
    steps = length if limit is None else jnp.minimum(length, limit)
    found = lax.while_loop(lambda state: (state[0] < steps) & ~state[2].finished.all(), extend, start)[2]
    if bias is None:
        return found
    added = jnp.take_along_axis(bias[:, None], found.tokens, -1).sum(-1, where=found.tokens != config.pad_id)
    return found._replace(log_probability=found.log_probability - added)
