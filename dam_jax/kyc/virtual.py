"""Virtual clients: data augmentation that resamples a real client's rows with other sizes, class priors and casing.

A few dozen real clients are too few examples from which to learn how to read a sketch. A virtual client's sketch never
counts the rows that it is scored on, just as a real client's cannot count its future requests.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import counting, summary
from dam_jax.data.rows.checking import Document
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.vocabulary import WordCounts

_MIN_SKETCHED = 20  # rows
_SKEW_PROBABILITY = 0.75  # the probability that a virtual client gets new class priors
_PRUNE_PROBABILITY, _PRUNE_COUNTS = 0.15, (1, 6)  # the probability of a random `min_count`, and its range
_RECASED_RATIO = 4  # a recased copy gets this many times fewer virtual clients
_CASINGS: tuple[Callable[[str], str], ...] = (str.lower, str.upper, str.lower, str.title)


class RowPool(NamedTuple):
    """What virtual clients are drawn from: a training client's rows, or a recased copy of some."""

    owner: int  # the real client's index
    scored: list[Document]
    sketched: list[Document]  # if empty, each virtual client splits `scored` into rows to sketch and rows to score
    is_recased: bool = False


class VirtualClient(NamedTuple):
    pool: int  # an index into `TrainingSet.pools`
    counts: WordCounts
    rows: np.ndarray  # indices into the pool's `scored` rows, possibly with repeats
    class_priors: np.ndarray  # among the rows that were sketched


class TrainingSet(NamedTuple):
    pools: Sequence[RowPool]
    clients: Sequence[VirtualClient]


def training_set(model: KycModel, pools: Sequence[RowPool], seed: int) -> TrainingSet:
    """Draws `Settings.virtual_clients` from each pool. If that is 0, each pool is one client, as in the paper."""
    settings, clients = model.settings, []
    if not settings.virtual_clients:
        for index, pool in enumerate(pools):
            counts = _count(model, pool.sketched or pool.scored)
            clients.append(VirtualClient(index, counts, np.arange(len(pool.scored)), np.zeros(0)))
        return TrainingSet(pools, clients)
    if model.task_definition.adaptation.varies_case:
        pools = [*pools, *_recased_copies(pools, settings.recased)]
    for index, pool in enumerate(pools):
        count = max(1, settings.virtual_clients // _RECASED_RATIO) if pool.is_recased else settings.virtual_clients
        clients += [_resample(model, index, pool, np.random.default_rng((seed, index, i))) for i in range(count)]
    return TrainingSet(pools, clients)


def recased(rows: Sequence[Document], change: Callable[[str], str]) -> list[Document]:
    """Changes the rows' case. A row whose length would change is dropped, since its entities' offsets would move."""
    changed = ((row, change(row.text)) for row in rows)
    return [row._replace(text=text) for row, text in changed if len(text) == len(row.text)]


def _recased_copies(pools: Sequence[RowPool], share: float) -> list[RowPool]:
    copies = []
    for pool, change in zip(pools, itertools.cycle(_CASINGS)):
        if scored := recased(pool.scored[: round(share * len(pool.scored))], change):
            copies.append(RowPool(pool.owner, scored, recased(pool.sketched, change), is_recased=True))
    return copies


def _resample(model: KycModel, index: int, pool: RowPool, rng: np.random.Generator) -> VirtualClient:
    sketchable = pool.sketched or pool.scored
    max_size = len(sketchable) if pool.sketched else max(1, 2 * len(sketchable) // 3)
    smallest_share = min(_MIN_SKETCHED, max_size) / max_size
    size = round(max_size * smallest_share ** (rng.random() ** 2))  # mostly near `max_size`

    is_skewed = model.task_definition.adaptation.varies_class_priors and rng.random() < _SKEW_PROBABILITY
    label_weights = _skewing_weights(model, sketchable, rng) if is_skewed else {}

    def probabilities(rows: Sequence[Document]) -> np.ndarray:
        weights = np.array([label_weights.get(str(row.label), 1.0) for row in rows])
        return weights / weights.sum()

    # Sampling more rows than this without replacement would exhaust the commonest label, and undo the skew.
    size = min(size, max(1, round(0.7 / probabilities(sketchable).max())))
    sketched_indices = rng.choice(len(sketchable), size, replace=False, p=probabilities(sketchable))

    scored_indices = np.arange(len(pool.scored))
    if not pool.sketched and len(scored_indices) > size:
        scored_indices = np.setdiff1d(scored_indices, sketched_indices)
    if is_skewed:
        scorable = [pool.scored[i] for i in scored_indices]
        scored_indices = rng.choice(scored_indices, len(scored_indices), p=probabilities(scorable))
    else:
        scored_indices = rng.permutation(scored_indices)

    min_count = int(rng.integers(*_PRUNE_COUNTS)) if rng.random() < _PRUNE_PROBABILITY else counting.MIN_COUNT
    sketched = [sketchable[i] for i in sketched_indices]
    return VirtualClient(index, _count(model, sketched, min_count), scored_indices, _class_priors(model, sketched))


def _skewing_weights(model: KycModel, rows: Sequence[Document], rng: np.random.Generator) -> dict[str, float]:
    """Importance weights by label, for new class priors drawn from a Dirichlet centred on the rows' own."""
    priors = _class_priors(model, rows)
    new_priors = rng.dirichlet(len(priors) * priors + 0.01) + 1e-3
    return dict(zip(model.labels, new_priors / (priors + 1e-3)))


def _class_priors(model: KycModel, rows: Sequence[Document]) -> np.ndarray:
    return np.array([sum(row.label == label for row in rows) for label in model.labels]) / len(rows)


def _count(model: KycModel, rows: Sequence[Document], min_count: int = counting.MIN_COUNT) -> WordCounts:
    return model.vocabulary.count(sketch_for(model, [row.text for row in rows], min_count))


def sketch_for(model: KycModel, texts: Sequence[str], min_count: int = counting.MIN_COUNT) -> counting.Sketch:
    """A sketch under the model's word rule, with a summary if the model reads one."""
    sketch = counting.sketch(texts, min_count=min_count, version=model.vocabulary.word_rule)
    return summary.added(sketch, texts) if model.settings.sketch == "summary" else sketch
