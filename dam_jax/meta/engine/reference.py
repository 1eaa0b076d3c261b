"""The reference implementation of the inner loop. Its `jax.grad` is plain grad of grad, and tests compare with it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta.engine import update_rules
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import PyTree
from dam_jax.meta.engine.loop_types import BoundLoss, Carry, LoopSpec, Outcome, Record, Result
from dam_jax.meta.engine.options import MAX_UNROLLED_STEPS
from dam_kernels.scans import budgeted


def solve(spec: LoopSpec, fit: Fit) -> Outcome:
    """Takes a fit whose leaves are all dense."""
    if spec.steps > MAX_UNROLLED_STEPS:
        raise ValueError(
            f'steps may be at most {MAX_UNROLLED_STEPS:,} if unrolled, as by method="autodiff"; got {spec.steps:,}'
        )
    carry, records = Carry.of(fit), []
    for number in range(spec.steps):
        count, batch = jax.tree.map(lambda leaf, at=number: leaf[at], spec.inputs(fit))
        carry, record = step(spec, fit, carry, count, batch)
        records.append(record)
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *records) if records else Record.of_no_steps(spec)
    return _finish(spec, fit, carry, stacked)


def solve_in_a_scan(spec: LoopSpec, fit: Fit, memory_budget: int) -> Outcome:
    """As `solve`, but with the step compiled once, and within a memory budget."""

    def body(carry: Carry, _: Any, x: Any) -> tuple[Carry, None, Any]:
        carry, record = step(spec, fit, carry, *x)
        return carry, None, record

    start, inputs = Carry.of(fit), spec.inputs(fit)
    carry, _, records = budgeted.iterate(body, start, inputs, spec.steps, parts=1, budget=memory_budget)
    return _finish(spec, fit, carry, records)


def step(spec: LoopSpec, fit: Fit, carry: Carry, count: jax.Array, batch: PyTree) -> tuple[Carry, Record]:
    """Takes every loss's gradient at one point, and applies them in turn."""
    weights, inputs = carry.points[-1], (carry.state, count, batch)

    def differentiate(loss: BoundLoss) -> tuple[Result, update_rules.Gradient]:
        if spec.options.method == "first_order":
            result = loss(weights, *inputs)
            grads = lax.stop_gradient(jax.grad(loss, has_aux=True)(*lax.stop_gradient((weights, *inputs)))[0])
        else:
            result, grads = jax.value_and_grad(loss, has_aux=True)(weights, *inputs)
        norm = None if spec.options.clip_norm is None else update_rules.squared_norm(grads)
        return result, update_rules.Gradient(grads, norm, result[0], lambda leaves: loss(leaves, *inputs)[0])

    results, gradients = zip(*map(differentiate, spec.inner))
    points, opt_states = update_rules.step(spec.options, fit, count, weights, carry.opt_states, gradients)
    _, (state, _) = results[0]
    step_query = spec.step_query and spec.step_query(points[-1], state, count + 1, None)[0]
    return Carry(points, opt_states, state), Record.of(results, step_query)


def _finish(spec: LoopSpec, fit: Fit, carry: Carry, records: Record) -> Outcome:
    fit = carry.into(fit, spec.steps)
    final = [loss(point, fit.state, fit.count, None) for loss, point in zip(spec.final, carry.points)]
    return Outcome(fit, records, final)
