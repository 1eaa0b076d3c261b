"""Reads `inner_lr`: a number, a prefix tree of `params`, or a function of the step that returns either."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from dam_jax.meta import leaves
from dam_jax.meta.fit import Fit, Layout
from dam_jax.meta.leaves import Leaves, PyTree

_HOW_TO_SAY = (
    "For one rate a step, pass inner_lr=lambda step: rates[step]. For one an element, inner_lr=lambda step: rates."
)


def at_step(inner_lr: PyTree, layout: Layout, count: Any) -> Leaves:
    """The rate of each stepped leaf."""
    with jax.ensure_compile_time_eval():
        count = jnp.asarray(count)  # what Optax gives a schedule, and still a usable index where it is known
    tree = inner_lr(count) if leaves.is_function(inner_lr) else inner_lr
    spread = leaves.spread_prefix("inner_lr", tree, layout.structure)
    rates = [spread[position] for position in layout.stepped]
    schedules = {id(rate): rate for rate in rates if leaves.is_function(rate)}
    scheduled = {name: schedule(count) for name, schedule in schedules.items()}
    return [scheduled.get(id(rate), rate) for rate in rates]


def check(inner_lr: PyTree, fit: Fit, steps: int) -> None:
    """Refuses a rate that does not fit its leaf, and warns of one that might be meant as one for each step."""
    names = leaves.names(fit.layout.structure)
    given = leaves.spread_prefix("inner_lr", inner_lr, fit.layout.structure)
    arrays = []
    for position, rate, leaf in zip(fit.layout.stepped, at_step(inner_lr, fit.layout, fit.count), fit.shared):
        if not (leaves.is_array(rate) or isinstance(rate, int | float | complex)):
            raise TypeError(f"inner_lr must give a number or an array for params{names[position]}; got {rate!r}")
        shape = jnp.shape(rate)
        if len(shape) > leaf.ndim or any(n not in (1, wanted) for n, wanted in zip(shape[::-1], leaf.shape[::-1])):
            raise ValueError(f"an inner_lr of shape {shape} does not fit a leaf of shape {leaf.shape}. {_HOW_TO_SAY}")
        if shape and not leaves.is_function(given[position]):
            arrays.append((shape, leaf.shape))
    per_step = [shape for shape, _ in arrays if shape[0] == steps > 1]
    # Among rates with their leaves' own shapes, as in Meta-SGD, one leading axis of `steps` is a coincidence.
    coincidence = len(per_step) < len(arrays) and all(shape == whole for shape, whole in arrays)
    if per_step and not coincidence:
        message = (
            f"an inner_lr of shape {per_step[0]} is used as one rate an element, although there are {steps} steps."
        )
        warnings.warn(f"{message} {_HOW_TO_SAY}", stacklevel=2)
