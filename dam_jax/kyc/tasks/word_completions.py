"""How a client's words go on. A rare word is several of GPT-2's tokens, and the sketch tells which follows which."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Encoding

from dam_jax.kyc.vocabulary import Vocabulary
from dam_jax.kyc.word_tables import WordTable

_CANDIDATES = 4  # for the next token
_MAX_PREFIX_LENGTH, _MAX_PREFIXES = 6, 20_000  # in tokens; in a client's table
_MAX_WEIGHT, _PSEUDO_COUNT = 0.5, 1.0  # the client's greatest share of a prediction, and uses that count against it


def word_prefixes(encoded: Encoding) -> list[str]:
    """After each token, its word so far. Far into a word it is empty."""
    tokens, words, first, result = encoded.tokens, encoded.word_ids, 0, []
    for position, word in enumerate(words):
        first = first if word == words[first] else position
        result.append("".join(tokens[first : position + 1]) if position - first < _MAX_PREFIX_LENGTH else "")
    return result


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(text.encode()) for text in texts], np.uint32)


def table(words: Iterable[tuple[Encoding, float]]) -> WordTable:
    """From words with their counts. A beginning's row has its likeliest next tokens, and then the odds of each."""
    uses, following = defaultdict[str, float](float), defaultdict[str, Counter[int]](Counter)
    for encoded, count in words:
        prefixes = word_prefixes(encoded)
        for prefix in prefixes:
            uses[prefix] += count
        for prefix, token in zip(prefixes, encoded.ids[1:]):
            following[prefix][token] += count  # type: ignore[assignment]
    kept = sorted(filter(None, following), key=lambda prefix: -following[prefix].total())[:_MAX_PREFIXES]
    values = np.zeros((len(kept), 2, _CANDIDATES), np.float32)
    for row, prefix in zip(values, kept):
        tokens, counts = zip(*following[prefix].most_common(_CANDIDATES))
        weights = _MAX_WEIGHT * np.array(counts) / (uses[prefix] + _PSEUDO_COUNT)
        row[:, : len(tokens)] = tokens, weights / (1 - weights.sum())
    hashes, rows = np.unique(_hashes(kept), return_index=True)
    return WordTable(hashes, values[rows].reshape(-1, 2 * _CANDIDATES))


def look_up(table: WordTable, vocabulary: Vocabulary, prefixes: Sequence[str], units: int) -> np.ndarray:
    """A beginning that the table lacks has odds of 0."""
    if not len(table.hashes):
        return np.zeros((units, 2 * _CANDIDATES), np.float32)
    hashes = _hashes(prefixes)
    rows = np.searchsorted(table.hashes, hashes).clip(max=len(table.hashes) - 1)
    return table.values[rows] * (table.hashes[rows] == hashes)[:, None]


def interpolation_shift(logits: jax.Array, rows: jax.Array) -> jax.Array:
    """What to add to the logits, so that each candidate gains its share of the probability and the rest shrink."""
    tokens, odds = rows[:, :_CANDIDATES].astype(jnp.int32), rows[:, _CANDIDATES:]
    log_p = jnp.take_along_axis(logits, tokens, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)
    gains = jnp.where(odds > 0, jax.nn.softplus(jnp.log(jnp.where(odds > 0, odds, 1)) - log_p), 0)
    return jnp.zeros_like(logits).at[jnp.arange(len(logits))[:, None], tokens].add(gains)
