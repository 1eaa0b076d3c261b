"""`attribute`: data attribution in one call. It records a run, differentiates it, and checks the scores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from etils import epath

from dam_jax.errors import InputError
from dam_jax.runs import work_folder
from dam_jax.training import optimizers
from dam_jax.training.recording import run, sweeps, verification
from dam_jax.training.recording.query_losses import QueryLosses
from dam_jax.training.recording.step import Losses
from dam_jax.training.recording.trajectory import Trajectory

_WRT, _GROUP, _SWEEP = ("weights",), "measures_at_once", "sweep"
_ADVICE = (
    "Training must be smoother: raise eps_root a hundredfold, lower the learning rate, or use larger batches. "
    "require_smooth=False returns the scores unchecked"
)


class Attribution(NamedTuple):
    """What `attribute` returns."""

    scores: Any
    """`scores[k]` has the shape of step k's losses, plus a last axis if `measure` returns a vector.

    A positive score means that more weight on that row raises the query loss. It is one NumPy array, or a list if the
    batches differ in shape.
    """
    value: jax.Array
    """The query loss of the trained model."""
    params: Any
    """The trained model."""


def attribute(
    losses: Losses,
    params: Any,
    batches: Sequence[Any],
    measure: Callable[[Any], jax.Array],
    key: jax.Array,
    *,
    optimizer: optax.GradientTransformation = run.SMOOTH_ADAMW,
    folder: epath.PathLike | None = None,
    mask: Any = True,
    microbatches: int = 1,
    checkpoints: int | None = None,
    measures_at_once: int | None = None,
    require_smooth: bool = True,
) -> Attribution:
    """Trains a model, and returns the exact gradient of a query loss in the weight of each training row or token.

    This is data attribution by MAGIC (Ilyas and Engstrom 2025). Step k minimises `mean(weights[k] * losses(params,
    batches[k], fold_in(key, k)))`, with all weights equal to one. To first order, dropping some rows changes the query
    loss by minus the sum of their scores.

    Args:
        losses: A function from `(params, batch, key)` to an array of any shape, such as `language.loss_terms(model)`.
        params: The initial weights. They are not modified.
        batches: A sequence with one batch per step. Each is read several times, and must not change.
        measure: The query loss: a function from the trained `params` to a scalar or a vector.
        key: A JAX random key.
        optimizer: Any Optax optimiser. The default is `optax.adamw(1e-4, eps_root=1e-8)`.
        folder: A local or bucket path, from which a repeated call resumes. Its checkpoints are deleted at the end.
        mask: As for `record`, as are `microbatches` and `checkpoints`.
        measures_at_once: How many query losses share one backward sweep. By default, as many as fit on the device.
        require_smooth: Whether to refuse scores that do not predict retraining. An optimiser whose update is
            discontinuous at a zero gradient, such as Adam without `eps_root`, is refused at once. Otherwise the scores
            are compared with two or three retrainings.

    Returns:
        An `Attribution`.

    Raises:
        Diverged: If a loss or a score is not finite.
        InputError: If the scores are noise, a batch changes between two reads, or the folder holds another run.

    >>> batches = [np.array([1.0, 3.0])]
    >>> found = attribute(
    ...     lambda w, x, key: (w - x) ** 2, 0.0, batches, lambda w: w, jax.random.key(0), optimizer=optax.sgd(0.5)
    ... )
    >>> float(found.value), found.scores.tolist()
    (2.0, [[0.5, 1.5]])
    """
    step = run.new_step(losses, params, batches, key, optimizer, None, mask, microbatches)
    states = Trajectory(step, batches, None, None, folder, checkpoints, show_progress=True)
    query_losses = QueryLosses(QueryLosses.compile(measure, step), None, step)
    if require_smooth and optimizers.is_discontinuous_at_zero(
        optimizer, step.as_tree(step.starting_weights), len(batches)
    ):
        raise InputError(
            "this optimizer's update is discontinuous at a zero gradient, which makes the scores noise; "
            "give Adam an eps_root, as in optax.adamw(1e-4, eps_root=1e-8)"
        )
    size = sweeps.group_size(states, query_losses.count, _WRT, measures_at_once)

    def require_same_measure(work: work_folder.Folder) -> None:
        """A resumed sweep must keep the group size that it started with."""
        nonlocal size
        if states.disk and _SWEEP in states.disk.names():
            size = min(work.record.made_from.get(_GROUP, size), query_losses.count)
        work.record.made_from[_GROUP] = size
        for name, function in query_losses.traced().items():
            work.require_same_function(name, function)

    with states.opened("attribute", require_same_measure):
        weights = states.end()
        found = sweeps.reverse(states, query_losses, _WRT, size, _SWEEP)
        states.drop_checkpoints()
        if require_smooth:
            checked = verification.Experiment(states, query_losses, found["weights"], None).check(
                np.random.default_rng(0)
            )
            if not checked.is_reliable:
                raise verification.refusal(checked, _ADVICE)
    trained = step.on_device(weights)
    return Attribution(
        run.for_user(found, query_losses)["weights"], query_losses.at(trained), step.as_params(trained, step.frozen)
    )
