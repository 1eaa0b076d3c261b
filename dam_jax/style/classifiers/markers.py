"""The markers: a logistic regression on unigrams and bigrams, whose weights tell which words carry which style.

They pick the words to rewrite, and rank the rewrites. The weights from the source domains are the prior mean for a
target's, so a handful of shots corrects them without replacing them.
"""

import itertools
import json
from array import array
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from scipy import sparse

from dam_jax.data.disk import stored
from dam_jax.data.text import words
from dam_jax.style.classifiers import regression

Sentence = Sequence[str]  # words, as `data.text.words.keys` spells them

_PRIOR_VARIANCE = 0.5
_MIN_LOG_RATIO = 0.1  # leaves some variance to a feature that is equally common under every label
_FILE = "markers.json"
_ROWS_FOR_PRUNING = 2000  # in a corpus with more rows, a feature that occurs once is left out
_MIN_CLAIM = 0.1  # each word's minimum claim to a bigram's weight, relative to that weight
_COMMON_WORD_PAIRS = 5  # a word in this many bigrams has half weight in the ridge regression of `smoothed`
_CLEAR_SHARE = 0.25  # a clear marker has at least this share of the strongest word's strength
_BIAS = ""  # the intercept's feature; in a bigram, it stands for the start or end of the sentence


class Markers(NamedTuple):
    rows: dict[str, int]  # feature to row of `weights`
    weights: np.ndarray  # [features, labels]

    def of(self, features: Sequence[str]) -> np.ndarray:
        """A row of weights for each feature, with zeros for an unknown one."""
        rows = np.array([self.rows.get(feature, -1) for feature in features], int)
        return np.where(rows[:, None] >= 0, self.weights[rows], 0)

    def clear_words(self, share: float = _CLEAR_SHARE) -> set[str]:
        """The words whose weights differ between the labels by more than `share` of the largest such difference."""
        known = list(filter(words.is_lexical, self.rows))
        strengths = np.ptp(self.of(known), axis=1)
        return set(itertools.compress(known, strengths > share * strengths.max(initial=0)))

    def word_margins(self, label: int) -> tuple[list[str], np.ndarray]:
        """The known words, and each one's own log-odds of `label` against its likeliest rival."""
        known = list(filter(words.is_lexical, self.rows))
        weights = self.of(known)
        return known, weights[:, label] - np.delete(weights, label, 1).max(1)

    def log_probabilities(self, sentence: Sentence) -> np.ndarray:
        logits = self.of(_features(sentence)).sum(0)
        return logits - np.logaddexp.reduce(logits)

    def rival(self, sentence: Sentence, label: int) -> int:
        """The likeliest of the other labels."""
        if self.weights.shape[1] == 2:
            return 1 - label
        others = np.arange(self.weights.shape[1]) != label
        return int(np.where(others, self.log_probabilities(sentence), -np.inf).argmax())

    def margin(self, sentence: Sentence, label: int) -> float:
        """The log-odds of `label` against its rival."""
        scores = self.of(_features(sentence)).sum(0)
        return float(scores[label] - np.delete(scores, label).max())

    def word_strengths(self, sentence: Sentence, label: int, against: int) -> np.ndarray:
        """Each word's contribution to the log-odds of `label` over `against`; −∞ for a word that may not be edited.

        A bigram's weight goes mostly to the word whose own weight has the same sign: in "a bad" to "bad", and in "not
        good" to "not".
        """
        word_weights, pair_weights = self.of(sentence), self.of(_pairs(sentence))
        own = word_weights[:, label] - word_weights[:, against]
        pairs = pair_weights[:, label] - pair_weights[:, against]
        opening, inner, closing = pairs[0], pairs[1:-1], pairs[-1]

        def claim(word_strength: np.ndarray) -> np.ndarray:
            return (np.sign(inner) * word_strength).clip(0) + _MIN_CLAIM * np.abs(inner)

        left_claim, right_claim = claim(own[:-1]), claim(own[1:])
        to_left = inner * left_claim / np.maximum(left_claim + right_claim, 1e-12)
        from_pair_before = np.r_[opening / 2, inner - to_left]  # a boundary bigram gives its word half
        from_pair_after = np.r_[to_left, closing / 2]
        shares = own + from_pair_before + from_pair_after
        return np.where([words.is_lexical(key) for key in sentence], shares, -np.inf)

    def strengths_against(self, sentence: Sentence, label: int) -> np.ndarray:
        """Each word's contribution to the log-odds of the likeliest other label against `label`."""
        return self.word_strengths(sentence, self.rival(sentence, label), against=label)


