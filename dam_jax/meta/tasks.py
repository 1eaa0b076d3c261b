"""The mean of a task loss over many tasks, and its gradient: in one pass or several, on one device or many."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dam_jax.meta import leaves as tree_leaves
from dam_jax.meta.leaves import PyTree
from dam_jax.meta.rules import Leaves
from dam_kernels import lean_scans

# What one pass may keep for its backward half on a device that reports no memory limit, such as a CPU.
HOST_PASS_BYTES = 4 * 2**30


class _Tasks(NamedTuple):
    """Every leaf has a leading task axis."""

    support: PyTree
    query: PyTree
    number: jax.Array  # global, so that a task's key does not depend on where it runs
    weight: jax.Array


class _Sum(NamedTuple):
    value: jax.Array
    grads: Leaves


_Forward = Callable[[Leaves, _Tasks], tuple[jax.Array, Any]]  # the weighted sum of the tasks' losses, and their aux


def value_and_grad(
    task_loss: Callable[..., Any], *, has_aux: bool = False, mesh: Mesh | None = None, tasks_per_pass: int | None = None
) -> Callable[..., Any]:
    """Returns `step(params, support, query, key, *extra) -> (value, grads)`, both the mean over tasks.

    `support` and `query` have a leading task axis, and task t gets `fold_in(key, t)`. Leaves of `params` that are
    not floating-point get zeros as their gradient. Wrap the step in `jax.jit`.

    >>> from dam_jax.meta import maml
    >>> step = value_and_grad(maml(lambda w, target, key: (w - target) ** 2, inner_lr=0.25))
    >>> targets = jnp.array([2.0, 4.0])
    >>> [float(x) for x in jax.jit(step)(0.0, targets, targets, jax.random.key(0))]
    [2.5, -1.5]

    Args:
        task_loss: what `maml` or `daml` returned, or any function of the same arguments.
        has_aux: `task_loss` returns `(value, aux)`; the step then returns `((value, aux), grads)`, with a leading
            task axis on aux.
        mesh: of one axis. Tasks are spread over its devices, and the gradient is reduced once.
        tasks_per_pass: the most tasks that a device works on at once. By default, as many as fit in memory.
    """
    if tasks_per_pass is not None and tasks_per_pass < 1:
        raise ValueError(f"tasks_per_pass must be 1 or more; got {tasks_per_pass}")
    if mesh is not None and len(mesh.axis_names) != 1:
        raise ValueError(f"the mesh must have one axis; it has {mesh.axis_names}")

    def local_sum(tasks: _Tasks, params: PyTree, key: jax.Array, extra: tuple[Any, ...]) -> tuple[_Sum, Any]:
        moving = tree_leaves.differentiable(params)

        def one(leaves: Leaves, task: _Tasks) -> tuple[jax.Array, Any]:
            task_key = jax.random.fold_in(key, task.number)
            result = task_loss(moving.merge(leaves), task.support, task.query, task_key, *extra)
            if isinstance(result, tuple) != has_aux:
                raise TypeError("pass has_aux=True to value_and_grad exactly when task_loss returns (value, aux)")
            value, aux = result if has_aux else (result, None)
            return value * task.weight.astype(value.dtype), aux

        def forward(leaves: Leaves, tasks: _Tasks) -> tuple[jax.Array, Any]:
            values, aux = jax.vmap(one, (None, 0))(leaves, tasks)
            return values.sum(), aux

        return _sum_in_passes(forward, [jnp.asarray(leaf) for leaf in moving.of(params)], tasks, tasks_per_pass)

    def step(params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> Any:
        count = _count_tasks(support, query)
        tasks = _Tasks(support, query, jnp.arange(count), jnp.full(count, 1 / count))
        if mesh is None:
            total, aux = local_sum(tasks, params, key, extra)
        else:
            total, aux = _sum_over_devices(local_sum, mesh, tasks, (params, key, extra))
        grads = tree_leaves.differentiable(params).merge(total.grads, fill=_no_gradient)
        return ((total.value, aux) if has_aux else total.value), grads

    return step


def _no_gradient(leaf: Any) -> Any:
    return jnp.zeros_like(leaf) if hasattr(leaf, "dtype") or isinstance(leaf, int) else None


def _count_tasks(support: PyTree, query: PyTree) -> int:
    leading = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves((support, query))}
    if len(leading) != 1 or leading & {(), (0,)}:
        raise ValueError(f"support and query need one leading task axis on every leaf; found {sorted(leading)}")
    return leading.pop()[0]


def _pad(tasks: _Tasks, multiple: int) -> _Tasks:
    """Repeats tasks with weight zero. Made-up data might give NaN, which no weight would remove."""
    count = len(tasks.number)
    if count % multiple == 0:
        return tasks
    positions = jnp.arange(count + -count % multiple)
    padded = jax.tree.map(lambda leaf: jnp.asarray(leaf)[positions % count], tasks)
    return padded._replace(weight=jnp.where(positions < count, padded.weight, 0))


def _sum_in_passes(forward: _Forward, leaves: Leaves, tasks: _Tasks, per_pass: int | None) -> tuple[_Sum, Any]:
    count = len(tasks.number)

    def stage(tasks: _Tasks) -> tuple[Any, Callable[[], Any]]:
        return lean_scans.stage(lambda: jax.vjp(lambda leaves: forward(leaves, tasks), leaves, has_aux=True))

    def finish(run_forward: Callable[[], Any]) -> tuple[_Sum, Any]:
        value, pullback, aux = run_forward()
        _, run_backward = lean_scans.stage(lambda: pullback(jnp.ones_like(value))[0])
        return _Sum(value, run_backward()), aux

    if per_pass is None or per_pass >= count:
        (_, residuals, _), run_forward = stage(tasks)
        kept = tree_leaves.count_bytes(residuals) - tree_leaves.count_bytes(leaves)
        per_pass = per_pass or max(1, count * _pass_bytes() // max(kept, 1))
        if per_pass >= count:
            return finish(run_forward)

    passes = math.ceil(count / per_pass)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(passes, len(leaf) // passes, *leaf.shape[1:]), _pad(tasks, passes))

    def add_pass(grads: Leaves, chunk: _Tasks) -> tuple[Leaves, Any]:
        total, aux = finish(stage(chunk)[1])
        return jax.tree.map(jnp.add, grads, total.grads), (total.value, aux)

    grads, (values, aux) = lax.scan(add_pass, [jnp.zeros_like(leaf) for leaf in leaves], chunks)
    return _Sum(values.sum(), grads), jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], aux)


def _pass_bytes() -> int:
    """A third of an accelerator's memory leaves room for cotangents, weights and optimiser state."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit // 3 if limit else HOST_PASS_BYTES


