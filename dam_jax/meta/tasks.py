"""The mean of a task loss over many tasks, and its gradient, on one device or many."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dam_jax.meta import leaves, passes
from dam_jax.meta.leaves import Leaves, PyTree
from dam_jax.meta.passes import Each, Sum, Tasks

# What one pass may keep for its backward half on a device that reports no memory limit, such as a CPU.
HOST_PASS_BYTES = 4 * 2**30

_SUPPORT, _QUERY, _KEY = 1, 2, 3  # among the step's arguments

_Arguments = dict[int, PyTree]  # some of the step's, by their number


def value_and_grad(
    task_loss: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    mesh: Mesh | None = None,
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
        argnums: which of the step's arguments to differentiate in, as in `jax.grad`. The gradients in `support`
            and `query` keep their task axis.
        has_aux: `task_loss` returns `(value, aux)`; the step then returns `((value, aux), grads)`, with a leading
            task axis on aux.
        mesh: of one axis. Tasks are spread over its devices, and the gradient is reduced once.
        tasks_per_pass: the most tasks that a device works on at once. By default, as many as fit in memory.

    Returns:
        `step(params, support, query, key, *extra) -> (value, grads)`, to be wrapped in `jax.jit`. `support` and
        `query` have a leading task axis, and task t gets `fold_in(key, t)`. Integer leaves get zeros as their
        gradient, and the constants of an Equinox module get None.
    """
    if tasks_per_pass is not None and tasks_per_pass < 1:
        raise ValueError(f"tasks_per_pass must be 1 or more; got {tasks_per_pass}")
    if mesh is not None and len(mesh.axis_names) != 1:
        raise ValueError(f"the mesh must have one axis; it has {mesh.axis_names}")

    def step(params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> Any:
        shared = dict(enumerate((params, support, query, key, *extra)))
        wanted = _numbers(argnums, len(shared))
        data = {number: shared.pop(number) for number in (_SUPPORT, _QUERY)}
        count = _count_tasks(support, query)
        tasks = Tasks(data, _moving_leaves(data, wanted), jnp.arange(count), jnp.full(count, 1 / count))

        def local_sum(tasks: Tasks, shared: _Arguments) -> tuple[Sum, Each]:
            def one(moving: Leaves, task: Tasks) -> tuple[jax.Array, Any]:
                given = shared | _moving(shared, wanted).merge(moving)
                given |= task.data | _moving(task.data, wanted).merge(task.moving)
                given[_KEY] = jax.random.fold_in(given[_KEY], task.number)
                result = task_loss(*(given[number] for number in range(len(given))))
                if isinstance(result, tuple) != has_aux:
                    raise TypeError("pass has_aux=True to value_and_grad exactly when task_loss returns (value, aux)")
                value, aux = result if has_aux else (result, None)
                return value * task.weight.astype(value.dtype), aux

            limits = passes.Limits(tasks_per_pass, _pass_bytes(), favours_cache=jax.default_backend() == "cpu")
            padded = mesh is not None and count % mesh.size > 0
            return passes.sum_over_tasks(one, _moving_leaves(shared, wanted), tasks, limits, padded)

        total, each = local_sum(tasks, shared) if mesh is None else _sum_over_devices(local_sum, mesh, tasks, shared)
        found = _moving(shared, wanted).as_gradient(total.grads) | _moving(data, wanted).as_gradient(each.grads)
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


def _moving(arguments: _Arguments, wanted: list[int]) -> leaves.Selection:
    return leaves.differentiable({number: tree for number, tree in arguments.items() if number in wanted})


def _moving_leaves(arguments: _Arguments, wanted: list[int]) -> Leaves:
    chosen = _moving(arguments, wanted)
    return [jnp.asarray(leaf) for leaf in chosen.of(chosen.tree)]


def _count_tasks(support: PyTree, query: PyTree) -> int:
    leading = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves((support, query))}
    if len(leading) != 1 or leading & {(), (0,)}:
        raise ValueError(f"support and query need one leading task axis on every leaf; found {sorted(leading)}")
    return leading.pop()[0]


def _pass_bytes() -> int:
    """A third of an accelerator's memory leaves room for cotangents, weights and optimiser state."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit // 3 if limit else HOST_PASS_BYTES


def _sum_over_devices(
    local_sum: Callable[[Tasks, _Arguments], tuple[Sum, Each]], mesh: Mesh, tasks: Tasks, shared: _Arguments
) -> tuple[Sum, Each]:
    (axis,) = mesh.axis_names
    split, whole = PartitionSpec(axis), PartitionSpec()
    arrays = leaves.Selection(
        shared, tuple(i for i, leaf in enumerate(jax.tree.leaves(shared)) if isinstance(leaf, jax.Array))
    )

    def place(tree: PyTree, spec: PartitionSpec) -> PyTree:
        # On an explicit axis JAX never moves data unasked.
        explicit = mesh.axis_types == (AxisType.Explicit,)
        return jax.sharding.reshard(tree, NamedSharding(mesh, spec)) if explicit else tree

    # Without the check of varying axes gradients stay local until the psum, and a loss needs no changes (with it,
    # a scan that starts from zeros fails).
    @jax.shard_map(mesh=mesh, in_specs=(split, whole), out_specs=(whole, split), check_vma=False)
    def on_each_device(tasks: Tasks, chosen: Leaves) -> tuple[Sum, Each]:
        total, each = local_sum(tasks, arrays.merge(chosen))
        return lax.psum(total, axis), each

    count = len(tasks.number)
    total, each = on_each_device(place(passes.pad(tasks, mesh.size), split), place(arrays.of(shared), whole))
    if count % mesh.size:
        each = jax.tree.map(lambda leaf: leaf[:count], place(each, whole))
    return total, each
