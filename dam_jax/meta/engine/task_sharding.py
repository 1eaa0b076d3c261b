"""Shards tasks over a mesh, by one of two strategies.

- If every device may hold the whole weights, each sums its own tasks' gradients, and one reduction follows.
- Otherwise all tasks go into one program, which the compiler partitions. The weights and their gradients then stay as
  they are sharded, and a scan over layers gathers no more than one layer at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from dam_jax.meta.engine import probes, targets, task_batching
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_jax.meta.engine.task_batching import Batch, Each, Sum, Tasks
from dam_kernels.jaxprs import meshes, tracing

TaskAxis = str | tuple[str, ...]
# (the leaves that get a gradient, the other arrays that tasks share, one task) -> (its weighted loss, its aux)
OneTask = Callable[[Leaves, Leaves, Tasks], Any]

# Weights count as small enough to replicate up to this fraction of an accelerator's memory, or this size on a CPU.
_SMALL_SHARE, _SMALL_ON_A_CPU = 1 / 64, 4 * 2**20


class TaskMesh(NamedTuple):
    mesh: Mesh | AbstractMesh
    axes: tuple[str, ...]  # those that tasks are sharded over; with none, tasks are left in place

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def auto_mesh(self) -> Mesh | AbstractMesh:
        """The mesh with Auto axes. It keeps its devices, since the caller's arguments may all still be on the host."""
        kinds = (AxisType.Auto,) * len(self.mesh.axis_names)
        if isinstance(self.mesh, Mesh):
            return Mesh(self.mesh.devices, self.mesh.axis_names, kinds)
        return self.mesh.update_axis_types(dict(zip(self.mesh.axis_names, kinds)))


def named(mesh: Mesh, task_axis: TaskAxis | None) -> TaskMesh:
    if task_axis is None and len(mesh.axis_names) > 1 and "tasks" not in mesh.axis_names:
        raise ValueError(f'a mesh of more than one axis needs task_axis=, or an axis "tasks"; it has {mesh.axis_names}')
    if task_axis is None:
        task_axis = "tasks" if "tasks" in mesh.axis_names else mesh.axis_names
    axes = _as_tuple(task_axis)
    if not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"task_axis={task_axis!r} is not among the mesh's axes, {mesh.axis_names}")
    return TaskMesh(mesh, axes)


def implied(arrays: Leaves, data: PyTree) -> TaskMesh | None:
    """The mesh that the arguments lie on, if any. On Explicit axes, their types say how the tasks are sharded."""
    mesh = meshes.mesh_of((arrays, data))
    firsts = [meshes.spec_of(leaf)[0] for leaf in jax.tree.leaves(data) if meshes.is_sharded(leaf)]
    return None if mesh is None else TaskMesh(mesh, _as_tuple(next(filter(None, firsts), ())))


def _as_tuple(axis: TaskAxis) -> tuple[str, ...]:
    return (axis,) if isinstance(axis, str) else tuple(axis)


def replicates_weights(task_mesh: TaskMesh, weights: Leaves) -> bool:
    """Whether the weights are replicated. On Auto axes a tracer does not say, so that is assumed of small ones only."""
    if task_mesh.devices < task_mesh.mesh.size:
        return False
    if task_mesh.mesh.are_all_axes_explicit:
        return not any(map(meshes.is_sharded, weights))
    target = targets.current_target()
    return tracing.count_bytes(weights) <= (_SMALL_ON_A_CPU if target.is_cpu else _SMALL_SHARE * target.memory)


def sum_over_devices(
    one: OneTask, active: Leaves, fixed: Leaves, tasks: Tasks, task_mesh: TaskMesh | None, max_microbatch: int | None
) -> tuple[Sum, Each]:
    """Sums the tasks' gradients, each sharded like its weight. A `task_mesh` of None means one device."""
    if task_mesh is None:
        return _summed(Batch(_closed_over(one, fixed), active, tasks, max_microbatch))
    mesh, count = task_mesh.mesh.abstract_mesh, len(tasks.number)
    is_replicated = replicates_weights(task_mesh, [*active, *fixed])

    @jax.jit  # a mesh with no devices, as an array's type has, can be used only under jit
    def run(active: Leaves, fixed: Leaves, tasks: Tasks) -> tuple[Sum, Each]:
        one_task: OneTask = one
        if mesh.explicit_axes and not is_replicated:
            one_task = _for_auto_axes(one, mesh, (active, fixed, _first(tasks, task_mesh)))
        with meshes.automatic(mesh):
            weights, others = meshes.untyped((active, fixed))
            padded = task_batching.pad(meshes.untyped(tasks), task_mesh.devices)
            strategy = _device_by_device if is_replicated else _partitioned
            total, each = strategy(
                one_task, weights, others, padded, task_mesh, max_microbatch, count % task_mesh.devices > 0
            )
            each = jax.tree.map(lambda leaf: leaf[:count], each)
            if mesh.auto_axes:
                total = total._replace(grads=list(map(_sharded_like, weights, total.grads)))
        if not mesh.explicit_axes:
            return total, each
        explicit = tuple(axis for axis in task_mesh.axes if axis in mesh.explicit_axes)
        by_task = PartitionSpec(explicit) if explicit and count % task_mesh.devices == 0 else PartitionSpec()
        grads = [meshes.typed(grad, mesh, meshes.spec_of(weight)) for grad, weight in zip(total.grads, active)]
        value = meshes.typed(total.value, mesh, PartitionSpec())
        return Sum(value, grads), jax.tree.map(lambda leaf: meshes.typed(leaf, mesh, by_task), each)

    return run(active, fixed, tasks)


