"""The entry to the inner loop, behind `maml`, `daml`, `adapt` and the learner.

This module holds everything around the fast path, so that the stages in `pipeline` stay free of it: argument checks,
meshes, fallbacks, and the probes of `explain`, `check` and `benchmark`. Nothing here differentiates the loop; the
caller's own `grad` does.
"""

import dataclasses
from typing import Any

import numpy as np

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine import learning_rates, mesh_axes, pipeline, policies, probes, reference, targets, update_rules
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import PyTree
from dam_jax.meta.engine.loop_types import LeafMethod, Loop, LoopSpec, Outcome
from dam_jax.meta.engine.options import Options
from dam_kernels.fallbacks import attempt, reported
from dam_kernels.jaxprs import tracing


def init(options: Options, params: PyTree, state: Any = None, losses: int = 1) -> Fit:
    layout, weights, frozen = fits.split(params, options.mask)
    opt_states = [update_rules.init_opt_state(options, layout, weights) for _ in range(losses)]
    return fits.resting(Fit(state, np.int32(0), weights, opt_states, {}, frozen, layout))


def run(spec: LoopSpec, fit: Fit) -> Outcome:
    overrides = probes.overrides.value
    if overrides.method:
        spec = spec._replace(options=dataclasses.replace(spec.options, method=overrides.method))
    if spec.steps and spec.options.inner_optimizer is None:
        learning_rates.check(spec.options.inner_lr, fit, spec.steps)
        fit = fits.changed(fit, count=learning_rates.count_within_range(spec.options.inner_lr, fit, spec.steps))
    with probes.one_loop(counts=bool(spec.inner)) as report, reported():
        fit = mesh_axes.one_copy_per_device(spec, fit)
        outcome, methods = _with_fallbacks(Loop(spec, fit, _memory_budget(spec.options, fit), overrides.choose))
        report(fit, methods)
        return outcome or reference.solve(spec, fits.materialise(fit))


def _memory_budget(options: Options, fit: Fit) -> int:
    if options.memory_budget is not None:
        return options.memory_budget
    return policies.default_budget(tracing.count_bytes((fit.shared, fit.frozen)), targets.current_target())


def _with_fallbacks(loop: Loop) -> tuple[Outcome | None, list[LeafMethod]]:
    """Tries the pipeline, and then a plain scan. The outcome is None if only the reference implementation is left."""
    spec, fit = loop.spec, loop.fit

    def all_dense(reason: str) -> list[LeafMethod]:
        return [LeafMethod("dense", reason)] * len(fit.weights)

    if spec.options.method == "autodiff":
        return None, all_dense("method is autodiff" if spec.steps else "there are no inner steps")
    if not spec.steps and not spec.final:
        return Outcome(fit, reference.solve(spec, fit).records, []), all_dense("there are no inner steps")
    with attempt("the fast path on Explicit axes"):
        if solved := mesh_axes.on_auto_axes(pipeline.solve, loop):
            return solved
    failures: list[str] = []
    with attempt("the fast path", failures):
        return pipeline.solve(loop)
    if policies.falls_back_to_scan(spec.steps):
        with attempt("a scan over the steps", failures):
            return reference.solve_in_a_scan(spec, fits.materialise(fit), loop.memory_budget), all_dense(failures[0])
    return None, all_dense("; ".join(failures))
