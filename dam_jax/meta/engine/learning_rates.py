"""Reads `inner_lr`: a number, a prefix tree of `params`, or a function of the step that returns either."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.meta.engine import leaves
from dam_jax.meta.engine.fit import Fit, picked
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_kernels import refusals
from dam_kernels.jaxprs import equations, indices, tracing

_HINT = "Pass inner_lr=lambda step: rates[step] for a schedule, or for per-element rates inner_lr=lambda step: rates."


def at_step(inner_lr: PyTree, fit: Fit, count: Any) -> Leaves:
    """The learning rate of each stepped leaf at step `count`, restricted to the layers that are stepped."""
    rows = dict(fit.layout.rows)

    def of_stepped(position: int, lr: Any, leaf: jax.Array) -> Any:
        has_layers = position in rows and jnp.ndim(lr) == leaf.ndim and len(lr) > 1
        return picked(lr, rows[position]) if has_layers else lr

    return list(map(of_stepped, fit.layout.stepped, _of_whole_leaves(inner_lr, fit, count), fit.shared))


def _of_whole_leaves(inner_lr: PyTree, fit: Fit, count: Any) -> Leaves:
    layout = fit.layout
    with jax.ensure_compile_time_eval():
        count = jnp.asarray(count)  # an array, as Optax passes, but concrete if the step is known
    tree = inner_lr(count) if leaves.is_function(inner_lr) else inner_lr
    per_leaf = leaves.broadcast_prefix("inner_lr", tree, layout.structure)
    lrs = [per_leaf[position] for position in layout.stepped]
    schedules = {id(lr): lr for lr in lrs if leaves.is_function(lr)}
    scheduled = {name: schedule(count) for name, schedule in schedules.items()}
    return [scheduled.get(id(lr), lr) for lr in lrs]


def check(inner_lr: PyTree, fit: Fit, steps: int) -> None:
    """Rejects a learning rate that does not broadcast to its leaf, or that could be mistaken for a schedule."""
    names, rows = leaves.names(fit.layout.structure), dict(fit.layout.rows)
    given = leaves.broadcast_prefix("inner_lr", inner_lr, fit.layout.structure)
    arrays = []
    for position, lr, leaf in zip(fit.layout.stepped, _of_whole_leaves(inner_lr, fit, fit.count), fit.shared):
        if not (leaves.is_array(lr) or isinstance(lr, int | float | complex)):
            raise TypeError(f"inner_lr must give a number or an array for params{names[position]}; got {lr!r}")
        shape, whole = np.shape(lr), (len(rows[position]), *leaf.shape[1:]) if position in rows else leaf.shape
        if len(shape) > len(whole) or any(n not in (1, wanted) for n, wanted in zip(shape[::-1], whole[::-1])):
            raise ValueError(f"an inner_lr of shape {shape} does not fit a leaf of shape {whole}. {_HINT}")
        if shape and not leaves.is_function(given[position]):
            arrays.append((shape, whole))
    per_step = [shape for shape, _ in arrays if shape[0] == steps > 1]
    # If all learning rates have their leaves' shapes, as in Meta-SGD, a leading axis of `steps` is a coincidence.
    coincidence = len(per_step) < len(arrays) and all(shape == whole for shape, whole in arrays)
    if per_step and not coincidence:
        raise ValueError(
            f"inner_lr of shape {per_step[0]} could be per element, or a schedule of {steps} steps. {_HINT}"
        )


def count_within_range(inner_lr: PyTree, fit: Fit, steps: int) -> Any:
    """Returns the fit's step count, after checking that the schedule never indexes past the end of an array.

    If the count is traced, the check is deferred: the result raises when it is computed, at run time.
    """
    if not any(map(leaves.is_function, jax.tree.leaves(inner_lr))):
        return fit.count
    try:
        schedule = tracing.trace(lambda count: _of_whole_leaves(inner_lr, fit, count), np.int32(0)).body
    except Exception:  # the schedule needs a Python integer, so Python checks its indices
        return fit.count
    if not any(map(indices.is_look_up, tracing.walk(schedule.jaxpr))):
        return fit.count
    counts = fit.count + np.arange(steps, dtype=np.int32)
    outside = tracing.without_dead_code(jax.vmap(lambda count: indices.any_outside(schedule, [count])), counts)
    with jax.ensure_compile_time_eval():
        is_wrong = equations.run(outside.body, [counts])[0].any()
    zero = refusals.zero_unless(is_wrong, f"inner_lr looks up an index out of bounds within these {steps} steps")
    return fit.count + zero if isinstance(zero, jax.core.Tracer) else fit.count
