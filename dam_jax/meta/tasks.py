"""The mean of a task loss over many tasks, and its gradient, on one device or many."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dam_jax.meta.engine import leaves, task_sharding
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_jax.meta.engine.task_batching import Tasks

_SUPPORT, _QUERY, _KEY = 1, 2, 3  # among the step's arguments

_Arguments = dict[int, PyTree]  # some of the step's, by their number


def value_and_grad(
    task_loss: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    mesh: Mesh | None = None,
    task_axis: task_sharding.TaskAxis | None = None,
    tasks_per_pass: int | None = None,
) -> Callable[..., Any]:
    """The mean of `task_loss` over tasks, and the gradient of that mean.

    >>> from dam_jax.meta import maml
    >>> step = value_and_grad(maml(lambda w, target, key: (w - target) ** 2, inner_lr=0.25))
    >>> targets = jnp.array([2.0, 4.0])
    >>> [float(x) for x in jax.jit(step)(0.0, targets, targets, jax.random.key(0))]
    [2.5, -1.5]

    Args:
        task_loss: what `maml` or `daml` returned, or any function of the same arguments.
        argnums: which of the step's arguments get a gradient, as in `jax.grad`. The gradients of `support`
            and `query` keep their task axis.
        has_aux: `task_loss` returns `(value, aux)`; the step then returns `((value, aux), grads)`, with a leading
            task axis on aux.
        mesh: with Auto or Explicit axes. The weights may be sharded over any, and each gradient comes back sharded
            as its weight is.
        task_axis: the axis of `mesh` that tasks are sharded over, or several. By default its only axis, or the one
            called "tasks".
        tasks_per_pass: the most tasks in one device's microbatch. By default, as many as fit in memory.

    Returns:
        `step(params, support, query, key, *extra) -> (value, grads)`, to be wrapped in `jax.jit`. `support` and
        `query` have a leading task axis, and task t gets `fold_in(key, t)`. Integer leaves get zeros as their
        gradient, and the constants of an Equinox module get None.
    """
    if tasks_per_pass is not None and tasks_per_pass < 1:
        raise ValueError(f"tasks_per_pass must be 1 or more; got {tasks_per_pass}")
    if mesh is None and task_axis is not None:
        raise ValueError("task_axis names an axis of mesh=, which was not given")
    given_mesh = None if mesh is None else task_sharding.named(mesh, task_axis)

    def step(params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> Any:
        shared = dict(enumerate((params, support, query, key, *extra)))
        wanted = _numbers(argnums, len(shared))
        data = {number: shared.pop(number) for number in (_SUPPORT, _QUERY)}
        count = _count_tasks(support, query)
        tasks = Tasks(data, _active_leaves(data, wanted), jnp.arange(count), jnp.full(count, 1 / count))

        active, fixed = _active(shared, wanted), _fixed_arrays(shared, wanted)

        def one(weights: Leaves, arrays: Leaves, task: Tasks) -> tuple[jax.Array, Any]:
            given = active._replace(tree=fixed.merge(arrays)).merge(weights)
            given |= task.data | _active(task.data, wanted).merge(task.active)
            given[_KEY] = jax.random.fold_in(given[_KEY], task.number)
            result = task_loss(*(given[number] for number in range(len(given))))
            if isinstance(result, tuple) != has_aux:
                raise TypeError("pass has_aux=True to value_and_grad exactly when task_loss returns (value, aux)")
            value, aux = result if has_aux else (result, None)
            return value * task.weight.astype(value.dtype), aux

        weights, arrays = _active_leaves(shared, wanted), fixed.of(shared)
        task_mesh = given_mesh or task_sharding.implied([*weights, *arrays], data)
        total, each = task_sharding.sum_over_devices(one, weights, arrays, tasks, task_mesh, tasks_per_pass)
        found = _as_gradient(shared, wanted, total.grads) | _as_gradient(data, wanted, each.grads)
        grads = tuple(found[number] for number in wanted) if isinstance(argnums, Sequence) else found[wanted[0]]
        return ((total.value, each.aux) if has_aux else total.value), grads

    return step


def _numbers(argnums: int | Sequence[int], count: int) -> list[int]:
    given = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not given or not all(hasattr(number, "__index__") and -count <= number < count for number in given):
        raise ValueError(f"argnums must name some of the step's {count} arguments; got {argnums!r}")
    numbers = [number % count for number in given]
    if _KEY in numbers:
        raise ValueError(
            f"argnums={argnums!r} names the key; params, support, query are 0, 1, 2, and extra starts at 4"
        )
    return numbers


def _as_gradient(arguments: _Arguments, wanted: list[int], grads: Leaves) -> _Arguments:
    chosen = {number: tree for number, tree in arguments.items() if number in wanted}
    return leaves.differentiable(chosen).as_gradient(grads)


def _active(arguments: _Arguments, wanted: list[int]) -> leaves.Selection:
    numbers = [number for number in sorted(arguments) for _ in jax.tree.leaves(arguments[number])]
    positions = leaves.differentiable(arguments).positions
    return leaves.Selection(arguments, tuple(i for i in positions if numbers[i] in wanted))


def _active_leaves(arguments: _Arguments, wanted: list[int]) -> Leaves:
    chosen = _active(arguments, wanted)
    return [jnp.asarray(leaf) for leaf in chosen.of(chosen.tree)]


def _fixed_arrays(arguments: _Arguments, wanted: list[int]) -> leaves.Selection:
    """The arrays on devices that get no gradient."""
    on_devices = leaves.arrays(arguments, lambda leaf: isinstance(leaf, jax.Array))
    active = set(_active(arguments, wanted).positions)
    return on_devices._replace(positions=tuple(i for i in on_devices.positions if i not in active))


def _count_tasks(support: PyTree, query: PyTree) -> int:
    leading = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves((support, query))}
    if len(leading) != 1 or leading & {(), (0,)}:
        raise ValueError(f"support and query need one leading task axis on every leaf; found {sorted(leading)}")
    return leading.pop()[0]
