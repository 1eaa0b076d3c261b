"""The network that all clients share, such as BERT. It turns windows of tokens into features."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

from dam_jax.kyc.heads.layers import linear

POOLER = "pooler"  # a key of the backbone's params, if they were loaded from a fine-tuned classifier


class Window(NamedTuple):
    """One input sequence of the backbone. A text longer than `Backbone.window` is split into several."""

    tokens: list[int]
    unit_positions: list[int]  # a unit is whatever gets one label: a text, a word or a token


class TokenizedText(NamedTuple):
    """A text as windows. The units of those windows, concatenated, are the text's units."""

    windows: list[Window]
    words: list[str]  # one for each unit, or none where the whole text is the unit
    spans: Sequence[tuple[int, int]]  # the words' character offsets, for a task that reports them
    classes: Sequence[int] = ()  # for a language model, each unit's target token
    word_count: int = 0  # set only where the units are subword tokens
    is_empty: bool = False  # set only where the whole text is the unit

    @property
    def units(self) -> int:
        return sum(len(window.unit_positions) for window in self.windows)

    def part(self, first: int, end: int) -> "TokenizedText":
        """Windows `first` to `end`, with their units."""
        before = self._replace(windows=self.windows[:first]).units
        kept = slice(before, before + self._replace(windows=self.windows[first:end]).units)
        return TokenizedText(self.windows[first:end], self.words[kept], self.spans[kept], self.classes[kept])


class Buckets(NamedTuple):
    """The batch shapes that windows are padded to. Each shape is compiled once."""

    lengths: tuple[int, ...]
    rows: tuple[int, ...]  # batch sizes, in addition to the one that fills `tokens`
    tokens: int = 1024  # the most tokens in a batch

    def batch_sizes_for(self, length: int) -> list[int]:
        max_rows = max(1, self.tokens // length)
        return [*(rows for rows in self.rows if rows < max_rows), max_rows]

    def lengths_up_to(self, longest: int) -> list[int]:
        return [*(length for length in self.lengths if length < longest), longest]


BULK_BUCKETS = Buckets((16, 24, 32, 48, 64, 96, 128, 192), ())  # many lengths, so little padding
SERVING_BUCKETS = Buckets((16, 32, 64, 128), (1, 4))  # few compilations, and small batches for single texts


class Backbone(NamedTuple):
    module: Callable[..., Any]  # a Flax module's class, made from (config, dropout) and called on (tokens, mask)
    config: Any
    params: dict[str, Any]
    tokenizer: Tokenizer | None  # None for a backbone that reads the vocabulary's words
    pooled: bool  # whether a window is pooled into one feature vector
    window: int  # in tokens

    @property
    def width(self) -> int:
        return 2 * self.config.width if self.pooled and POOLER not in self.params else self.config.width

    def network(self, dropout: float = 0.0) -> Any:
        return self.module(self.config, dropout)


def states(network: Any, pooled: bool, params: Any, tokens: jax.Array, mask: jax.Array, key: Any = None) -> jax.Array:
    """The hidden states, `[rows, length, width]`. If `pooled`, their mean and max pools, `[rows, 1, 2 * width]`."""
    hidden = network.apply({"params": params}, tokens, mask, rngs=None if key is None else {"dropout": key})
    if not pooled:
        return hidden
    if POOLER in params:  # a fine-tuned classifier pools its first token instead
        return network.config.HEADS.pooler_activation(linear(params[POOLER], hidden[:, :1]))
    is_token = mask[..., None]
    return jnp.concatenate([hidden.mean(1, where=is_token), hidden.max(1, where=is_token, initial=-1e4)], -1)[:, None]


def padded(windows: Sequence[Window], length: int) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.zeros((len(windows), length), np.int32)
    for row, window in zip(tokens, windows):
        row[: len(window.tokens)] = window.tokens
    return tokens, np.arange(length) < np.array([len(window.tokens) for window in windows])[:, None]


def batches(count: int, sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Cuts `count` items into batches, each with the size to pad it to. At most half of a batch is padding."""
    first = 0
    while first < count:
        remaining = count - first
        largest = max((size for size in sizes if size <= 2 * remaining), default=sizes[0])
        size = min((size for size in sizes if remaining <= size < largest), default=largest)
        yield slice(first, first + size), size
        first += size


_compiled_states = partial(jax.jit, static_argnums=(0, 1))(states)


def features(backbone: Backbone, windows: Sequence[Window], buckets: Buckets) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each window's index with its units' features, in no fixed order."""
    lengths, params = buckets.lengths_up_to(backbone.window), jax.device_put(backbone.params)
    bucket_of = np.searchsorted(lengths, [len(window.tokens) for window in windows])
    for bucket in np.unique(bucket_of):
        chosen, length = np.flatnonzero(bucket_of == bucket), lengths[bucket]
        for part, size in batches(len(chosen), buckets.batch_sizes_for(length)):
            inputs = padded([windows[i] for i in np.resize(chosen[part], size).tolist()], length)
            hidden = np.asarray(_compiled_states(backbone.network(), backbone.pooled, params, *inputs))
            yield from ((i, row[windows[i].unit_positions]) for i, row in zip(chosen[part], hidden))
