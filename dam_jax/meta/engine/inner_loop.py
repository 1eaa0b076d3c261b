"""The one inner loop, behind `maml`, `daml`, `adapt` and the learner. Here is the fast path, in the order it runs.

Plain `grad` of `grad` writes a copy of every weight for each task and step. But a matrix that saw inputs X and got
output cotangents D has the gradient XᵀD, so x(W − a XᵀD) = xW − a (xXᵀ)D. All tasks can share W, and keep only the
thin X and D. Where that does not pay, what is left to save is the memory of the steps' activations.

All of the following happens while JAX traces. Nothing here differentiates the loop: the caller's own `grad` does.

1. `objectives` and `learners` bind each loss to its batch and key. That gives a `LoopSpec` (in `loop_types`), and a
   `Fit`, which is where the loop stands. `run`, below, takes the two.
2. `trace_losses` turns each loss into a jaxpr, and follows every stepped leaf to its uses. Work that no stepped leaf
   reaches is taken out of the loop.
3. `plan_steps` settles which leaves are factored, whether the Hessian's product is taken in forward mode, and whether
   the steps are unrolled, scanned or folded. It gathers the facts; each rule is a function in `policies`, and
   `cost_model` has the prices of the device in `targets`.
4. `run_steps` takes the steps. A gradient comes from `dam_kernels.low_rank` as factors, or from `dam_kernels.hvp` as
   whole leaves. `update_rules` moves the leaves, and `dam_kernels.scans.budgeted` keeps the loop within its memory.
5. If any of that fails, `_try_fast_ways` falls back to a plain scan and then to `reference`, which every other way is
   tested against.
6. `meta.value_and_grad` wraps all this for many tasks: `tasks` pads and weighs them, `task_sharding` shares them among
   devices, and `task_batching` differentiates as many at once as fit, and takes the copies out of scans over layers.

`probes` lets `explain`, `check` and `benchmark` look into a loop, or overrule it. docs/reference/fast-path.md tells
the same story at more length.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine import (
    learning_rates,
    plan_steps,
    policies,
    probes,
    reference,
    run_steps,
    trace_losses,
    update_rules,
)
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import PyTree
from dam_jax.meta.engine.loop_types import Carry, LeafMethod, LoopSpec, Outcome, Record
from dam_jax.meta.engine.options import Options
from dam_kernels.fallbacks import attempt, reported
from dam_kernels.jaxprs import meshes, tracing
from dam_kernels.jaxprs.equations import varying_axes
from dam_kernels.scans import budgeted

_MAY_BE_LEARNED = "inner_lr", "momentum", "weight_decay", "clip_norm"


def init(options: Options, params: PyTree, state: Any = None, losses: int = 1) -> Fit:
    layout, weights, frozen = fits.split(params, options.mask)
    moments = [update_rules.first_moment(options, layout, weights) for _ in range(losses)]
    return fits.resting(Fit(state, np.int32(0), weights, moments, {}, frozen, layout))


def run(spec: LoopSpec, fit: Fit) -> Outcome:
    if method := probes.orders.value.method:
        spec = spec._replace(options=dataclasses.replace(spec.options, method=method))
    if spec.steps and spec.options.inner_optimizer is None:
        learning_rates.check(spec.options.inner_lr, fit, spec.steps)
        fit = fits.changed(fit, count=learning_rates.count_within_range(spec.options.inner_lr, fit, spec.steps))
    with probes.one_loop(counts=bool(spec.inner)) as report, reported():
        fit = _one_copy_per_device(spec, fit)
        outcome, ways = _on_auto_axes(spec, fit) or _try_fast_ways(spec, fit)
        report(fit, ways)
        return outcome or reference.solve(spec, fits.fold(fit))


def _on_auto_axes(spec: LoopSpec, fit: Fit) -> tuple[Outcome, list[LeafMethod]] | None:
    """If a loss has values that are sharded over Explicit axes, plans and runs the loop without those types."""
    mesh, losses = meshes.mesh_of((fit, spec.batches)), [*(spec.inner if spec.steps else ()), *spec.final]
    if mesh is None or not mesh.explicit_axes or spec.options.method == "autodiff":
        return None
    with attempt("the fast path on Explicit axes"):
        batch = jax.tree.map(lambda leaf: leaf[0], spec.batches) if spec.steps else None
        examples = fit.shared, fit.state, fit.count, batch
        if not any(meshes.has_sharded_values(tracing.trace(loss, *examples).body.jaxpr) for loss in losses):
            return None
        translate = functools.partial(meshes.translated, mesh=mesh, examples=examples)
        optimizer = update_rules.for_auto_axes(spec.options.inner_optimizer, fit, mesh)
        with meshes.automatic(mesh):
            settings = {name: meshes.untyped(getattr(spec.options, name)) for name in _MAY_BE_LEARNED}
            untyped_spec = spec._replace(
                options=dataclasses.replace(spec.options, inner_optimizer=optimizer, **settings),
                inner=[translate(loss) for loss in spec.inner],
                batches=meshes.untyped(spec.batches),
                watched=spec.watched and translate(spec.watched),
                final=[translate(loss) for loss in spec.final],
            )
            untyped_fit = meshes.untyped(fit)
            outcome, ways = _planned(untyped_spec, fits.resting(untyped_fit) if fit.at_rest else untyped_fit)
        specs = meshes.specs_like(outcome, Outcome(fit, Record([], None), []))
        return jax.tree.map(lambda leaf, spec: meshes.typed(leaf, mesh, spec), outcome, specs), ways
    return None


def _try_fast_ways(spec: LoopSpec, fit: Fit) -> tuple[Outcome | None, list[LeafMethod]]:
    """The outcome, or None if only the definition is left; and how each leaf is stepped."""

    def all_dense(reason: str) -> list[LeafMethod]:
        return [LeafMethod("dense", reason)] * len(fit.weights)

    if spec.options.method == "autodiff":
        return None, all_dense("method is autodiff" if spec.steps else "there are no inner steps")
    if not spec.steps and not spec.final:
        return Outcome(fit, reference.solve(spec, fit).records, []), all_dense("there are no inner steps")
    failures: list[str] = []
    with attempt("the fast path", failures):
        return _planned(spec, fit)
    if policies.scans_after_a_failure(spec.steps):
        with attempt("a scan over the steps", failures):
            return _plain_scan(spec, fits.fold(fit)), all_dense(failures[0])
    return None, all_dense("; ".join(failures))


def _planned(spec: LoopSpec, fit: Fit) -> tuple[Outcome, list[LeafMethod]]:
    """A traced loss fits one type of state, so a step that changes the type gets a plan of its own."""
    records = []
    while True:
        steps = 1 if spec.steps > 1 and _state_changes_type(spec, fit) else spec.steps
        traced, programs, on_tokens = trace_losses.trace(spec.part(0, steps), fit, plan_steps.memory_budget(spec, fit))
        chosen = plan_steps.make(traced, fit, programs, on_tokens)
        fit, record, final = run_steps.solve(traced, chosen, fit)
        records.append(record)
        if steps == spec.steps:
            return Outcome(fit, budgeted.concatenate(records), final), chosen.ways
        spec = spec.part(steps, spec.steps)


def _state_changes_type(spec: LoopSpec, fit: Fit) -> bool:
    if not spec.options.has_state:
        return False
    batch = jax.tree.map(lambda leaf: leaf[0], spec.batches)
    _, (after, _) = tracing.trace(spec.inner[0], fit.shared, fit.state, fit.count, batch).types
    return bool(jax.tree.flatten(after) != jax.tree.flatten(tracing.types_of(fit.state)))


def _plain_scan(spec: LoopSpec, fit: Fit) -> Outcome:
    """The definition's own step, which calls the losses themselves, within the memory budget."""

    def step(carry: Carry, _: Any, x: Any) -> tuple[Carry, None, Any]:
        carry, record = reference.step(spec, fit, carry, *x)
        return carry, None, record

    budget = plan_steps.memory_budget(spec, fit)
    carry, _, records = budgeted.iterate(step, Carry.of(fit), spec.inputs(fit), spec.steps, parts=1, budget=budget)
    return reference.finish(spec, fit, carry, records)


