"""Stage 4: sums many tasks' gradients on one device, all at once, in microbatches that fit it, or one by one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta.engine import targets
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_kernels.fallbacks import attempt, reported
from dam_kernels.jaxprs import footprint, mapping, tracing
from dam_kernels.scans import lean_scans, unstacking

# A CPU is faster on microbatches that fit its cache. But a microbatch may take a multiple of the weights' size, so that
# reading the weights stays a small part of its time.
_CACHE_BYTES = 24 * 2**20
_TEMPORARY_IN_WEIGHTS = 50
_MAX_ON_A_CPU = 4 * 2**30
# Limits on unrolling layers: (the most equations to compile, the fewest times that each must run on average). The first
# is about twice what five steps of t5-base need. A CPU gains only a fifth, so only long loops are unrolled there.
_UNROLLING, _UNROLLING_ON_A_CPU = (250_000, 1), (100_000, 8)


class Tasks(NamedTuple):
    """Every leaf has a leading task axis."""

    data: PyTree
    active: Leaves  # the leaves of `data` that get a gradient
    number: jax.Array  # global, so that a task's key does not depend on where it runs
    weight: jax.Array


class Sum(NamedTuple):
    value: jax.Array
    grads: Leaves  # of the leaves that all tasks share


class Each(NamedTuple):
    """The results that keep their task axis."""

    aux: Any
    grads: Leaves  # of `Tasks.active`


class Partition(NamedTuple):
    """How a microbatch is placed, when the compiler partitions one program over several devices."""

    devices: int  # how many share the microbatch's tasks
    place: Callable[[Tasks], Tasks]


_ONE_DEVICE = Partition(1, lambda tasks: tasks)


class _Limits(NamedTuple):
    tasks: int | None  # per device and microbatch; None derives it from `temporary_bytes`
    temporary_bytes: int
    may_pad: bool
    partition: Partition


OneTask = Callable[..., Any]  # (shared leaves, one task) -> (its weighted loss, its aux)
_Rewrite = Callable[[tracing.Staged], tracing.Staged]


class Batch(NamedTuple):
    one: OneTask
    shared: Leaves
    tasks: Tasks
    max_microbatch: int | None  # the most tasks of one device in a microbatch
    padded: bool = False  # whether some tasks have weight zero
    partition: Partition = _ONE_DEVICE


class Summed(NamedTuple):
    total: Sum
    each: Each
    microbatch: int  # the tasks that one device took at once


def pad(tasks: Tasks, multiple: int) -> Tasks:
    """Pads to a multiple by repeating tasks with weight zero. Invented data might give NaN, and 0 · NaN is NaN."""
    count = len(tasks.number)
    if count % multiple == 0:
        return tasks
    positions = jnp.arange(count + -count % multiple)
    padded = jax.tree.map(lambda leaf: jnp.asarray(leaf)[positions % count], tasks)
    return padded._replace(weight=jnp.where(positions < count, padded.weight, 0))


@reported()
def batch(given: Batch) -> Summed:
    one, shared, tasks, max_microbatch, padded, partition = given
    with attempt("mapping over tasks"):
        staged = tracing.stage(one, shared, jax.tree.map(lambda leaf: leaf[0], tasks))
        jaxpr, weights = staged.body.jaxpr, [*shared, *staged.body.consts]
        # A backward rule that is not linear may turn the zero cotangent of padding into anything.
        may_pad = not mapping.has_backward_rule(jaxpr)
        mapped = [i >= len(shared) for i in range(len(jaxpr.invars))]
        if mapping.is_a_loop_under_vmap(jaxpr, mapped) and (may_pad or not padded):
            limits = _Limits(max_microbatch, _microbatch_bytes(weights), may_pad, partition)
            with attempt("the rewrite of scans"):
                return _in_microbatches(staged, shared, tasks, limits, partial(_without_copies, weights, partition))
            return _in_microbatches(staged, shared, tasks, limits, lambda staged: staged)
    return Summed(*_one_by_one(one, shared, tasks), 1)


def _microbatch_bytes(weights: Leaves) -> int:
    """The temporary memory allowed for one microbatch. A CPU is faster if that fits its caches."""
    target = targets.current_target()
    worthwhile = max(_CACHE_BYTES, _TEMPORARY_IN_WEIGHTS * tracing.count_bytes(weights))
    return min(target.pass_bytes, worthwhile, _MAX_ON_A_CPU) if target.is_cpu else target.pass_bytes


def _without_copies(weights: Leaves, partition: Partition, gradient: tracing.Staged) -> tracing.Staged:
    """Removes the copies that scans over layers make.

    Unrolled layers may hold a second copy of the weights and their gradient, and keep sharded weights gathered. So they
    are unrolled only on one device, and only if that fits.
    """
    target = targets.current_target()
    if partition is _ONE_DEVICE and 2 * tracing.count_bytes(weights) <= target.pass_bytes:
        limits = _UNROLLING_ON_A_CPU if target.is_cpu else _UNROLLING
        gradient = unstacking.unstacked(gradient, weights, *limits)
    return lean_scans.lean(gradient)


def _in_microbatches(one: OneTask, shared: Leaves, tasks: Tasks, limits: _Limits, rewrite: _Rewrite) -> Summed:
    devices, max_microbatch = limits.partition.devices, limits.tasks
    count = len(tasks.number) // devices

    def stage(tasks: Tasks) -> tracing.Staged:
        tasks = limits.partition.place(tasks)

        def total(shared: Leaves, active: Leaves) -> tuple[jax.Array, Any]:
            values, aux = _for_each(partial(one, shared), tasks._replace(active=active))
            return values.sum(), aux

        return rewrite(tracing.without_dead_code(lambda: _gradient(total, shared, tasks)))

    if max_microbatch is None or max_microbatch >= count:
        whole = stage(tasks)
        if max_microbatch is None:
            needed = footprint.temporary_bytes(whole.body.jaxpr) // devices
            max_microbatch = max(1, count * limits.temporary_bytes // max(needed, 1))
        if max_microbatch >= count:
            total, each = whole()
            return Summed(total, each, count)

    # Padding is wasted work, so prefer a few more microbatches if that divides the tasks evenly.
    min_microbatches = math.ceil(count / max_microbatch)
    microbatches = next(
        (n for n in range(min_microbatches, 2 * min_microbatches if limits.may_pad else count + 1) if count % n == 0),
        min_microbatches,
    )
    padded = pad(tasks, microbatches * devices)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(microbatches, len(leaf) // microbatches, *leaf.shape[1:]), padded)
    total, each = _accumulate(lambda chunk: stage(chunk)(), shared, chunks)
    each = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: len(tasks.number)], each)
    return Summed(total, each, math.ceil(count / microbatches))


def _for_each(one: Callable[[Tasks], Any], tasks: Tasks) -> Any:
    """As `vmap`, but one task is run unbatched: a batched matmul is slower even if its batch size is one."""
    if len(tasks.number) > 1:
        return jax.vmap(one)(tasks)
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), one(jax.tree.map(lambda leaf: leaf[0], tasks)))


def _gradient(loss: Callable[[Leaves, Leaves], Any], shared: Leaves, tasks: Tasks) -> tuple[Sum, Each]:
    (value, aux), (grads, own_grads) = jax.value_and_grad(loss, (0, 1), has_aux=True)(shared, tasks.active)
    return Sum(value, grads), Each(aux, own_grads)


def _one_by_one(one: OneTask, shared: Leaves, tasks: Tasks) -> tuple[Sum, Each]:
    """Plain differentiation, with no `vmap` and no rewrite."""

    def gradient(task: Tasks) -> tuple[Sum, Each]:
        total, each = _gradient(lambda shared, active: one(shared, task._replace(active=active)), shared, task)
        return total._replace(grads=[jnp.where(task.weight > 0, grad, 0) for grad in total.grads]), each

    return _accumulate(gradient, shared, tasks)


def _accumulate(gradient: Callable[[Tasks], tuple[Sum, Each]], shared: Leaves, parts: Tasks) -> tuple[Sum, Each]:
    def add(grads: Leaves, part: Tasks) -> tuple[Leaves, Any]:
        total, each = gradient(part)
        return [so_far + grad.astype(so_far.dtype) for so_far, grad in zip(grads, total.grads)], (total.value, each)

    grads, (values, each) = lax.scan(add, [jnp.zeros_like(tracing.upcast(leaf)) for leaf in shared], parts)
    return Sum(values.sum(), list(map(tracing.typed_like, grads, shared))), each
