"""Metasmoothness (Engstrom et al. 2025): chooses Adam's `eps_root`, and raises it until the scores pass their check.

Adam divides each update by √(v + eps_root), where v is the weight's mean squared gradient. With a small `eps_root`, a
tiny change in the data can flip an update's sign, and the run's gradient is then noise. A large one slows training.
"""

import logging
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dam_jax import meta, training
from dam_jax.attribution.tuning import Tuning
from dam_jax.errors import Diverged
from dam_jax.models.language.packing import Packed
from dam_jax.training.recording import verification

_log = logging.getLogger(__name__)

_SAMPLED_STEPS, _TRIAL_STEPS = 3, 12
_FIRST_MULTIPLE, _CANDIDATES = 10, 4  # the first is 10 x the mean squared gradient, and each next is 10 x that
_DOWNWEIGHTED_FRACTION, _MAX_NONLINEARITY = 0.25, 0.1
_PLAIN_ADAM = 1e-30  # an eps_root so small that it has no effect
_RETRIES = 2


class Checked(NamedTuple):
    run: training.Run
    eps_root: float
    scores: Any  # for each step, with a last axis of queries
    check: training.Verification | None


def choose(tuning: Tuning) -> float:
    """The smallest power of ten, from ten times the mean squared gradient up, under which a short trial is smooth."""
    if tuning.settings.eps_root:
        return tuning.settings.eps_root
    steps, square = range(min(_TRIAL_STEPS, len(tuning.batches))), _mean_squared_gradient(tuning)
    _log.info("choosing eps_root by trials of %d steps; the mean squared gradient is %.1e", len(steps), square)

    def trial(eps_root: float) -> training.Run:
        return tuning.record(eps_root, steps=steps, learning_rate=tuning.settings.peak_learning_rate)

    first = round(math.log10(_FIRST_MULTIPLE * max(square, _PLAIN_ADAM)))
    for eps_root in (float(f"1e{power}") for power in range(first, first + _CANDIDATES)):
        if (error := _nonlinearity(tuning, run := trial(eps_root), len(steps))) <= _MAX_NONLINEARITY:
            break
    smooth, plain = (each_run.losses[len(steps) // 2 :].mean() for each_run in (run, trial(_PLAIN_ADAM)))
    _log.info(
        "eps_root is %g: the trial is linear in the row weights to %.0f%%, and ends with a training loss of %.3f, "
        "against %.3f under plain Adam",
        *(eps_root, 100 * error, smooth, plain),
    )
    return eps_root


def log_time_estimate(tuning: Tuning, eps_root: float, trainings: float) -> None:
    """`trainings` is the remaining work, as a multiple of one training run."""
    run, started = tuning.record(eps_root, steps=[0], learning_rate=0.0), time.perf_counter()
    run.rerecord().retrain()
    minutes = (time.perf_counter() - started) / 2 * len(tuning.batches) * trainings / 60
    _log.info("%d steps; this will take about %d min, plus compilation", len(tuning.batches), math.ceil(minutes))


def checked_scores(
    tuning: Tuning,
    queries: Packed,
    eps_root: float,
    *,
    checks: bool,
    may_raise_eps_root: bool,
    folder_for: Callable[[float], Path | None],
    at_once: int | None = None,
) -> Checked:
    """Computes the scores. If they fail the check, retries with ten times the `eps_root`, at most twice."""
    for retries in reversed(range(1 + _RETRIES * may_raise_eps_root)):
        run = tuning.record(eps_root, folder=(folder := folder_for(eps_root)), keeps_checkpoints=True)
        scores = run.grad(tuning.query_loss, queries=queries, measures_at_once=at_once)["weights"]
        check = run.check(tuning.query_loss, queries=queries, scores=scores, rows=tuning.slot_rows) if checks else None
        if check is None or check.is_reliable:
            return Checked(run, eps_root, scores, check)
        if retries:
            _log.info("the scores under eps_root %g are noise, so training starts again with ten times that", eps_root)
            eps_root = float(f"{10 * eps_root:.3g}")
            if folder and folder_for(eps_root):
                shutil.rmtree(folder)
    assert check is not None
    advice = f"Pass an --eps-root above {eps_root:g}, a lower --learning-rate or a larger --batch-size"
    raise verification.refusal(check, f"{advice}; --no-check gives the scores as they are")


def _trained(tuning: Tuning, params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(meta.partition(params, tuning.mask).stepped)])


def _mean_squared_gradient(tuning: Tuning) -> float:
    """With a learning rate and `eps_root` of one, Adam's first update is about the gradient, so the step is reused.

    LoRA's A matrices have a zero gradient at the start, and are left out of the mean.
    """
    start, squares = _trained(tuning, tuning.model.params), []
    for number in range(min(_SAMPLED_STEPS, len(tuning.batches))):
        moved = _trained(tuning, tuning.record(1.0, steps=[number], learning_rate=1.0).params)
        gradient = start * (1 - tuning.settings.weight_decay) - moved
        squares.append(np.square(gradient).sum(dtype=float) / max(1, np.count_nonzero(gradient)))
    if not np.isfinite(squares).all():
        raise Diverged("the gradient is not finite at the first step")
    return float(np.mean(squares))


def _nonlinearity(tuning: Tuning, run: training.Run, steps: int) -> float:
    """How far the trained weights depart from a straight line as some rows are down-weighted in two equal steps.

    With θ(t) the weights after t such steps, it is ‖θ(2) - 2θ(1) + θ(0)‖ / ‖θ(2) - θ(0)‖, a finite-difference test in
    the spirit of the metasmoothness of Engstrom et al. (2025).
    """
    rows = np.unique(np.concatenate([slots[slots >= 0] for slots in tuning.slot_rows[:steps]]))
    cut = np.zeros(len(tuning.examples))
    cut[np.random.default_rng(0).choice(rows, math.ceil(_DOWNWEIGHTED_FRACTION * len(rows)), replace=False)] = 0.25
    whole = _trained(tuning, run.params)
    cuts = [cut[slots] for slots in tuning.slot_rows[:steps]]
    near, far = (
        _trained(tuning, run.retrain([1 - parts * step_cuts for step_cuts in cuts])) - whole for parts in (1, 2)
    )
    return float(np.linalg.norm(far - 2 * near) / max(np.linalg.norm(far), np.finfo(np.float32).tiny))