def _pairs(sentence: Sentence) -> list[str]:
    return [f"{a} {b}" for a, b in itertools.pairwise(["", *sentence, ""])]


def _features(sentence: Sentence) -> list[str]:
    return list(dict.fromkeys([_BIAS, *sentence, *_pairs(sentence)]))


def empty(labels: int) -> Markers:
    return Markers({_BIAS: 0}, np.zeros((1, labels)))


def fit(
    sentences: Sequence[Sentence], labels: Sequence[int], prior: Markers, keepable: Container[str] | None = None
) -> Markers:
    """The MAP weights under a Gaussian prior centred on `prior`, with the labels balanced.

    Only features that are `keepable` are added. A bigram with the sentence's boundary is keepable if its word is.
    """
    min_count = 2 if len(sentences) > _ROWS_FOR_PRUNING else 1
    counts = Counter(itertools.chain.from_iterable(map(_features, sentences)))
    names = [
        feature
        for feature, count in counts.items()
        if feature in prior.rows or (count >= min_count and (keepable is None or feature.strip() in keepable))
    ]
    column = {feature: i for i, feature in enumerate(names)}
    # The features are made twice, since a large corpus's strings would not fit in memory.
    columns, ends = array("i"), array("i", [0])
    for sentence in sentences:
        columns.extend([column[feature] for feature in _features(sentence) if feature in column])
        ends.append(len(columns))
    present = sparse.csr_array((np.ones(len(columns)), columns, ends), (len(sentences), len(names)))

    centre = prior.of(names)
    # As in Wang and Manning (2012), a feature whose counts differ little between labels is held closer to the prior.
    counts_by_label = present.T @ regression.balanced(labels, centre.shape[1]) + 1
    log_ratio = np.log(counts_by_label.max(1) / counts_by_label.min(1))
    variance = _PRIOR_VARIANCE * (log_ratio + _MIN_LOG_RATIO)[:, None]
    change = Markers(column, regression.fit_offset(present, labels, centre, variance))
    return _scaled_sum([prior, change], 1)


def combined(parts: Sequence[Markers]) -> Markers:
    """The sum of n domains' weights over √n. Style words agree across domains and grow, and topic words shrink."""
    return _scaled_sum(parts, len(parts) ** -0.5)


def smoothed(markers: Markers, lexicon: Sequence[str], vectors: np.ndarray) -> Markers:
    """Adds to each word of `lexicon` the weights that its embedding predicts, by ridge regression on the known words.

    The logistic regression gives little weight to a rare word, or to one that mostly occurs beside a stronger one. If
    such a word is left in a rewrite, the result mixes two styles.
    """
    # Word counts are not stored, so a word's number of bigrams stands in for its frequency.
    pairs = Counter(word for feature in markers.rows if " " in feature for word in feature.split(" "))
    pair_counts = np.array([pairs[word] for word in lexicon], np.float32)
    weighted = vectors.T * (pair_counts / (pair_counts + _COMMON_WORD_PAIRS))
    coefficients = np.linalg.solve(weighted @ vectors + np.eye(len(weighted)), weighted @ markers.of(lexicon))
    predicted = Markers({word: row for row, word in enumerate(lexicon)}, vectors @ coefficients)
    return _scaled_sum([markers, predicted], 1)


def save(markers: Markers, run: epath.Path) -> None:
    (run / _FILE).write_text(json.dumps(dict(zip(markers.rows, markers.weights.round(5).tolist()))))


def load(run: epath.Path) -> Markers:
    weights_by_feature = stored.validated(run / _FILE, dict[str, list[float]])
    rows = {feature: row for row, feature in enumerate(weights_by_feature)}
    return Markers(rows, np.array(list(weights_by_feature.values())))


def _scaled_sum(parts: Sequence[Markers], factor: float) -> Markers:
    names = list(dict.fromkeys(feature for part in parts for feature in part.rows))
    total = np.sum([part.of(names) for part in parts], 0)
    return Markers({feature: row for row, feature in enumerate(names)}, factor * total)
