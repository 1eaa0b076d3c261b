"""A client's statistics for each of its words, for a correction that looks up the word being labelled."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.kyc.vocabulary import Vocabulary, WordCounts

WORD_FEATURES = 6


class WordTable(NamedTuple):
    """A table keyed by hashes, because a client's words, and names above all, are often outside the vocabulary."""

    hashes: np.ndarray  # sorted
    values: np.ndarray  # a row for each hash; `build` stores log count, capitalised fraction and log frequency


EMPTY = WordTable(np.zeros(0, np.uint32), np.zeros((0, 3), np.float16))


def hashes_of(keys: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(key.encode()) for key in keys], np.uint32)


def look_up(table: WordTable, keys: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """A row of a non-empty table for each key, and whether the table has that key. If not, the row is arbitrary."""
    hashes = hashes_of(keys)
    rows = np.searchsorted(table.hashes, hashes).clip(max=len(table.hashes) - 1)
    return table.values[rows], table.hashes[rows] == hashes


def build(counts: WordCounts) -> WordTable:
    spellings, spelling_counts = list(counts.cased), np.array(list(counts.cased.values()), float)
    hashes, rows = np.unique(hashes_of(map(str.lower, spellings)), return_inverse=True)
    totals = np.bincount(rows, spelling_counts)
    with_capital = np.bincount(rows, spelling_counts * [word[0].isupper() for word in spellings])
    values = np.stack([np.log1p(totals), with_capital / totals, np.log(totals / counts.sketch.words)], 1)
    return WordTable(hashes, values.astype(np.float16))


def word_features(table: WordTable, vocabulary: Vocabulary, words: Sequence[str], units: int) -> np.ndarray:
    """`[units, WORD_FEATURES]`, scaled to about 1. An empty table gives zeros, whatever the `words`."""
    if not len(table.hashes):
        return np.zeros((units, WORD_FEATURES), np.float32)
    values, is_in_table = look_up(table, map(str.lower, words))
    log_count, capitalised_fraction, log_frequency = values.T

    columns = vocabulary.look_up(words)
    background = np.where(columns, vocabulary.frequencies[columns], vocabulary.frequencies[-1] / 2)
    from_table = np.stack(
        [
            np.ones(len(words)),
            log_count.clip(max=6) / 3,
            2 * capitalised_fraction - 1,
            capitalised_fraction == 1,
            (log_frequency - np.log(background)).clip(-6, 6) / 3,
        ]
    )
    has_capital = [word[0].isupper() for word in words]
    return np.vstack([is_in_table * from_table, has_capital]).T.astype(np.float32)
