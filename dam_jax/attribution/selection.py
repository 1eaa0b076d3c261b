"""`dam select`: data selection by projected gradient descent on the row weights, after Engstrom et al. (2025).

Each round trains on the rows kept so far, and differentiates the queries' mean loss in the weight of every row,
including dropped ones. It then drops the rows with the highest scores summed over all rounds, a few more each time.
Each round shuffles the batches, so that a row's total depends less on its position in training.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dam_jax.attribution import metasmoothness, tuning
from dam_jax.attribution.examples import Example
from dam_jax.errors import InputError
from dam_jax.runs import announcements

_log = logging.getLogger(__name__)

_SHARING_ROWS = 32  # a dropped row's weight is shared among about this many rows of neighbouring steps


class Request(NamedTuple):
    drop: float = 0.2  # the fraction of the rows to drop
    rounds: int = 3
    held_out: float = 0.25  # the fraction of the queries that only evaluate the result
    checks: bool = True
    work: Path | None = None  # a folder for the rounds' checkpoints


class Selection(NamedTuple):
    is_kept: np.ndarray  # for each row
    eps_root: float
    held_out: int  # the number of held-out queries
    losses: tuple[float, float] | None  # their loss after training on all rows, and on the kept rows


def select(job: tuning.Tuning, request: Request) -> Selection:
    guiding, held_out = _split_queries(job.queries, request.held_out, job.settings.seed)
    is_usable, queries = job.token_counts > 0, tuning.pack_as_one(guiding)
    if not 0 < round(request.drop * is_usable.sum()) < is_usable.sum():
        raise InputError(f"--drop {request.drop:g} of {is_usable.sum()} rows is none of them, or all")

    def folder_for(eps_root: float, number: int = 1) -> Path | None:
        return request.work and request.work / f"eps-root-{eps_root:g}-round-{number}"

    announcements.announce()
    with tuning.precision():
        eps_root = metasmoothness.choose(job)
        metasmoothness.log_time_estimate(job, eps_root, 3.5 * request.rounds + 2 * request.checks + 2)
        options = {"checks": request.checks, "may_raise_eps_root": job.settings.eps_root is None}
        run, eps_root, scores, _ = metasmoothness.checked_scores(
            job, queries, eps_root, folder_for=folder_for, **options
        )
        is_kept, total_scores = is_usable, np.zeros(len(is_usable))
        for number in range(1, request.rounds + 1):
            steps = _order(job, number)
            if number > 1:
                del run  # frees its checkpoints before the next run makes its own
                weights = _weights(job, is_kept, steps)
                run = job.record(
                    eps_root, weights, steps=steps, folder=folder_for(eps_root, number), keeps_checkpoints=True
                )
                scores = run.grad(job.query_loss, queries=queries)["weights"]
            total_scores += _relative_scores(job, scores, is_kept, steps)
            is_kept = without_the_highest(total_scores, is_usable, request.drop * number / request.rounds)
            loss = job.losses_of(run.params, queries)[0]
            _log.info("round %d: the queries' loss was %.4f, and %d rows are now kept", number, loss, is_kept.sum())
        del run
        if not held_out:
            return Selection(is_kept, eps_root, 0, None)
        trained = (trained_on(job, mask, eps_root) for mask in (is_usable, is_kept))
        with_all, with_kept = (job.losses_of(params, tuning.pack_as_one(held_out))[0] for params in trained)
    return Selection(is_kept, eps_root, len(held_out), (with_all, with_kept))


def trained_on(job: tuning.Tuning, is_kept: np.ndarray, eps_root: float) -> Any:
    """Trains on the kept rows, in a batch order that no round of the selection uses."""
    steps = _order(job, 0)
    return job.record(eps_root, _weights(job, is_kept, steps), steps=steps).params


def without_the_highest(values: np.ndarray, is_usable: np.ndarray, share: float) -> np.ndarray:
    is_kept = is_usable.copy()
    is_kept[np.argsort(np.where(is_usable, -values, np.inf), kind="stable")[: round(share * is_usable.sum())]] = False
    return is_kept


def _order(job: tuning.Tuning, number: int) -> list[int]:
    """The order of the batches in round `number`. Each batch stays within its epoch."""
    steps = np.arange(len(job.batches)).reshape(job.settings.epochs, -1)
    if number != 1 and job.settings.shuffle:
        steps = np.random.default_rng([job.settings.seed, number]).permuted(steps, axis=1)
    return steps.ravel().tolist()


def _neighbours(job: tuning.Tuning, steps: Sequence[int]) -> Iterator[list[np.ndarray]]:
    """Yields groups of consecutive steps, as the row numbers of each step's slots."""
    size = math.ceil(_SHARING_ROWS / job.settings.batch_size)
    return ([job.slot_rows[each] for each in steps[first : first + size]] for first in range(0, len(steps), size))


def _weights(job: tuning.Tuning, is_kept: np.ndarray, steps: Sequence[int]) -> list[np.ndarray]:
    """Row weights in which kept rows take over the weight of nearby dropped ones.

    Otherwise dropping rows would also lower the effective learning rate.
    """
    weights = []
    for rows in _neighbours(job, steps):
        kept = [is_kept[slots] & (slots >= 0) for slots in rows]
        factor = sum((slots >= 0).sum() for slots in rows) / max(1, sum(mask.sum() for mask in kept))
        weights += [factor * mask for mask in kept]
    return weights


def _relative_scores(
    job: tuning.Tuning, scores: Sequence[np.ndarray], is_kept: np.ndarray, steps: Sequence[int]
) -> np.ndarray:
    """Each row's score relative to the rows that would take over its weight, with unit norm in every round."""
    remaining, centred = iter(scores), []
    for rows in _neighbours(job, steps):
        near = list(itertools.islice(remaining, len(rows)))
        of_kept = np.concatenate([step_scores[is_kept[slots] & (slots >= 0)] for step_scores, slots in zip(near, rows)])
        centred += [step_scores - of_kept.sum() / max(1, len(of_kept)) for step_scores in near]
    found = job.row_scores(centred, steps)[:, 0]
    return found / (np.linalg.norm(found) or 1)


def _split_queries(queries: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Splits the queries into guiding and held-out ones. Duplicates of a query stay on the same side."""
    texts = sorted({query.text for query in queries})
    chosen = {
        texts[number] for number in np.random.default_rng(seed).permutation(len(texts))[: int(share * len(texts))]
    }
    guiding = [query for query in queries if query.text not in chosen]
    return guiding, [query for query in queries if query.text in chosen]
