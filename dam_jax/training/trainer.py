"""`train`: the commands' training loop, for a gradient function that the user supplies."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from etils import epath
from jax.sharding import Mesh

from dam_jax import meta
from dam_jax.errors import InputError
from dam_jax.runs import checkpoints, history, host_arrays, hosts, work_folder
from dam_jax.training import descent, loop, optimizers, placement

_STAGE = "train"


def train(
    gradient: Callable[..., tuple[Any, Any]],
    params: Any,
    batch_at: Callable[[int], Sequence[Any]],
    key: jax.Array,
    *,
    optimizer: optax.GradientTransformation,
    steps: int | None,
    folder: epath.PathLike | None = None,
    log: Callable[[int, dict[str, float]], object] | None = None,
    mask: Any = True,
    evaluate: Callable[[int, Any], Mapping[str, Any] | None] | None = None,
    evaluate_every: int = 100,
    stop_early: Callable[[], bool] = lambda: False,
    average: float | None = None,
    mesh: Mesh | None = None,
    checkpoint_every: int = 500,
    checkpoint_seconds: float = 600,
) -> Any:
    """Trains with an Optax optimiser and your gradient function, with a progress bar, checkpoints and hooks.

    Args:
        gradient: Step n, from 0, calls `gradient(params, *batch_at(n), fold_in(key, n))` under `jit`. It returns
            `(value, grads)` or `((value, aux), grads)`, as `meta.value_and_grad` and `jax.value_and_grad` make it.
        params: Any pytree. It is not modified.
        batch_at: Returns a tuple of arguments for step n. It must depend only on n, and agree across processes. A call
            that resumes reads the earlier batches again, to check them.
        key: A JAX random key.
        optimizer: It sees a tree like `params`, with None for each leaf that is not trained.
        steps: The total number of steps, or None to run until `stop_early`. A finished run can be extended.
        folder: A local or bucket path. A repeated call resumes from it, and SIGTERM saves a checkpoint first.
        log: `log(steps taken, metrics)` is called after each step, in the first process. The metrics are floats:
            "loss", "grad_norm", "seconds", the mean of each leaf of `aux`, and whatever `evaluate` returned.
        mask: Which weights are trained, as for `meta.learner`. The others are left out of checkpoints.
        evaluate: `evaluate(steps taken, params)` is called in every process, and may return more metrics.
        evaluate_every: In steps. It is also called after the last.
        stop_early: Called once per step. If it returns true in any process, that step is the last.
        average: With 10, the result and `evaluate` get a moving average of about the last tenth of the steps.
        mesh: Weights and batches that are not yet on this mesh are replicated over it. By default it is the weights'
            mesh, or else the one that `gradient` uses.
        checkpoint_every: In steps.
        checkpoint_seconds: The longest time between two checkpoints.

    Returns:
        The trained `params`.

    Raises:
        Diverged: If the value or the gradient is not finite. Such a step is never saved.
        InputError: If the folder holds something else, or a run with another gradient, optimiser or key, or other
            batches or starting weights.

    >>> gradient = jax.value_and_grad(lambda w, target, key: (w - target) ** 2)
    >>> float(train(gradient, 0.0, lambda n: (2.0,), jax.random.key(0), optimizer=optax.sgd(0.25), steps=2))
    1.5
    """
    steps = loop.MAX_STEPS if steps is None else steps
    if steps < 0 or min(evaluate_every, checkpoint_every, 1 if average is None else average) < 1:
        raise InputError("steps cannot be negative, and evaluate_every, checkpoint_every and average must be 1 or more")
    trained, frozen, combine, select = meta.partition(params, mask)
    if not jax.tree.leaves(trained):
        raise InputError("there is nothing to train: params has no floating-point leaf that mask selects")
    # The state is donated, so copy the weights. The copies are strongly typed, like a restored state.
    trained = jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), trained)
    frozen = [jnp.asarray(leaf) for leaf in frozen]
    saving = None if folder is None else loop.Saving(epath.Path(folder), [_STAGE], checkpoint_every, checkpoint_seconds)
    taken = checkpoints.latest_step(saving.folder, _STAGE) if saving else 0

    @functools.lru_cache(maxsize=1)
    def arguments_at(number: int) -> tuple[Any, ...]:
        if not isinstance(arguments := batch_at(number), tuple | list):
            raise TypeError(f"batch_at must return a tuple of arguments, such as (batch,); got {type(arguments)}")
        return tuple(arguments)

    on_trained, placed = _on_trained(gradient, combine, select), placement.for_user_step(params, mesh)
    if placed.mesh is None and jax.device_count() > 1 and (taken < steps or jax.process_count() > 1):
        batch, first_key = arguments_at(min(taken, steps - 1)), jax.random.fold_in(key, 0)
        placed = placement.for_user_step(
            params, placement.mesh_used_by(lambda: on_trained(trained, frozen, batch, first_key))
        )
    trained, frozen = placement.place((trained, frozen), placed)
    step, state = _descent(on_trained, optimizer), descent.State(trained, {}, optimizer.init(trained))
    step, first = descent.averaged(step, state, average) if average else (step, state)

    def evaluated(number: int, state: Any) -> dict[str, float]:
        copy = jax.tree.map(jnp.array, state.trained)  # the hook may keep it, and the state is donated
        found = evaluate(number, combine(copy, frozen)) if evaluate else None
        return {name: float(value) for name, value in (found or {}).items()}

    with contextlib.ExitStack() as held:
        if saving or jax.process_count() > 1:
            start = work_folder.describe_start(jax.tree.leaves(trained), frozen, key)
            hosts.require_same(start | {"steps": steps})
        batches: Callable[[int], Any] = arguments_at
        if saving:
            work = held.enter_context(work_folder.held(saving.folder, "train"))
            taken, batches = checkpoints.latest_step(saving.folder, _STAGE), _Batches(arguments_at, work)
            work.require_same(start | {"average": [average or 0]})
            work.require_same_function("optimizer", optimizers.traced(optimizer, trained))
            if taken > steps:
                raise InputError(f"{folder} has taken {taken} steps, and steps can only be added; got {steps}")
            if steps:
                batches.require_same(taken)
                given = placement.replicate((arguments_at(0), jax.random.fold_in(key, 0)), placed)
                _require_same_gradient(work, on_trained, (trained, frozen, *given))
            work.save()
            saving = saving._replace(before_saving=batches.note)
        stage = loop.Stage(_STAGE, steps, step, batches, placed, (frozen,))
        watching = loop.Watching(log, evaluate and evaluated, evaluate_every, stop_early)
        last = loop.train(stage, first, key, saving, watching)
    return combine(last.trained, frozen)


class _Batches:
    """Supplies each step's arguments, and records with each checkpoint a checksum of all the batches before it."""

    def __init__(self, arguments_at: Callable[[int], Any], work: work_folder.Folder) -> None:
        self._arguments_at, self._work = arguments_at, work
        self._checksums = [0]  # entry k is the checksum of all batches before step k

    def __call__(self, number: int) -> Any:
        arguments = self._arguments_at(number)
        self._checksums[number + 1 :] = [host_arrays.checksum(arguments, self._checksums[number])]
        return arguments

    def require_same(self, taken: int) -> None:
        for number in range(taken):
            self(number)
        stored = self._work.record.batches
        if any(checksum != self._checksums[step] for step, checksum in stored.items() if step <= taken):
            raise self._work.refusal("batches, one of which has changed")
        self._work.record_batches(taken, self._checksums[taken])

    def note(self, step: int) -> None:
        self._work.record_batches(step, self._checksums[step])
        self._work.save()


