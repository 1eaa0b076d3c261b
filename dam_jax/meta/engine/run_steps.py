"""Stage 3: takes factored steps for the leaves that the plan names, and dense ones for the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine import mixed_precision, policies, update_rules
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import Leaves
from dam_jax.meta.engine.loop_types import Carry, LoopSpec, Outcome, Record, Result
from dam_jax.meta.engine.plan_steps import Plan
from dam_kernels import dithering, low_rank
from dam_kernels.jaxprs import leafwise, tracing
from dam_kernels.scans import budgeted

Bases = dict[int, low_rank.Basis]
Entry = dict[int, tuple[low_rank.Update, ...]]  # the gradients of one step or of many, by factored leaf

_STACKING = budgeted.Stacking(low_rank.reserve, low_rank.write, low_rank.join_entries)


class _Shared(NamedTuple):
    """What all steps close over. The shared matrices stay here, so that no scan carries or batches them."""

    spec: LoopSpec
    plan: Plan
    fit: Fit  # before the first step, with coordinates for all of them
    update: Callable[..., tuple[list[Leaves], list[Any]]]  # `_update`, with the spec and the fit bound
    low_precision: dict[int, Any]  # the dtypes of the leaves that have float32 master weights


def run(plan: Plan) -> Outcome:
    """Computes what `reference.solve` does, but also accepts a fit with factored leaves."""
    spec, fit = plan.loop.spec, plan.loop.fit
    records, carry, done = [], Carry.of(fit), 0
    if length := plan.schedule.materialise_every:
        fit, done = fits.materialise(fit), spec.steps // length * length
        carry, record = _in_chunks(spec.part(0, done), plan, fit, length)
        records, fit = [record], carry.into(fit, done)
    if done < spec.steps or not done:
        fit, carry, record = _steps(spec.part(done, spec.steps), plan, fit)
        records.append(record)
    final = []
    if plan.final is not None:
        with jax.named_scope("query"):
            final = low_rank.evaluate(plan.final, _points(plan, fit.bases, carry.points), fit.state, fit.count, None)
    return Outcome(fit, budgeted.concatenate(records), final)


def _in_chunks(spec: LoopSpec, plan: Plan, fit: Fit, length: int) -> tuple[Carry, Record]:
    """Runs chunks of `length` steps, and materialises the factors into a per-task matrix after each."""

    def chunk(carry: Carry, _: Any, inputs: tuple[jax.Array, Any]) -> tuple[Carry, None, Record]:
        counts, batches = inputs
        start = dataclasses.replace(carry.into(fit, 0), count=counts[0])
        end, carry, record = _steps(spec._replace(steps=length, batches=batches), plan, start)
        points = [fits.materialise(dataclasses.replace(end, weights=point)).weights for point in carry.points]
        return carry._replace(points=points, opt_states=fits.materialise(end).opt_states), None, record

    chunks = jax.tree.map(lambda leaf: leaf.reshape(-1, length, *leaf.shape[1:]), spec.inputs(fit))
    count = spec.steps // length
    carry, _, records = budgeted.iterate(chunk, Carry.of(fit), chunks, count, parts=1, budget=plan.loop.memory_budget)
    return carry, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), records)


def _steps(spec: LoopSpec, plan: Plan, fit: Fit) -> tuple[Fit, Carry, Record]:
    fit = fits.factor(fit, plan.cuts, spec.steps * len(spec.inner), spec.options.decays)
    # An Optax optimiser is slow to trace and differentiate. Under jit, all steps share that work.
    update = (
        partial(_update, spec, fit) if spec.options.inner_optimizer is None else jax.jit(partial(_update, spec, fit))
    )
    low_precision = mixed_precision.low_precision_types(fit) if spec.steps else {}
    shared, bases, records = _Shared(spec, plan, fit, update, low_precision), fit.bases, []
    carry = _loop_form(shared, Carry.of(fit))
    inputs = np.arange(spec.steps, dtype=np.int32), *spec.inputs(fit)
    parts = policies.compiled_parts(plan.schedule, spec.steps, has_factors=bool(plan.cuts))
    for start, stop, apart in ((0, plan.summed_steps, False), (plan.summed_steps, spec.steps, True)):
        if start < stop:
            own = jax.tree.map(lambda leaf, span=slice(start, stop): leaf[span], inputs)
            step = partial(_step, shared, bases, apart)
            carry, history, record = budgeted.iterate(
                step, carry, own, stop - start, parts=parts, budget=plan.loop.memory_budget, stacking=_STACKING
            )
            bases = {leaf: basis.compacted() for leaf, basis in _extended(bases, history).items()}
            records.append(record)
    carry = _own_form(shared, carry)
    fit = dataclasses.replace(carry.into(fit, spec.steps), bases=bases)
    return fit, carry, budgeted.concatenate(records) if records else Record.of_no_steps(spec)


def _loop_form(shared: _Shared, carry: Carry) -> Carry:
    """The carry as the loop holds it: float32 master weights, and small optimiser state leaves stacked."""
    weights = [
        leaf.astype(np.float32) if i in shared.low_precision else leaf for i, leaf in enumerate(shared.fit.weights)
    ]
    opt_states = carry.opt_states
    if shared.spec.options.inner_optimizer is not None and shared.spec.steps > 1:
        opt_states = [leafwise.Stacked.of(state, shared.fit.layout.as_tree(weights)) for state in opt_states]
    return Carry([weights] * len(carry.points), opt_states, carry.state)


def _own_form(shared: _Shared, carry: Carry) -> Carry:
    opt_states = [
        own.state(leafwise.Stacker()) if isinstance(own, leafwise.Stacked) else own for own in carry.opt_states
    ]
    return Carry([_downcast(shared, point) for point in carry.points], opt_states, carry.state)


def _downcast(shared: _Shared, point: Leaves) -> Leaves:
    return [
        dithering.downcast(leaf, shared.low_precision[i]) if i in shared.low_precision else leaf
        for i, leaf in enumerate(point)
    ]


@jax.named_scope("inner_step")
def _step(
    shared: _Shared, bases: Bases, apart: bool, carry: Carry, history: list[Entry], x: Any
) -> tuple[Carry, Entry, Record]:
    number, count, batch = x
    if shared.spec.options.method == "first_order":
        history = lax.stop_gradient(history)
    bases, weights = _extended(bases, history), carry.points[-1]
    inputs = carry.state, count, batch
    results, found = _differentiate(shared, _points(shared.plan, bases, [_downcast(shared, weights)])[0], inputs, apart)

    # Coordinates end with the terms of this run: one for each step and inner loss.
    first_term = (number - shared.spec.steps) * len(shared.spec.inner)
    entry = {}
    for leaf, updates in found.factors.items():
        terms = len(weights[leaf]) - len(bases[leaf].matrices)
        entry[leaf] = tuple(update._replace(term=update.term + terms + first_term) for update in updates)

    values = [value for value, _ in results]
    points, opt_states = shared.update(weights, carry.opt_states, inputs, found, values, first_term)
    _, (state, _) = results[0]
    step_query = None
    if shared.plan.step_query is not None:
        after = _points(shared.plan, _extended(bases, [entry]), [_downcast(shared, points[-1])])
        ((step_query, _),) = low_rank.evaluate(shared.plan.step_query, after, state, count + 1, None)
    return Carry([*carry.points[: -len(points)], *points], opt_states, state), entry, Record.of(results, step_query)


def _differentiate(
    shared: _Shared, point: low_rank.Point, inputs: tuple[Any, ...], apart: bool
) -> tuple[list[Result], low_rank.Gradients]:
    if shared.plan.dense:
        results, grads = zip(*(gradient(point.leaves, *inputs) for gradient in shared.plan.dense))
        return list(results), low_rank.Gradients([dict(enumerate(each)) for each in grads], {})
    losses = shared.plan.inner if apart else shared.plan.summed
    assert losses is not None
    if shared.spec.options.method != "first_order":
        return low_rank.gradients(
            losses, point, *inputs, apart=apart, guards_cancellation=shared.plan.guards_cancellation
        )
    # Stop the inputs' gradients and not just the result's, so that the loss needs no second derivative.
    constant_point, constant_inputs = lax.stop_gradient((point, inputs))
    _, found = low_rank.gradients(
        low_rank.as_constants(losses),
        constant_point,
        *constant_inputs,
        apart=apart,
        guards_cancellation=shared.plan.guards_cancellation,
    )
    return low_rank.evaluate(losses, [point] * len(losses.programs), *inputs), lax.stop_gradient(found)


def _update(
    spec: LoopSpec,
    fit: Fit,
    weights: Leaves,
    opt_states: list[Any],
    inputs: Any,
    found: low_rank.Gradients,
    values: Leaves,
    first_term: Any,
) -> tuple[list[Leaves], list[Any]]:
    gradients = [
        _gradient(spec, fit, weights, inputs, found, values[i], i, first_term) for i in range(len(found.dense))
    ]
    return update_rules.step(spec.options, fit, inputs[1], weights, opt_states, gradients)


def _gradient(
    spec: LoopSpec,
    fit: Fit,
    weights: Leaves,
    inputs: Any,
    found: low_rank.Gradients,
    value: jax.Array,
    loss: int,
    first_term: Any,
) -> update_rules.Gradient:
    """One loss's gradient. In a factored leaf's coordinates it is a unit vector."""
    dense = found.dense[loss]
    leaves = [
        dense[i] if i in dense else jax.nn.one_hot(len(leaf) + first_term + loss, len(leaf), dtype=leaf.dtype)
        for i, leaf in enumerate(weights)
    ]
    norm = None
    if spec.options.clip_norm is not None:
        parts = [low_rank.squared_norm(updates, 1 + loss, weights[i].dtype) for i, updates in found.factors.items()]
        norm = sum(parts, update_rules.squared_norm(list(dense.values())))

    def value_at(leaves: Leaves) -> jax.Array:
        return spec.inner[loss](list(map(tracing.typed_like, leaves, fit.weights)), *inputs)[0]

    return update_rules.Gradient(leaves, norm, value, value_at)


def _extended(bases: Bases, history: Sequence[Entry]) -> Bases:
    return {i: basis.extended([update for entry in history for update in entry[i]]) for i, basis in bases.items()}


def _points(plan: Plan, bases: Bases, points: Sequence[Leaves]) -> list[low_rank.Point]:
    """The points to evaluate at. They can share one `Weight` per leaf.

    Only DAML has several points. It starts with zero momentum, so each basis holds a single matrix.
    """

    def seen(number: int, leaf: jax.Array) -> jax.Array:
        return plan.roundings[number].seen(leaf) if number in plan.roundings else leaf

    weights = {i: basis.weight(points[-1][i]) for i, basis in bases.items()}
    weights = {i: weight._replace(shared=seen(i, weight.shared)) for i, weight in weights.items()}
    return [
        low_rank.Point(
            [weights[i] if i in weights else seen(i, leaf) for i, leaf in enumerate(point)],
            {i: basis.coefficients(point[i]) for i, basis in bases.items()},
        )
        for point in points
    ]
