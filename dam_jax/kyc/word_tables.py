"""What a sketch says of each single word, for a correction that reads the words that it labels."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.kyc.vocabulary import Vocabulary, WordCounts

WORD_FEATURES = 6


class WordTable(NamedTuple):
    """All of a client's words, by their hashes: names are seldom in the vocabulary."""

    hashes: np.ndarray  # sorted
    values: np.ndarray  # a row for each; from `build`, its log count, its share with a capital, and its log rate


EMPTY = WordTable(np.zeros(0, np.uint32), np.zeros((0, 3), np.float16))


def _hashes(words: Sequence[str]) -> np.ndarray:
    return np.array([zlib.crc32(word.lower().encode()) for word in words], np.uint32)


def build(counts: WordCounts) -> WordTable:
    spellings, spelling_counts = list(counts.cased), np.array(list(counts.cased.values()), float)
    hashes, rows = np.unique(_hashes(spellings), return_inverse=True)
    totals = np.bincount(rows, spelling_counts)
    with_capital = np.bincount(rows, spelling_counts * [word[0].isupper() for word in spellings])
    values = np.stack([np.log1p(totals), with_capital / totals, np.log(totals / counts.sketch.words)], 1)
    return WordTable(hashes, values.astype(np.float16))


def word_features(table: WordTable, vocabulary: Vocabulary, words: Sequence[str], units: int) -> np.ndarray:
    """`[units, WORD_FEATURES]`, each of a size near 1. With an empty table they are zeros, and `words` is not read."""
    if not len(table.hashes):
        return np.zeros((units, WORD_FEATURES), np.float32)
    hashes = _hashes(words)
    rows = np.searchsorted(table.hashes, hashes).clip(max=len(table.hashes) - 1)
    is_in_table = table.hashes[rows] == hashes
    log_count, capitalised_fraction, log_frequency = table.values[rows].T

    columns = vocabulary.look_up(words)
    background_log_frequency = np.log(
        np.where(columns, vocabulary.frequencies[columns], vocabulary.frequencies[-1] / 2)
    )
    from_table = np.stack(
        [
            np.ones(len(words)),
            log_count.clip(max=6) / 3,
            2 * capitalised_fraction - 1,
            capitalised_fraction == 1,
            (log_frequency - background_log_frequency).clip(-6, 6) / 3,
        ]
    )
    has_capital = [word[0].isupper() for word in words]
    return np.vstack([is_in_table * from_table, has_capital]).T.astype(np.float32)
