"""Features of whole texts from a frozen model: BERT's pooled states, and GPT-2's negative log-likelihood.

Long texts are split into chunks, and the chunks are batched by length.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.models.frozen import framing, overlap
from dam_jax.models.parts.layers import cross_entropy
from dam_jax.models.pretrained import Pretrained

_LENGTHS = (7, 12, 16, 22, 32, 64, 128)  # the length buckets; each is compiled once
_TOKENS_PER_BATCH = 768


class Pooled(NamedTuple):
    """The mean and the maximum of the last layer's states over each text's tokens, as `[texts, width]`."""

    mean: np.ndarray
    peak: np.ndarray


def pooled(bert: Pretrained, texts: Sequence[str], dtype: Any = None) -> Pooled:
    opening, closing = framing.frame_of(bert.tokenizer)
    room = _longest(bert) - max(2, len(opening) + len(closing))
    pieces = [[opening + piece + closing for piece in cut] for cut in _pieces(bert, texts, room)]
    starts, (sums, peaks, counts) = _read(partial(_pool, bert.network(dtype=dtype)), bert, pieces)
    mean = np.add.reduceat(sums, starts) / np.maximum(np.add.reduceat(counts, starts), 1)
    return Pooled(mean, np.maximum.reduceat(peaks, starts))


def surprise(gpt2: Pretrained, texts: Sequence[str], dtype: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Each text's negative log-likelihood in nats, and its number of tokens."""
    pieces = [[[gpt2.config.start_id, *piece] for piece in cut] for cut in _pieces(gpt2, texts, _longest(gpt2) - 1)]
    starts, (nats, counts) = _read(partial(_surprise, gpt2.network(dtype=dtype)), gpt2, pieces)
    return np.add.reduceat(nats, starts), np.add.reduceat(counts, starts)


def log_perplexities(gpt2: Pretrained, texts: Sequence[str]) -> np.ndarray:
    """The negative log-likelihood per token, in nats. An empty text gets infinity."""
    nats, counts = surprise(gpt2, texts)
    return np.where(counts > 0, nats / np.maximum(counts, 1), np.inf)


@partial(jax.jit, static_argnums=0)
def _pool(network: Any, params: Any, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    states, real = network.apply({"params": params}, tokens, mask), mask[..., None]
    peaks = jnp.where(real.any(1), states.max(1, where=real, initial=-jnp.inf), 0)
    return states.sum(1, where=real), peaks, real.sum(1)


@partial(jax.jit, static_argnums=0)
def _surprise(network: Any, params: Any, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    nats = cross_entropy(network.apply({"params": params}, tokens[:, :-1]), tokens[:, 1:])
    return nats.sum(1, where=mask[:, 1:]), mask[:, 1:].sum(1)


def _longest(model: Pretrained) -> int:
    return min(model.config.max_length, _LENGTHS[-1])


def _pieces(model: Pretrained, texts: Sequence[str], room: int) -> list[list[list[int]]]:
    encoded = (each.ids for each in model.tokenizer.encode_batch(list(texts), add_special_tokens=False))
    return [[ids[first : first + room] for first in range(0, max(len(ids), 1), room)] for ids in encoded]


def _read(function: Callable[..., Any], model: Pretrained, pieces: list[list[list[int]]]) -> tuple[np.ndarray, Any]:
    """Returns the index of each text's first chunk, and the function's results with one row per chunk."""
    rows, params = list(itertools.chain(*pieces)), jax.device_put(model.params)
    lengths = np.minimum(_LENGTHS, _longest(model))
    bucket_of = np.searchsorted(lengths, [len(row) for row in rows])
    batches = []
    for bucket in np.unique(bucket_of):
        chosen, length = np.flatnonzero(bucket_of == bucket), int(lengths[bucket])
        size = _TOKENS_PER_BATCH // length
        batches += [(chosen[first : first + size], (size, length)) for first in range(0, len(chosen), size)]

    def read_batch(batch: tuple[np.ndarray, tuple[int, int]]) -> list[np.ndarray]:
        numbers, shape = batch
        tokens, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for place, row in enumerate(rows[number] for number in numbers):
            tokens[place, : len(row)], mask[place, : len(row)] = row, True
        return [np.asarray(part)[: len(numbers)] for part in function(params, tokens, mask)]

    results = overlap.fetched(read_batch, batches)
    back = np.argsort(np.argsort(bucket_of, kind="stable"))
    return np.cumsum([0, *map(len, pieces[:-1])]), [np.concatenate(parts)[back] for parts in zip(*results)]
