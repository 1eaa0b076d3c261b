"""`record`, and the run that it returns."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
import optax
from etils import epath

from dam_jax.errors import InputError
from dam_jax.training import progress
from dam_jax.training.recording import sweeps, trajectory
from dam_jax.training.recording.query_losses import QueryLosses
from dam_jax.training.recording.step import Inputs, Losses, Step
from dam_jax.training.recording.trajectory import Trajectory
from dam_jax.training.recording.verification import Experiment, Verification

SMOOTH_ADAMW = optax.adamw(1e-4, eps_root=1e-8)
_KIND = "record"

Measure = Callable[..., jax.Array]


def record(
    losses: Losses,
    params: Any,
    batches: Sequence[Any],
    key: jax.Array,
    *,
    optimizer: Any = SMOOTH_ADAMW,
    weights: Sequence[Any] | None = None,
    hyper: Any = None,
    mask: Any = True,
    folder: epath.PathLike | None = None,
    microbatches: int = 1,
    checkpoints: int | None = None,
    show_progress: bool = True,
) -> "Run":
    """Trains a model, and keeps what is needed to differentiate the whole run (Engstrom et al. 2025).

    Step k minimises `mean(weights[k] * losses(params, batches[k], fold_in(key, k)))`. Device memory does not grow with
    the number of steps. On several hosts, each must make the same calls with the same batches.

    Args:
        losses: A function from `(params, batch, key)` to an array of any shape, such as `language.loss_terms(model)`.
            If `hyper` is given, it receives that as a fourth argument.
        params: The initial weights, which may be sharded. They are not modified.
        batches: A sequence with one batch per step. Each is read several times, and must not change.
        key: A JAX random key.
        optimizer: Any Optax optimiser, or a function from `hyper` to one. The default is
            `optax.adamw(1e-4, eps_root=1e-8)`.
        weights: The row weights: for each step, an array with the shape of its losses. By default they are all one.
        hyper: Hyperparameters: any pytree of floats, such as per-step learning rates or a network that rates rows.
        mask: Which weights are trained, as for `meta.learner`.
        folder: A local or bucket path. A repeated call resumes from it, or opens the finished run without training.
        microbatches: For gradient accumulation. Each batch is split into this many along its first axis, and microbatch
            i gets `fold_in(step_key, i)`.
        checkpoints: The maximum number of states to keep in memory, and likewise in the folder. With fewer, more steps
            are replayed; results are the same up to a GPU's rounding. By default memory keeps all that fit in a quarter
            of the host's RAM, and a folder about √(2 · steps).
        show_progress: Whether to show progress bars, on standard error.

    Returns:
        A `Run`.

    Raises:
        Diverged: If a loss is not finite.
        InputError: If a batch changes between two reads, or the folder holds another run.

    >>> run = record(
    ...     lambda w, x, key, rate: (w - x) ** 2, 0.0, [np.array([1.0, 3.0])], jax.random.key(0),
    ...     optimizer=optax.sgd, hyper=0.25,
    ... )
    >>> found = run.grad(lambda w: w, wrt=("weights", "hyper"))
    >>> float(run.params), found["weights"].tolist(), float(found["hyper"])
    (1.0, [[0.25, 0.75]], 4.0)
    """
    step = new_step(losses, params, batches, key, optimizer, hyper, mask, microbatches)
    return Run(Trajectory(step, batches, weights, hyper, folder, checkpoints, show_progress), {})


def new_step(
    losses: Losses,
    params: Any,
    batches: Sequence[Any],
    key: jax.Array,
    optimizer: Any,
    hyper: Any,
    mask: Any,
    microbatches: int,
) -> Step:
    trajectory.require_one_for_each_step(batches)
    if microbatches < 1:
        raise InputError("microbatches must be 1 or more")
    is_optax = hasattr(optimizer, "update")
    if hyper is None and not is_optax:
        raise TypeError("optimizer must be one of Optax's, such as optax.sgd(0.1); a function of hyper needs hyper=")
    losses_with_hyper = losses if hyper is not None else lambda params, batch, key, _: losses(params, batch, key)
    first = Inputs(batches[0], None, trajectory.as_hyper(hyper), [])
    return Step(
        losses_with_hyper, (lambda _: optimizer) if is_optax else optimizer, params, mask, key, first, microbatches
    )


class Run:
    """A finished training run, which can be differentiated any number of times. `record` returns one.

    The argument `measure` is the query loss: a function from the trained `params` to a scalar or a vector. With
    `queries=`, a pytree whose leaves share a leading axis, it is called as `measure(params, query)` and returns a
    scalar for each. That is cheaper for many queries, since each gradient then reads only its own query.
    """

    def __init__(self, states: Trajectory, query_losses: dict[Any, Any]) -> None:
        self._trajectory, self._compiled_cache = states, query_losses
        with states.opened(_KIND):
            states.end()

    @functools.cached_property
    def params(self) -> Any:
        """The trained weights, in a tree like the one that `record` was given."""
        step = self._trajectory.step
        return step.as_params(step.on_device(self._trajectory.end()), step.frozen)

    @property
    def losses(self) -> np.ndarray:
        """The training loss before each step."""
        return self._trajectory.losses.copy()

    def grad(
        self,
        measure: Measure,
        wrt: Collection[str] = ("weights",),
        *,
        queries: Any = None,
        measures_at_once: int | None = None,
    ) -> dict[str, Any]:
        """The exact gradient of a query loss of the trained model, through every step of training.

        The result is not checked. The gradient of a chaotic run is exact too, but predicts nothing; use `check`.

        Args:
            measure: The query loss; see `Run`. If it returns a vector, every gradient gains a last axis.
            wrt: Any of "weights", "hyper", "params" and "batches".
            queries: See `Run`.
            measures_at_once: How many query losses share one backward sweep. By default, as many as fit on the device.

        Returns:
            A dictionary of NumPy arrays, keyed by the names in `wrt`. "weights" has one array per step with the shape
            of its losses, stacked if all shapes agree. "hyper" and "params" are trees like those given to `record`,
            including frozen weights. "batches" is a list of trees like the batches. Leaves that are not floating-point
            are None.

        Raises:
            Diverged: If a gradient is not finite.
        """
        wrt, states = {wrt} if isinstance(wrt, str) else set(wrt), self._trajectory
        if not wrt or wrt - set(sweeps.INPUTS):
            raise InputError(f"wrt takes some of {', '.join(sweeps.INPUTS)}; got {sorted(wrt)}")
        if "hyper" in wrt and not jax.tree.leaves(states.hyper):
            raise InputError('"hyper" is in wrt, but the run was recorded without hyper=')
        query_losses = self._query_losses(measure, queries)
        with states.opened(_KIND):
            return for_user(self._differentiate(query_losses, wrt, measures_at_once), query_losses)

    def retrain(self, weights: Sequence[Any] | None = None, hyper: Any = None) -> Any:
        """Trains again with other row weights or hyperparameters, and returns the trained weights.

        It reuses the compiled step, and keeps no checkpoints.

        Args:
            weights: As for `record`. By default they are the run's own.
            hyper: Likewise.
        """
        states, step = self._trajectory, self._trajectory.step
        trajectory.require_one_for_each_step(states.batches, weights)
        new_hyper = trajectory.as_hyper(self._like_hyper(hyper), step)

        def changed(number: int, inputs: Inputs) -> Inputs:
            row_weights = inputs.weights if weights is None else states.row_weights(inputs, weights[number], number)
            return inputs._replace(weights=row_weights, hyper=new_hyper)

        with progress.bar(states.show_progress) as bar:
            task = bar.add_task("retraining", total=states.count, note="")
            (trained,) = states.retrain([changed], lambda: bar.advance(task))
        return step.as_params(trained, step.frozen)

    def rerecord(
        self,
        weights: Sequence[Any] | None = None,
        hyper: Any = None,
        *,
        batches: Sequence[Any] | None = None,
        folder: epath.PathLike | None = None,
        checkpoints: int | None = None,
        show_progress: bool | None = None,
    ) -> "Run":
        """Records another run from the same initial weights, without recompiling. Use it to optimise `hyper`.

        Args:
            weights: As for `record`. By default they are the run's own, or one if `batches` is given.
            hyper: By default the run's own, as are `batches`, `checkpoints` and `show_progress`.
            folder: For the new run.
        """
        old = self._trajectory
        weights = old.weights if weights is None and batches is None else weights
        batches, shows = old.batches if batches is None else batches, old.show_progress
        options = folder, checkpoints or old.max_checkpoints, shows if show_progress is None else show_progress
        return Run(Trajectory(old.step, batches, weights, self._like_hyper(hyper), *options), self._compiled_cache)

    def verify(
        self,
        measure: Measure,
        retrainings: int = 20,
        *,
        queries: Any = None,
        scores: Any = None,
        rows: Sequence[Any] | None = None,
        fraction: float = 0.05,
        seed: int = 0,
    ) -> Verification:
        """Retrains without random subsets of the rows, to test how well the scores predict the change in query loss.

        Args:
            measure: The query loss; see `Run`, also for `queries`.
            retrainings: How many subsets to try. Each costs one training run.
            scores: The gradient in "weights", if you have it already; or another method's scores, of the same shape.
            rows: For each step, an integer array with the shape of its losses, giving the row that each loss belongs
                to, or -1. Use it if rows are packed, or recur across epochs. By default the first axis indexes rows.
            fraction: The fraction of the rows that each retraining leaves out.
            seed: For the choice of rows.

        Returns:
            A `Verification`.
        """
        query_losses = self._query_losses(measure, queries)
        with self._trajectory.opened(_KIND):
            return self._experiment(query_losses, scores, rows).verify(
                retrainings, fraction, np.random.default_rng(seed)
            )

    def check(
        self, measure: Measure, *, queries: Any = None, scores: Any = None, rows: Sequence[Any] | None = None
    ) -> Verification:
        """Tests whether the row scores are noise by two or three retrainings, as `attribute` does.

        Args:
            measure: As for `verify`, as are the others.

        Returns:
            A `Verification`, whose `is_reliable` is the verdict.
        """
        query_losses = self._query_losses(measure, queries)
        with self._trajectory.opened(_KIND):
            return self._experiment(query_losses, scores, rows).check(np.random.default_rng(0))

    def _like_hyper(self, hyper: Any) -> Any:
        recorded = self._trajectory.hyper
        if hyper is not None and jax.tree.map(np.shape, hyper) != jax.tree.map(np.shape, recorded):
            raise InputError("hyper needs the structure and the shapes of the one that the run was recorded with")
        return recorded if hyper is None else hyper

    def _query_losses(self, measure: Measure, queries: Any) -> QueryLosses:
        """Reuses the compiled programs if `measure` is the same function object as last time, as `jit` does."""
        if self._compiled_cache.get("measure") is not measure:
            self._compiled_cache.update(measure=measure, compiled=QueryLosses.compile(measure, self._trajectory.step))
        return QueryLosses(self._compiled_cache["compiled"], queries, self._trajectory.step)

    def _differentiate(self, query_losses: QueryLosses, wrt: set[str], max_size: int | None) -> dict[str, Any]:
        states = self._trajectory

        def name(mode: str, size: int) -> str:
            return f"{mode}-{'-'.join(sorted(wrt))}-{size}-{query_losses.digest:08x}" if states.disk else ""

        if wrt == {"hyper"} and (hyper_size := sum(map(np.size, jax.tree.leaves(states.hyper)))) < query_losses.count:
            size = sweeps.group_size(states, hyper_size, wrt, max_size)
            with contextlib.suppress(TypeError):  # a custom_vjp has no forward mode
                return sweeps.forward(states, query_losses, size, name("forward", size))
        size = sweeps.group_size(states, query_losses.count, wrt, max_size)
        return sweeps.reverse(states, query_losses, wrt, size, name("sweep", size))

    def _experiment(self, query_losses: QueryLosses, scores: Any, rows: Any) -> Experiment:
        if scores is None:
            scores = self._differentiate(query_losses, {"weights"}, None)["weights"]
        elif not query_losses.shape:
            scores = [np.asarray(step_scores)[..., None] for step_scores in scores]
        return Experiment(self._trajectory, query_losses, scores, rows)


def for_user(grads: dict[str, Any], query_losses: QueryLosses) -> dict[str, Any]:
    """Shapes the gradients for users: drops the last axis for a scalar query loss, and stacks scores of one shape."""
    grads = jax.tree.map(lambda leaf: leaf if query_losses.shape else leaf[..., 0], grads)
    if len({scores.shape for scores in grads.get("weights", ())}) == 1:
        grads["weights"] = np.stack(grads["weights"])
    return grads