def _one_copy_per_device(spec: LoopSpec, fit: Fit) -> Fit:
    """Inside `shard_map`, marks the weights as varying wherever the inner losses or the settings do.

    JAX sums the gradient of a replicated value over devices, so each task would adapt on every task's data.
    A loss that averages itself over an axis does not vary along it, and keeps that sum.
    """
    if not spec.steps or not jax.sharding.get_abstract_mesh().manual_axes:
        return fit
    options, batch = spec.options, jax.tree.map(lambda leaf: leaf[0], spec.batches)

    def deciding(weights: Any) -> Any:
        values = [loss(weights, fit.state, fit.count, batch)[0] for loss in spec.inner]
        first_rates = None if options.inner_lr is None else learning_rates.at_step(options.inner_lr, fit, fit.count)
        return values, first_rates, options.momentum, options.weight_decay, options.clip_norm

    traced = tracing.trace(deciding, fit.shared)
    trace_losses.refuse_unchecked_sums(traced, len(fit.weights), len(spec.inner))
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(traced.types)))

    def varying(leaf: jax.Array) -> jax.Array:
        return lax.pcast(leaf, tuple(axes - varying_axes(jax.typeof(leaf))), to="varying")

    weights, bases, moments = jax.tree.map(varying, (fit.weights, fit.bases, fit.moments))
    return fits.changed(fit, weights=weights, bases=bases, moments=moments)