def _sum_over_devices(
    local_sum: Callable[..., tuple[_Sum, Any]], mesh: Mesh, tasks: _Tasks, shared: PyTree
) -> tuple[_Sum, Any]:
    (axis,) = mesh.axis_names
    split, whole = PartitionSpec(axis), PartitionSpec()
    arrays = tree_leaves.Selection(
        shared, tuple(i for i, leaf in enumerate(jax.tree.leaves(shared)) if isinstance(leaf, jax.Array))
    )

    def place(tree: PyTree, spec: PartitionSpec) -> PyTree:
        # On an explicit axis JAX never moves data unasked.
        explicit = mesh.axis_types == (AxisType.Explicit,)
        return jax.sharding.reshard(tree, NamedSharding(mesh, spec)) if explicit else tree

    # Without the check of varying axes gradients stay local until the psum, and a loss needs no changes (with it,
    # a scan that starts from zeros fails).
    @jax.shard_map(mesh=mesh, in_specs=(split, whole), out_specs=(whole, split), check_vma=False)
    def on_each_device(tasks: _Tasks, chosen: Leaves) -> tuple[_Sum, Any]:
        total, aux = local_sum(tasks, *arrays.merge(chosen))
        return lax.psum(total, axis), aux

    count = len(tasks.number)
    total, aux = on_each_device(place(_pad(tasks, mesh.size), split), place(arrays.of(shared), whole))
    if count % mesh.size:
        aux = jax.tree.map(lambda leaf: leaf[:count], place(aux, whole))
    return total, aux
