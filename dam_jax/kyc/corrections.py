"""The counts head: for each task, what it reads in a sketch, and what it then adds to the plain head's logits.

classify   the log-ratio of the client's label shares to the usual ones
lm         for each word, a learned function of its count against its background rate, gated by the context
ner        for each token, a learned function of how often the client writes that word, and how often with a capital
"""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.kyc import shares
from dam_jax.kyc.dense_layers import Params, linear, new_linear
from dam_jax.kyc.vocabulary import Tally, Vocabulary

CUES = 6
_PRIOR_WORDS = (2e3, 2e4)  # how much background text a client's counts are smoothed with
_HIDDEN = 32
_QUICK = 40  # the LM's few weights here learn this much faster than its output layer may


class Correction(NamedTuple):
    evidence: Callable[[Vocabulary, shares.Estimator, Tally], np.ndarray]
    init: Callable[[jax.Array, int, int], Params]  # (key, features, classes)
    digest: Callable[[Params, jax.Array], jax.Array]  # of the evidence
    shift: Callable[[Params, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]  # (…, x, logits, digest, cues)
    least_trust: Callable[[jax.Array], Any] = lambda digest: 0.0


class WordTable(NamedTuple):
    """All of a client's words: names are seldom in the vocabulary."""

    hashes: np.ndarray  # sorted
    values: np.ndarray  # for each: its log count, its share with a capital, and its log rate


NO_WORDS = WordTable(np.zeros(0, np.uint32), np.zeros((0, 3), np.float16))


def _hash(word: str) -> int:
    return zlib.crc32(word.lower().encode())


def word_table(tally: Tally) -> WordTable:
    hashes, places = np.unique(np.array([_hash(word) for word in tally.cased], np.uint32), return_inverse=True)
    counts = np.array(list(tally.cased.values()), float)
    total, capitals = (np.bincount(places, counts * each) for each in (1, [word[0].isupper() for word in tally.cased]))
    values = np.stack([np.log1p(total), capitals / total, np.log(total / tally.sketch.words)], 1)
    return WordTable(hashes, values.astype(np.float16))


def cues(table: WordTable, vocabulary: Vocabulary, words: Sequence[str], units: int) -> np.ndarray:
    """`[units, CUES]`. Without a table they are zeros, and `words` is not read."""
    if not len(table.hashes):
        return np.zeros((units, CUES), np.float32)
    hashes, capital = np.array([_hash(word) for word in words], np.uint32), [word[0].isupper() for word in words]
    columns = vocabulary.look_up(words)
    background = np.log(np.where(columns, vocabulary.rates[columns], vocabulary.rates[-1] / 2))
    at = np.searchsorted(table.hashes, hashes).clip(max=len(table.hashes) - 1)
    seen, (count, share, rate) = table.hashes[at] == hashes, table.values[at].T
    known = np.stack(
        [np.ones(len(at)), count.clip(max=6) / 3, 2 * share - 1, share == 1, (rate - background).clip(-6, 6) / 3]
    )
    return np.vstack([seen * known, capital]).T.astype(np.float32)


def _casing(vocabulary: Vocabulary, estimator: Any, tally: Tally) -> np.ndarray:
    """Signs that capitals mean little here: hardly a word has one, or most do. Both are 0 for ordinary text."""
    counts = Counter[bool]()
    for word, count in tally.cased.items():
        counts[word[0].isupper()] += count
    share = (counts[True] + 3) / (counts.total() + 20)
    return np.array([1 - share / 0.04, share / 0.4 - 1]).clip(0, 1)


def _new_mlp(key: jax.Array, inputs: int, outputs: int) -> Params:
    return {"first": new_linear(key, inputs, _HIDDEN), "last": new_linear(key, _HIDDEN, outputs, 0)}


def _mlp(params: Params, x: jax.Array) -> jax.Array:
    return linear(params["last"], jnp.tanh(linear(params["first"], x)))


def _tag_shift(params: Params, x: jax.Array, logits: jax.Array, casing: jax.Array, word_cues: jax.Array) -> jax.Array:
    # It sees the plain head's opinion and not the features, which would let it learn who the training clients are.
    everywhere = jnp.broadcast_to(casing, (len(x), len(casing)))
    return _mlp(params, jnp.concatenate([jax.nn.softmax(logits), word_cues, everywhere], -1))


def _word_evidence(vocabulary: Vocabulary, estimator: Any, tally: Tally) -> np.ndarray:
    """`[vocabulary, 5]`. The words that a sketch left out are taken to follow the background."""
    rates, counts = vocabulary.rates, tally.counts
    total = max(tally.sketch.words, counts.sum())
    ratios = [np.log((counts / rates + prior + total - counts.sum()) / (total + prior)) for prior in _PRIOR_WORDS]
    sizes = [np.log1p(counts).clip(max=9) / 3, np.log1p(total * rates).clip(max=9) / 3, np.log(rates * len(rates)) / 3]
    return np.stack(ratios + sizes, 1)


def _word_biases(params: Params, evidence: jax.Array) -> jax.Array:
    return evidence[:, 1] / 2 + _mlp(jax.tree.map(lambda w: _QUICK * w, params["words"]), evidence)[:, 0]


def _new_word_model(key: jax.Array, features: int, classes: int) -> Params:
    words = jax.tree.map(lambda w: w / _QUICK, _new_mlp(key, len(_PRIOR_WORDS) + 3, 1))
    return {"words": words, "gate": new_linear(key, features, 1, 0)}


CORRECTIONS = {
    "classify": Correction(
        evidence=lambda vocabulary, estimator, tally: shares.log_ratios(estimator, tally),
        init=lambda key, features, classes: {},
        digest=lambda params, evidence: evidence,
        shift=lambda params, x, logits, digest, word_cues: digest,
    ),
    "lm": Correction(
        evidence=_word_evidence,
        init=_new_word_model,
        digest=_word_biases,
        shift=lambda params, x, logits, biases, word_cues: 2 * jax.nn.sigmoid(10 * linear(params["gate"], x)) * biases,
    ),
    "ner": Correction(
        evidence=_casing,
        init=lambda key, features, classes: _new_mlp(key, classes + CUES + 2, classes),
        digest=lambda params, evidence: evidence,
        shift=_tag_shift,
        least_trust=jnp.max,  # trust is chosen on ordinary text, and says nothing of text that has lost its case
    ),
}
