"""Virtual clients: resamples of a real client's rows, with other sizes, label shares and casing.

A few dozen real clients are too few to learn how to read a sketch. A virtual client's sketch never counts the rows
that it is scored on, since a real client's cannot count the requests that it will send.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import counting, summary
from dam_jax.data.documents import Document
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.vocabulary import Tally

_FEWEST_SKETCHED = 20  # rows
_SKEWED, _PRUNED = 0.75, 0.15  # of virtual clients have other label shares, and leave rare words out of the sketch
_CASINGS: tuple[Callable[[str], str], ...] = (str.lower, str.upper, str.lower, str.title)


class Corpus(NamedTuple):
    """A training client's rows, or a recased copy of some."""

    owner: int
    scored: list[Document]
    sketched: list[Document]  # if empty, sketches count some of `scored`, which are then not scored
    recased: bool = False


class Virtual(NamedTuple):
    corpus: int
    tally: Tally
    rows: np.ndarray  # to score; a row may repeat
    shares: np.ndarray  # of a classifier's labels, among the rows sketched


def recased(rows: Sequence[Document], change: Callable[[str], str]) -> list[Document]:
    changed = ((row, change(row.text)) for row in rows)
    return [row._replace(text=text) for row, text in changed if len(text) == len(row.text)]  # or offsets would move


def with_recased(corpora: Sequence[Corpus], share: float) -> list[Corpus]:
    """Adds for each a copy of that `share` of its rows, in lower, upper or title case."""
    copies = [
        Corpus(owner, recased(scored[: round(share * len(scored))], change), recased(sketched, change), recased=True)
        for (owner, scored, sketched, _), change in zip(corpora, itertools.cycle(_CASINGS))
    ]
    return [*corpora, *(copy for copy in copies if copy.scored)]


def draw(model: KycModel, corpora: Sequence[Corpus], seed: int) -> list[Virtual]:
    """`virtual_clients` for each corpus; or with none, as in the paper, each corpus as it is."""
    if not model.settings.virtual_clients:
        return [
            Virtual(i, _tally(model, each.sketched or each.scored), np.arange(len(each.scored)), np.zeros(0))
            for i, each in enumerate(corpora)
        ]
    return [
        _resample(model, i, corpus, np.random.default_rng((seed, i, number)))
        for i, corpus in enumerate(corpora)
        for number in range(max(1, model.settings.virtual_clients // (4 if corpus.recased else 1)))
    ]


def _resample(model: KycModel, number: int, corpus: Corpus, rng: np.random.Generator) -> Virtual:
    pool = corpus.sketched or corpus.scored
    most = len(pool) if corpus.sketched else max(1, 2 * len(pool) // 3)
    size = round(most * (min(_FEWEST_SKETCHED, most) / most) ** rng.random() ** 2)  # mostly large
    skewed = model.task == "classify" and rng.random() < _SKEWED
    usual = _shares(model, pool)
    wanted = rng.dirichlet(len(usual) * usual + 0.01) + 1e-3 if skewed else usual

    def chances(rows: Sequence[Document]) -> np.ndarray:
        by_label = dict(zip(model.labels, wanted / (usual + 1e-3))) if skewed else {}
        weights = np.array([by_label.get(str(row.label), 1.0) for row in rows])
        return weights / weights.sum()

    # Drawing more than this without replacement would use up the commonest label, and undo the skew.
    size = min(size, max(1, round(0.7 / chances(pool).max())))
    counted = rng.choice(len(pool), size, replace=False, p=chances(pool))
    rows = np.arange(len(corpus.scored))
    if not corpus.sketched and len(rows) > size:
        rows = np.setdiff1d(rows, counted)
    rows = rng.choice(rows, len(rows), p=chances([corpus.scored[i] for i in rows])) if skewed else rng.permutation(rows)
    sketched, least = [pool[i] for i in counted], int(rng.integers(2, 6)) if rng.random() < _PRUNED else 1
    return Virtual(number, _tally(model, sketched, least), rows, _shares(model, sketched))


def _shares(model: KycModel, rows: Sequence[Document]) -> np.ndarray:
    return np.array([sum(row.label == label for row in rows) for label in model.labels]) / len(rows)


def _tally(model: KycModel, rows: Sequence[Document], min_count: int = 1) -> Tally:
    return model.vocabulary.tally(sketch_for(model, [row.text for row in rows], min_count))


def sketch_for(model: KycModel, texts: Sequence[str], min_count: int = 1) -> counting.Sketch:
    """With a summary, if the model reads one."""
    sketch = counting.sketch(texts, min_count=min_count)
    return summary.added(sketch, texts) if model.settings.sketch == "summary" else sketch