def _require_same_gradient(work: work_folder.Folder, on_trained: Any, first_arguments: tuple[Any, ...]) -> None:
    """The probe is the first step's loss and gradient norm.

    The log has both, so a new folder needs no extra compile.
    """
    logged = [] if work.is_new else history.read(work.path)[:1]
    expected = [entry[name] for entry in logged if entry["step"] == 1 for name in ("loss", "grad_norm")]
    if expected:
        work.record.made_from.setdefault("gradient", expected)

    def probe() -> list[float]:
        if not expected:
            return []
        value, _, grads = on_trained(*first_arguments)
        return [float(value), float(optax.tree.norm(grads))]

    work.require_same_function("gradient", work_folder.TracedFunction(on_trained.trace(*first_arguments).jaxpr, probe))


def _on_trained(
    gradient: Callable[..., Any], combine: Callable[..., Any], select: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns the value, the aux, and the gradient of only the trained weights. `jit` makes it trace only once."""

    @jax.jit
    def on_trained(trained: Any, frozen: list[Any], batch: Any, key: jax.Array) -> tuple[jax.Array, Any, Any]:
        found, grads = gradient(combine(trained, frozen), *batch, key)
        value, aux = found if isinstance(found, tuple) else (found, None)
        return value, aux, select(grads)

    return on_trained


def _descent(on_trained: Callable[..., Any], optimizer: optax.GradientTransformation) -> loop.Step:
    update = optax.with_extra_args_support(optimizer).update

    def step(state: descent.State, batch: Any, key: jax.Array, frozen: Any) -> tuple[descent.State, dict[str, Any]]:
        def at(trained: Any) -> tuple[jax.Array, Any, Any]:
            return on_trained(trained, frozen, batch, key)

        value, aux, grads = at(state.trained)
        for_line_searches = {"value": value, "grad": grads, "value_fn": lambda trained: at(trained)[0]}
        updates, optimizer_state = update(grads, state.optimizer, state.trained, **for_line_searches)
        state = state._replace(trained=optax.apply_updates(state.trained, updates), optimizer=optimizer_state)
        return state, _means(aux) | {"loss": value, "grad_norm": optax.tree.norm(grads)}

    return step


def _means(aux: Any) -> dict[str, jax.Array]:
    """The mean of each leaf, named with the prefix "aux" so that it cannot collide with a built-in metric."""
    paths = jax.tree.leaves_with_path({"aux": aux})
    return {jax.tree_util.keystr(path, simple=True, separator="/"): jnp.mean(leaf) for path, leaf in paths}
