"""Completes a client's words. A rare word is several GPT-2 tokens, and the sketch shows which follows each prefix."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Encoding

from dam_jax.kyc import word_tables
from dam_jax.kyc.vocabulary import Vocabulary
from dam_jax.kyc.word_tables import WordTable

_CANDIDATES = 4  # next tokens kept for each prefix
_MAX_PREFIX_LENGTH = 6  # tokens
_MAX_PREFIXES = 20_000  # in a client's table
_MAX_WEIGHT = 0.5  # in the interpolation
_PSEUDO_COUNT = 1.0  # lowers that weight for a rare prefix


def word_prefixes(encoded: Encoding) -> list[str]:
    """For each token, its word up to and including that token; or "" beyond `_MAX_PREFIX_LENGTH` tokens."""
    tokens, words, first, result = encoded.tokens, encoded.word_ids, 0, []
    for position, word in enumerate(words):
        first = first if word == words[first] else position
        result.append("".join(tokens[first : position + 1]) if position - first < _MAX_PREFIX_LENGTH else "")
    return result


def table(words: Iterable[tuple[Encoding, float]]) -> WordTable:
    """From tokenised words with their counts. A prefix's row has its likeliest next tokens, then their odds."""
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
    hashes, rows = np.unique(word_tables.hashes_of(kept), return_index=True)
    return WordTable(hashes, values[rows].reshape(-1, 2 * _CANDIDATES))


def look_up(table: WordTable, vocabulary: Vocabulary, prefixes: Sequence[str], units: int) -> np.ndarray:
    """Each prefix's row of the table. A prefix that the table lacks gets odds of 0."""
    if not len(table.hashes):
        return np.zeros((units, 2 * _CANDIDATES), np.float32)
    values, is_in_table = word_tables.look_up(table, prefixes)
    return values * is_in_table[:, None]


def interpolation_shift(logits: jax.Array, rows: jax.Array) -> jax.Array:
    """The shift of the logits that turns p into (1 - sum w) p + w, where w has the candidate tokens' weights."""
    tokens, odds = rows[:, :_CANDIDATES].astype(jnp.int32), rows[:, _CANDIDATES:]
    log_p = jnp.take_along_axis(logits, tokens, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)
    gains = jnp.where(odds > 0, jax.nn.softplus(jnp.log(jnp.where(odds > 0, odds, 1)) - log_p), 0)
    return jnp.zeros_like(logits).at[jnp.arange(len(logits))[:, None], tokens].add(gains)