def _closed_over(one: OneTask, fixed: Leaves) -> task_batching.OneTask:
    return lambda active, task: one(active, fixed, task)


def _summed(batch: Batch) -> tuple[Sum, Each]:
    summed = task_batching.batch(batch)
    probes.report_microbatch(summed.microbatch)
    return summed.total, summed.each


def _sharded_like(weight: jax.Array, grad: jax.Array) -> jax.Array:
    """Shards `grad` like `weight`, which Auto axes have no direct way to request.

    The partitioner gives a `select`'s operands one sharding. The barrier keeps XLA from simplifying it away first.
    """
    return lax.select(lax.optimization_barrier(False), weight, grad)


def _first(tasks: Tasks, task_mesh: TaskMesh) -> Tasks:
    """Placeholders with the shape, dtype and sharding of one task. Their values are never read."""

    def blank(leaf: jax.Array) -> jax.Array:
        sharding = NamedSharding(task_mesh.mesh.abstract_mesh, PartitionSpec(*meshes.spec_of(leaf)[1:]))
        return jax.numpy.zeros(leaf.shape[1:], leaf.dtype, out_sharding=sharding)

    return jax.tree.map(blank, tasks)


def _for_auto_axes(one: OneTask, mesh: AbstractMesh, examples: tuple[Any, ...]) -> OneTask:
    """Adapts a loss to Auto axes. If it cannot be traced there, as when it names Explicit axes, it is translated."""

    def either(*arguments: Any) -> Any:
        try:
            staged = tracing.stage(one, *arguments)
        except Exception:  # a mistake in the loss is raised again below
            return meshes.translated(one, mesh, examples)(*arguments)
        return staged(*arguments)

    return either


def _device_by_device(
    one: OneTask,
    active: Leaves,
    fixed: Leaves,
    tasks: Tasks,
    task_mesh: TaskMesh,
    max_microbatch: int | None,
    padded: bool,
) -> tuple[Sum, Each]:
    split, whole = PartitionSpec(task_mesh.axes), PartitionSpec()

    # With check_vma=False, gradients stay local until the psum, and the loss needs no changes. With the check, a scan
    # whose carry starts from zeros would fail.
    def on_each_device(active: Leaves, fixed: Leaves, tasks: Tasks) -> tuple[Sum, Each]:
        total, each = _summed(Batch(_closed_over(one, fixed), active, tasks, max_microbatch, padded))
        summed = lax.psum(jax.tree.map(tracing.upcast, total), task_mesh.axes)
        return jax.tree.map(tracing.typed_like, summed, total), each

    mapped = jax.shard_map(
        on_each_device,
        mesh=task_mesh.auto_mesh,
        in_specs=(whole, whole, split),
        out_specs=(whole, split),
        check_vma=False,
    )
    return mapped(active, fixed, tasks)


def _partitioned(
    one: OneTask,
    active: Leaves,
    fixed: Leaves,
    tasks: Tasks,
    task_mesh: TaskMesh,
    max_microbatch: int | None,
    padded: bool,
) -> tuple[Sum, Each]:
    def by_task(leaf: jax.Array) -> jax.Array:
        spec = PartitionSpec(task_mesh.axes, *[PartitionSpec.UNCONSTRAINED] * (leaf.ndim - 1))
        return lax.with_sharding_constraint(leaf, NamedSharding(task_mesh.auto_mesh, spec)) if task_mesh.axes else leaf

    partition = task_batching.Partition(task_mesh.devices, lambda tasks: jax.tree.map(by_task, tasks))
    return _summed(Batch(_closed_over(one, fixed), active, tasks, max_microbatch, padded, partition))
