"""Which words carry which style: a logistic regression on words and word pairs.

It picks the words to rewrite and reranks the rewrites. Its weights on the source domains are the prior for a
target's, so a handful of shots corrects it without replacing it.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

Sentence = Sequence[str]  # word keys

_PRIOR_VARIANCE = 0.5
_ROWS_FOR_PRUNING = 2000  # with more, a feature seen once is left out
_BIAS = ""


class Markers(NamedTuple):
    rows: dict[str, int]  # feature to row of `weights`
    weights: np.ndarray  # [features, labels]

    def of(self, features: Sequence[str]) -> np.ndarray:
        rows = np.array([self.rows.get(feature, -1) for feature in features], int)
        return np.where(rows[:, None] >= 0, self.weights[rows], 0)

    def log_probabilities(self, sentence: Sentence) -> np.ndarray:
        logits = self.of(_features(sentence)).sum(0)
        return logits - np.logaddexp.reduce(logits)

    def strengths(self, sentence: Sentence, label: int, against: int) -> np.ndarray:
        """How far each word speaks for `label` rather than `against`. The words of a pair share its weight."""
        pairs = self.of(_pairs(sentence))
        shares = self.of(sentence) + (pairs[:-1] + pairs[1:]) / 2
        return shares[:, label] - shares[:, against]


def _pairs(sentence: Sentence) -> list[str]:
    return [f"{a} {b}" for a, b in itertools.pairwise(["", *sentence, ""])]


def _features(sentence: Sentence) -> list[str]:
    return list(dict.fromkeys([_BIAS, *sentence, *_pairs(sentence)]))


def empty(labels: int) -> Markers:
    return Markers({_BIAS: 0}, np.zeros((1, labels)))


def fit(sentences: Sequence[Sentence], labels: Sequence[int], prior: Markers) -> Markers:
    """The most probable weights under a Gaussian centred on `prior`. Every label counts equally."""
    rows = [_features(sentence) for sentence in sentences]
    least = 1 + (len(rows) > _ROWS_FOR_PRUNING)
    counts = Counter(feature for row in rows for feature in row)
    names = [feature for feature, count in counts.items() if count >= least or feature in prior.rows]
    column = {feature: i for i, feature in enumerate(names)}
    columns = [[column[feature] for feature in row if feature in column] for row in rows]
    ends = np.cumsum([0, *map(len, columns)])
    present = sparse.csr_array((np.ones(ends[-1]), np.concatenate(columns), ends), (len(rows), len(names)))

    centre = prior.of(names)
    wanted = np.eye(centre.shape[1])[np.asarray(labels)]
    importance = (len(rows) / len(set(labels)) / (wanted @ wanted.sum(0)))[:, None]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        shift = flat.reshape(centre.shape)
        log_p = special.log_softmax(present @ (centre + shift), axis=1)
        gradient = present.T @ (importance * (np.exp(log_p) - wanted)) + shift / _PRIOR_VARIANCE
        return (shift**2).sum() / (2 * _PRIOR_VARIANCE) - (importance * wanted * log_p).sum(), gradient.ravel()

    best = optimize.minimize(objective, np.zeros(centre.size), jac=True, method="L-BFGS-B", options={"maxiter": 100})
    return _combine([prior, Markers(column, best.x.reshape(centre.shape))], 1)


def average(parts: Sequence[Markers]) -> Markers:
    """Words of style agree between domains and keep their weight; words of one domain's topics lose most of it."""
    return _combine(parts, 1 / len(parts))


def _combine(parts: Sequence[Markers], factor: float) -> Markers:
    names = list(dict.fromkeys(feature for part in parts for feature in part.rows))
    return Markers({feature: i for i, feature in enumerate(names)}, factor * np.sum([p.of(names) for p in parts], 0))
