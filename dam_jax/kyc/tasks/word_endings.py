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
_MAX_PREFIX_LENGTH, _MAX_BEGINNINGS = 6, 20_000  # in tokens; in a client's table
_MIXED_IN, _PRIOR = 0.5, 1.0  # the client's greatest share of a prediction, and uses that count against it


def beginnings(encoded: Encoding) -> list[str]:
    """After each token, its word so far. Far into a word it is empty."""
    tokens, words, first, found = encoded.tokens, encoded.word_ids, 0, []
    for place, word in enumerate(words):
        first = first if word == words[first] else place
        found.append("".join(tokens[first : place + 1]) if place - first < _MAX_PREFIX_LENGTH else "")
    return found


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.array([zlib.crc32(text.encode()) for text in texts], np.uint32)


def table(words: Iterable[tuple[Encoding, float]]) -> WordTable:
    """From words with their counts. A beginning's row has its likeliest next tokens, and then the odds of each."""
    uses, following = defaultdict[str, float](float), defaultdict[str, Counter[int]](Counter)
    for encoded, count in words:
        begun = beginnings(encoded)
        for beginning in begun:
            uses[beginning] += count
        for beginning, token in zip(begun, encoded.ids[1:]):
            following[beginning][token] += count  # type: ignore[assignment]
    kept = sorted(filter(None, following), key=lambda beginning: -following[beginning].total())[:_MAX_BEGINNINGS]
    values = np.zeros((len(kept), 2, _CANDIDATES), np.float32)
    for row, beginning in zip(values, kept):
        tokens, counts = zip(*following[beginning].most_common(_CANDIDATES))
        shares = _MIXED_IN * np.array(counts) / (uses[beginning] + _PRIOR)
        row[:, : len(tokens)] = tokens, shares / (1 - shares.sum())
    hashes, rows = np.unique(_hashes(kept), return_index=True)
    return WordTable(hashes, values[rows].reshape(-1, 2 * _CANDIDATES))


def rows_for(table: WordTable, vocabulary: Vocabulary, begun: Sequence[str], units: int) -> np.ndarray:
    """A beginning that the table lacks has odds of 0."""
    if not len(table.hashes):
        return np.zeros((units, 2 * _CANDIDATES), np.float32)
    hashes = _hashes(begun)
    rows = np.searchsorted(table.hashes, hashes).clip(max=len(table.hashes) - 1)
    return table.values[rows] * (table.hashes[rows] == hashes)[:, None]


def mixed_in(logits: jax.Array, rows: jax.Array) -> jax.Array:
    """What to add to the logits, so that each candidate gains its share of the probability and the rest shrink."""
    tokens, odds = rows[:, :_CANDIDATES].astype(jnp.int32), rows[:, _CANDIDATES:]
    log_p = jnp.take_along_axis(logits, tokens, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)
    gains = jnp.where(odds > 0, jax.nn.softplus(jnp.log(jnp.where(odds > 0, odds, 1)) - log_p), 0)
    return jnp.zeros_like(logits).at[jnp.arange(len(logits))[:, None], tokens].add(gains)
