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

_BUCKETS = (7, 12, 16, 22, 32, 64, 128)  # the length buckets; each is compiled once
_TOKENS_PER_BATCH = 768


class Pooled(NamedTuple):
    """The mean and the maximum of the last layer's states over each text's tokens, as `[texts, width]`."""

    mean: np.ndarray
    peak: np.ndarray


def pooled(bert: Pretrained, texts: Sequence[str], dtype: Any = None) -> Pooled:
    prefix, suffix = framing.frame_of(bert.tokenizer)
    chunk_length = _longest(bert) - max(2, len(prefix) + len(suffix))
    chunks = [[prefix + chunk + suffix for chunk in of_text] for of_text in _chunks(bert, texts, chunk_length)]
    starts, (sums, maxima, counts) = _run_in_buckets(partial(_pool, bert.network(dtype=dtype)), bert, chunks)
    mean = np.add.reduceat(sums, starts) / np.maximum(np.add.reduceat(counts, starts), 1)
    return Pooled(mean, np.maximum.reduceat(maxima, starts))


def negative_log_likelihoods(
    gpt2: Pretrained, texts: Sequence[str], dtype: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each text's negative log-likelihood in nats, and its number of tokens."""
    chunks = [
        [[gpt2.config.start_id, *chunk] for chunk in of_text] for of_text in _chunks(gpt2, texts, _longest(gpt2) - 1)
    ]
    starts, (nats, counts) = _run_in_buckets(
        partial(_negative_log_likelihoods, gpt2.network(dtype=dtype)), gpt2, chunks
    )
    return np.add.reduceat(nats, starts), np.add.reduceat(counts, starts)


def log_perplexities(gpt2: Pretrained, texts: Sequence[str]) -> np.ndarray:
    """The negative log-likelihood per token, in nats. An empty text gets infinity."""
    nats, counts = negative_log_likelihoods(gpt2, texts)
    return np.where(counts > 0, nats / np.maximum(counts, 1), np.inf)


@partial(jax.jit, static_argnums=0)
def _pool(network: Any, params: Any, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    states, real = network.apply({"params": params}, tokens, mask), mask[..., None]
    maxima = jnp.where(real.any(1), states.max(1, where=real, initial=-jnp.inf), 0)
    return states.sum(1, where=real), maxima, real.sum(1)


@partial(jax.jit, static_argnums=0)
def _negative_log_likelihoods(network: Any, params: Any, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    nats = cross_entropy(network.apply({"params": params}, tokens[:, :-1]), tokens[:, 1:])
    return nats.sum(1, where=mask[:, 1:]), mask[:, 1:].sum(1)


def _longest(model: Pretrained) -> int:
    return min(model.config.max_length, _BUCKETS[-1])


def _chunks(model: Pretrained, texts: Sequence[str], length: int) -> list[list[list[int]]]:
    encoded = (each.ids for each in model.tokenizer.encode_batch(list(texts), add_special_tokens=False))
    return [[ids[first : first + length] for first in range(0, max(len(ids), 1), length)] for ids in encoded]


def _run_in_buckets(
    function: Callable[..., Any], model: Pretrained, chunks: list[list[list[int]]]
) -> tuple[np.ndarray, Any]:
    """Returns the index of each text's first chunk, and the function's results with one row per chunk."""
    rows, params = list(itertools.chain(*chunks)), jax.device_put(model.params)
    lengths = np.minimum(_BUCKETS, _longest(model))
    bucket_of = np.searchsorted(lengths, [len(row) for row in rows])
    batches = []
    for bucket in np.unique(bucket_of):
        chosen, length = np.flatnonzero(bucket_of == bucket), int(lengths[bucket])
        size = _TOKENS_PER_BATCH // length
        batches += [(chosen[first : first + size], (size, length)) for first in range(0, len(chosen), size)]

    def run_batch(batch: tuple[np.ndarray, tuple[int, int]]) -> list[np.ndarray]:
        numbers, shape = batch
        tokens, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for index, row in enumerate(rows[number] for number in numbers):
            tokens[index, : len(row)], mask[index, : len(row)] = row, True
        return [np.asarray(part)[: len(numbers)] for part in function(params, tokens, mask)]

    results = overlap.fetched(run_batch, batches)
    inverse_order = np.argsort(np.argsort(bucket_of, kind="stable"))
    return np.cumsum([0, *map(len, chunks[:-1])]), [np.concatenate(parts)[inverse_order] for parts in zip(*results)]
