"""`dam select`: projected descent on the row weights, after Engstrom et al. (2025).

Each round trains on the rows that are kept so far, and differentiates the queries' mean loss in the weight of every
row, dropped ones too. It then drops the rows that have done the most harm over all rounds, a few more each time.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dam_jax.attribution import smoothing, tuning
from dam_jax.attribution.examples import Example
from dam_jax.errors import InputError
from dam_jax.training import machine

_log = logging.getLogger(__name__)


class Request(NamedTuple):
    drop: float = 0.2  # a share of the rows
    rounds: int = 3
    held_out: float = 0.25  # a share of the queries
    checks: bool = True
    work: Path | None = None  # a folder for the rounds' checkpoints


class Selection(NamedTuple):
    is_kept: np.ndarray  # for each row
    eps_root: float
    held_out: int  # how many queries
    losses: tuple[float, float] | None  # on those, after training on all rows and on the kept ones


def select(job: tuning.Tuning, request: Request) -> Selection:
    guiding, held_out = _divide(job.queries, request.held_out, job.settings.seed)
    is_usable, queries = job.token_counts > 0, tuning.together(guiding)
    if not 0 < round(request.drop * is_usable.sum()) < is_usable.sum():
        raise InputError(f"--drop {request.drop:g} of {is_usable.sum()} rows is none of them, or all")

    def folder_for(eps_root: float, number: int = 1) -> Path | None:
        return request.work and request.work / f"eps-root-{eps_root:g}-round-{number}"

    def held_out_loss(params: object) -> float:
        return float(job.losses_of(params, tuning.together(held_out))[0]) if held_out else np.nan

    machine.announce()
    with tuning.precision():
        eps_root = smoothing.choose(job)
        smoothing.announce_the_time(job, eps_root, 3.5 * request.rounds + 2 * request.checks + 1)
        options = {"checks": request.checks, "may_raise_eps_root": job.settings.eps_root is None}
        run, eps_root, scores, _ = smoothing.checked_scores(job, queries, eps_root, folder_for=folder_for, **options)
        with_all, is_kept, harm = held_out_loss(run.params), is_usable, np.zeros(len(is_usable))
        for number in range(1, request.rounds + 1):
            if number > 1:
                del run  # with its checkpoints, before the next one's come
                run = job.record(eps_root, weights_of(job, is_kept), folder=folder_for(eps_root, number))
                scores = run.grad(job.query_loss, queries=queries)["weights"]
            harm += _relative_harm(job.row_scores(scores)[:, 0], job.token_counts, is_kept)
            is_kept = without_the_highest(harm, is_usable, request.drop * number / request.rounds)
            loss = job.losses_of(run.params, queries)[0]
            _log.info("round %d: the queries' loss was %.4f, and %d rows are now kept", number, loss, is_kept.sum())
        if not held_out:
            return Selection(is_kept, eps_root, 0, None)
        with_kept = held_out_loss(run.retrain(job.slot_weights(weights_of(job, is_kept))))
    return Selection(is_kept, eps_root, len(held_out), (with_all, with_kept))


def weights_of(job: tuning.Tuning, is_kept: np.ndarray) -> np.ndarray:
    """The kept rows take over the weight of the others. Else dropping any row would act as a lower learning rate."""
    return is_kept * (job.token_counts.sum() / job.token_counts[is_kept].sum())


def without_the_highest(values: np.ndarray, is_usable: np.ndarray, share: float) -> np.ndarray:
    is_kept = is_usable.copy()
    is_kept[np.argsort(np.where(is_usable, -values, np.inf), kind="stable")[: round(share * is_usable.sum())]] = False
    return is_kept


def _relative_harm(scores: np.ndarray, tokens: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """The gradient through `weights_of`, at unit size so that each round counts alike."""
    centred = scores - tokens * scores[is_kept].sum() / tokens[is_kept].sum()
    return centred / (np.linalg.norm(centred) or 1)


def _divide(queries: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """The copies of a query stay on one side."""
    texts = sorted({own.text for own in queries})
    chosen = {
        texts[number] for number in np.random.default_rng(seed).permutation(len(texts))[: int(share * len(texts))]
    }
    return [own for own in queries if own.text not in chosen], [own for own in queries if own.text in chosen]
