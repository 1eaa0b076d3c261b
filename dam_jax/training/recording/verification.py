"""Retrains with less weight on some rows, and compares the change in the query losses with the scores' prediction."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from dam_jax.errors import InputError
from dam_jax.runs import host_arrays
from dam_jax.training import progress
from dam_jax.training.recording.query_losses import QueryLosses
from dam_jax.training.recording.step import Inputs
from dam_jax.training.recording.trajectory import Trajectory

_MAX_SCALE_ERROR = 3.0  # if the error is noise, a scale of 1/3 corresponds to an LDS of about 0.55
_CHECKED_FRACTION, _MAX_DOWNWEIGHT = 0.1, 0.5  # the fraction of rows to down-weight, and by how much
_JITTER, _MAX_ROUNDING, _ROUNDING_ULPS = 1e-3, 1e-3, 32


class Verification(NamedTuple):
    """What `Run.verify` and `Run.check` return. The arrays have a row for each retraining."""

    lds: float
    """The linear datamodeling score: the Spearman correlation of predicted and true changes, averaged over the query
    losses.

    1 is perfect, and 0 is noise. `check` retrains too few times for it, and returns NaN.
    """
    scale: float
    """The regression slope of the true changes on the predicted ones. It is 1 ideally, and near 0 for a chaotic run."""
    is_reliable: bool
    """Whether the scale is between a third and three, or the changes are too small to tell from rounding."""
    predicted: np.ndarray
    """`[retrainings, query losses]`: the change in each query loss that the scores predict."""
    true: np.ndarray
    """The change that retraining gave, in the same shape."""
    removed: np.ndarray
    """`[retrainings, rows]`: the fraction of its weight that each row lost."""


class Experiment:
    """`scores[k]` has a last axis of query losses. `rows[k]` gives the row of each loss of step k, or -1."""

    def __init__(self, trajectory: Trajectory, query_losses: QueryLosses, scores: Sequence[Any], rows: Any) -> None:
        self._trajectory, self._query_losses = trajectory, query_losses
        self._rows = (
            _default_row_numbers([np.shape(step_scores)[:-1] for step_scores in scores])
            if rows is None
            else list(map(np.asarray, rows))
        )
        if [ids.shape for ids in self._rows] != [np.shape(step_scores)[:-1] for step_scores in scores]:
            raise InputError("rows needs an array of row numbers for each step, with the shape of its losses")
        # The score of each whole row.
        self._row_scores = np.zeros((1 + max(ids.max() for ids in self._rows), query_losses.count))
        for number, (step_scores, numbers) in enumerate(zip(scores, self._rows)):
            weights = 1 if trajectory.weights is None else np.asarray(trajectory.weights[number])[..., None]
            np.add.at(self._row_scores, numbers[numbers >= 0], (step_scores * weights)[numbers >= 0])
        self._present = np.unique(np.concatenate([ids[ids >= 0] for ids in self._rows]))
        self._value = self._query_losses_at(trajectory.step.on_device(trajectory.end()))
        # Normalise each query loss, so that all count equally whatever their scale.
        norms = np.linalg.norm(self._row_scores, axis=0)
        self._normalisers = 1 / np.where(norms > 0, norms, 1)

    def verify(self, retrainings: int, fraction: float, rng: np.random.Generator) -> Verification:
        if retrainings < 3 or not 0 < fraction < 1:
            raise InputError("retrainings must be 3 or more, and fraction must lie between 0 and 1")
        count, removed = math.ceil(fraction * len(self._present)), np.zeros((retrainings, len(self._row_scores)))
        for mask in removed:
            mask[rng.choice(self._present, count, replace=False)] = 1
        result = self._compare(removed)
        varying = [pair for pair in zip(result.predicted.T, result.true.T) if np.ptp(pair[0]) and np.ptp(pair[1])]
        return result._replace(lds=float(np.mean([stats.spearmanr(*pair).statistic for pair in varying] or math.nan)))

    def check(self, rng: np.random.Generator) -> Verification:
        """One retraining down-weights rows that score above the median, and the other rows that score below it.

        The effects of random rows would mostly cancel. These add up, so two retrainings can tell the scores from noise.
        """
        order = self._present[np.argsort(self._row_scores[self._present] @ self._normalisers, kind="stable")]
        count, removed = max(1, round(_CHECKED_FRACTION * len(order))), np.zeros((2, len(self._row_scores)))
        for fractions, half in zip(removed, np.array_split(order, 2)):
            fractions[rng.permutation(half)[:count]] = _MAX_DOWNWEIGHT * min(1, _CHECKED_FRACTION * len(order))
        result = self._compare(removed)
        if result.is_reliable:
            return result
        # Under low-precision matmuls, a short run's true effects may be smaller than its rounding error. A third
        # retraining with a tiny perturbation measures that error.
        jitter = _JITTER * rng.standard_normal((1, len(self._row_scores)))
        (rounding,) = np.abs(self._changes(jitter) + jitter @ self._row_scores)
        is_rounding = bool(np.all(rounding <= _MAX_ROUNDING * np.abs(self._value)))
        return result._replace(is_reliable=is_rounding and self._error(result) <= 2 * self._norm(rounding))

    def _compare(self, removed: np.ndarray) -> Verification:
        predicted, true = -removed @ self._row_scores, self._changes(removed)
        x, y = ((changes - changes.mean(0)) * self._normalisers for changes in (predicted, true))
        scale = float((x * y).sum() / (x * x).sum()) if x.any() else math.nan
        result = Verification(
            math.nan, scale, 1 / _MAX_SCALE_ERROR < scale < _MAX_SCALE_ERROR, predicted, true, removed
        )
        rounding = _ROUNDING_ULPS * np.finfo(self._value.dtype).eps * np.abs(self._value)
        return result._replace(is_reliable=result.is_reliable or self._error(result) <= self._norm(rounding))

    def _error(self, result: Verification) -> float:
        return self._norm((result.true - result.predicted).std(0))

    def _norm(self, by_query: np.ndarray) -> float:
        return float(np.linalg.norm(by_query * self._normalisers))

    def _query_losses_at(self, weights: list[Any]) -> np.ndarray:
        found = host_arrays.to_host(self._query_losses.at(weights)).ravel()
        return found.astype(np.promote_types(found.dtype, np.float32))

    def _changes(self, removed: np.ndarray) -> np.ndarray:
        """The true changes, from two retrainings at a time. A folder caches the results, so a repeated call resumes."""
        trajectory, disk, values = self._trajectory, self._trajectory.disk, []

        def reweighted(fractions: np.ndarray, number: int, inputs: Inputs) -> Inputs:
            kept = 1 - np.append(fractions, 0)[self._rows[number]]
            return inputs._replace(weights=np.asarray(inputs.weights * kept, inputs.weights.dtype))

        with progress.bar(trajectory.show_progress) as bar:
            task = bar.add_task("retraining", total=len(removed) * trajectory.count, note="")
            for first in range(0, len(removed), 2):
                pair = removed[first : first + 2]
                name = (
                    f"retrained-{host_arrays.checksum((pair, self._rows), self._query_losses.digest):08x}"
                    if disk
                    else ""
                )
                if not (found := disk.get(name) if disk else None):
                    variants = [functools.partial(reweighted, fractions) for fractions in pair]
                    found = list(map(self._query_losses_at, trajectory.retrain(variants, lambda: bar.advance(task))))
                    if disk:
                        disk.put(name, found)
                values += found
                bar.update(task, completed=len(values) * trajectory.count)
        return np.array(values, float) - self._value


def _default_row_numbers(shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The default row numbers: each entry of a step's first axis is a separate row."""
    found, first = [], 0
    for shape in shapes:
        count = shape[0] if shape else 1
        found.append(np.repeat(first + np.arange(count), math.prod(shape[1:])).reshape(shape))
        first += count
    return found


def refusal(found: Verification, advice: str) -> InputError:
    return InputError(
        f"the scores are noise: retraining showed {found.scale:z.2g} times the change that they predict, "
        f"where 1 is right. {advice}"
    )
