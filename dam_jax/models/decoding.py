"""Greedy decoding and beam search with a key-value cache, in one compiled loop that stops when all rows end."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dam_jax.models.parts.encoder_decoder import Cache, EncoderDecoder
from dam_jax.models.parts.layers import AnyArray

__all__ = ["Decoded", "Shortlist", "beam_search", "greedy", "shortlisted"]


class Decoded(NamedTuple):
    """Each row's beams, best first. Padding follows the last token."""

    tokens: Int[AnyArray, "batch beams length"]
    log_probability: Float[Array, "batch beams"]
    finished: Bool[AnyArray, "batch beams"]  # False if `length` ran out first


class Shortlist(NamedTuple):
    """The output layer, restricted to part of the vocabulary. The full layer takes a third of decoding's time."""

    tokens: Int[AnyArray, " kept"]
    kernel: Float[Array, "width kept"]
    offset: Float[Array, " kept"]


@partial(jax.jit, static_argnums=0)
def shortlisted(model: EncoderDecoder, params: Any, tokens: Int[AnyArray, " kept"]) -> Shortlist:
    """Cuts the output layer down to some tokens, for `beam_search(..., among=...)`.

    Args:
        model: A T5 or BART module.
        params: Its weights.
        tokens: The token ids to keep.

    Returns:
        The output layer's columns for them.

    >>> t5 = models.load("t5-tiny")
    >>> shortlisted(t5.network(), t5.params, jnp.array([1, 7, 9])).kernel.shape
    (64, 3)
    """
    # Every model's output layer is affine, so applying it to the unit vectors and to zero recovers its weights.
    probes = jnp.eye(model.config.width + 1, model.config.width)
    logits: Any = model.clone(dtype=None).apply({"params": params}, probes[None], method="logits")
    return Shortlist(tokens, logits[0, :-1][:, tokens] - logits[0, -1, tokens], logits[0, -1, tokens])


def greedy(
    model: EncoderDecoder,
    params: Any,
    source: Int[AnyArray, "batch source"],
    mask: Bool[AnyArray, "batch source"],
    length: int,
) -> Int[AnyArray, "batch length"]:
    """Generates the most likely token at each position.

    Args:
        model: A T5 or BART module.
        params: Its weights.
        source: The tokens that the encoder reads.
        mask: True for the source tokens that are not padding.
        length: The maximum number of tokens to generate.

    Returns:
        Each row's tokens, with padding after its end token.

    >>> t5 = models.load("t5-tiny")
    >>> source, mask = t5.tokenize(["hot soup"], length=12)
    >>> greedy(t5.network(), t5.params, source, mask, length=5).shape
    (1, 5)
    """
    return beam_search(model, params, source, mask, length, 1).tokens[:, 0]


@partial(jax.jit, static_argnames=("model", "length", "beams", "opening"))
def beam_search(
    model: EncoderDecoder,
    params: Any,
    source: Int[AnyArray, "batch source"],
    mask: Bool[AnyArray, "batch source"],
    length: int,
    beams: int,
    stop: Int[AnyArray, " batch"] | None = None,
    limit: Int[AnyArray, ""] | None = None,
    bias: Float[Array, "batch vocab"] | None = None,
    opening: tuple[int, ...] = (),
    among: Shortlist | None = None,
) -> Decoded:
    """Keeps the `beams` likeliest prefixes at each position, with no length penalty.

    Args:
        model: A T5 or BART module.
        params: Its weights.
        source: The tokens that the encoder reads.
        mask: True for the source tokens that are not padding.
        length: The maximum number of tokens to generate.
        beams: How many answers to keep for each row.
        stop: For each row, a token that ends an answer as the end token does.
        limit: Shortens `length` without a new compilation.
        bias: Added to each token's log-probability when ranking the prefixes, but not in the returned log-probability.
        opening: A forced prefix of every answer. Its tokens are neither scored nor returned.
        among: A shortlist. Probabilities are normalised over its tokens, and `bias` has a column for each of them.

    Returns:
        Each row's answers, best first.

    >>> t5 = models.load("t5-tiny")
    >>> source, mask = t5.tokenize(["hot soup"], length=12)
    >>> beam_search(t5.network(), t5.params, source, mask, length=5, beams=3).tokens.shape
    (1, 3, 5)
    """
    config, batch = model.config, len(source)
    run: Any = partial(model.apply, {"params": params})
    stops = jnp.full(batch, config.end_id) if stop is None else stop
    row = jnp.arange(batch)[:, None]

    def choose(at: Array, states: Array, so_far: Decoded, added: Array, cache: Cache) -> tuple[Any, ...]:
        parents = so_far.finished.shape[1]
        logits = run(states[:, None], method="logits") if among is None else states @ among.kernel + among.offset
        logits = logits.reshape(batch, parents, -1)
        # Only a beam's top `beams` tokens can survive, and selecting them first keeps the second top_k small.
        best, columns = lax.top_k(logits if bias is None else logits + bias[:, None], beams)
        ended = so_far.finished[..., None]
        extra = jnp.where(ended, 0, best - jnp.take_along_axis(logits, columns, -1))
        gains = best - jax.nn.logsumexp(logits, -1, keepdims=True)
        gains = jnp.where(ended, jnp.where(jnp.arange(beams) == 0, 0, -jnp.inf), gains)
        options = jnp.where(ended, config.pad_id, columns if among is None else among.tokens[columns])

        scores, chosen = lax.top_k((so_far.log_probability[..., None] + gains).reshape(batch, -1), beams)
        parent, last = chosen // beams, options.reshape(batch, -1)[row, chosen]
        finished = so_far.finished[row, parent] | (last == config.end_id) | (last == stops[:, None])
        if beams > 1:
            cache = cache._replace(
                self_attention=_rows_of_each_layer(cache.self_attention, (row * parents + parent).ravel())
            )
        found = Decoded(so_far.tokens[row, parent].at[:, :, at].set(last), scores, finished)
        return at + 1, last, found, added[row, parent] + extra.reshape(batch, -1)[row, chosen], cache

    def extend(state: tuple[Any, ...]) -> tuple[Any, ...]:
        at, last, so_far, added, cache = state
        states, cache = run(last.reshape(-1, 1), at + len(opening), cache, method="next_state")
        return choose(at, states, so_far, added, cache)

    # All beams are identical at the start, so the first step uses a single beam.
    given = jnp.tile(jnp.array([config.start_id, *opening], jnp.int32), (batch, 1))
    states, cache = run(given, 0, run(source, mask, len(opening) + length, method="start"), method="next_state")
    padding, zeros = jnp.full((batch, 1, length), config.pad_id, jnp.int32), jnp.zeros((batch, 1), states.dtype)
    start = choose(jnp.int32(0), states, Decoded(padding, zeros, row < 0), zeros, cache)
    steps = length if limit is None else jnp.minimum(length, limit)
    _, _, found, added, _ = lax.while_loop(lambda state: (state[0] < steps) & ~state[2].finished.all(), extend, start)
    return found._replace(log_probability=found.log_probability - added)


def _rows_of_each_layer(cached: Array, rows: Int[Array, " kept"]) -> Array:
    """Computes `cached[:, rows]`. For that expression, XLA would transpose the whole cache and back again."""
    layers, count, *rest = cached.shape
    flat_rows = (count * jnp.arange(layers)[:, None] + rows).ravel()
    return cached.reshape(layers * count, *rest)[flat_rows].reshape(layers, len(rows), *rest)
