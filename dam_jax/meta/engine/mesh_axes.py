"""Prepares an inner loop for the mesh that it runs on: Explicit axes, and the Manual axes of `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine import learning_rates, update_rules
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.loop_types import Loop, LoopSpec, Outcome, Record, Solved
from dam_kernels.jaxprs import equations, meshes, primitives, tracing
from dam_kernels.jaxprs.equations import varying_axes
from dam_kernels.refusals import Refused

_MAY_BE_LEARNED = "inner_lr", "momentum", "weight_decay", "clip_norm"


def on_auto_axes(solve: Callable[[Loop], Solved], loop: Loop) -> Solved | None:
    """Calls `solve` with the mesh's axes made Auto. Returns None if no loss has values sharded over Explicit axes."""
    spec, fit = loop.spec, loop.fit
    mesh, losses = meshes.mesh_of((fit, spec.batches)), [*(spec.inner if spec.steps else ()), *spec.final]
    if mesh is None or not mesh.explicit_axes:
        return None
    examples = fit.shared, fit.state, fit.count, spec.first_batch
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
            step_query=spec.step_query and translate(spec.step_query),
            final=[translate(loss) for loss in spec.final],
        )
        untyped_fit = fits.resting(meshes.untyped(fit)) if fit.at_rest else meshes.untyped(fit)
        outcome, methods = solve(loop._replace(spec=untyped_spec, fit=untyped_fit))
    specs = meshes.specs_like(outcome, Outcome(fit, Record([], None), []))
    return Solved(jax.tree.map(lambda leaf, spec: meshes.typed(leaf, mesh, spec), outcome, specs), methods)


def one_copy_per_device(spec: LoopSpec, fit: Fit) -> Fit:
    """Inside `shard_map`, marks the weights as varying wherever the inner losses or the settings do.

    JAX sums the gradient of a replicated value over devices, so each task would adapt on every task's data.
    A loss that averages itself over an axis does not vary along it, and keeps that sum.
    """
    if not spec.steps or not jax.sharding.get_abstract_mesh().manual_axes:
        return fit
    options, batch = spec.options, spec.first_batch

    def deciding(weights: Any) -> Any:
        values = [loss(weights, fit.state, fit.count, batch)[0] for loss in spec.inner]
        first_lrs = None if options.inner_lr is None else learning_rates.at_step(options.inner_lr, fit, fit.count)
        return values, first_lrs, options.momentum, options.weight_decay, options.clip_norm

    traced = tracing.trace(deciding, fit.shared)
    refuse_unchecked_sums(traced, len(fit.weights), len(spec.inner))
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(traced.types)))

    def varying(leaf: jax.Array) -> jax.Array:
        return lax.pcast(leaf, tuple(axes - varying_axes(jax.typeof(leaf))), to="varying")

    weights, bases, opt_states = jax.tree.map(varying, (fit.weights, fit.bases, fit.opt_states))
    return fits.changed(fit, weights=weights, bases=bases, opt_states=opt_states)


def refuse_unchecked_sums(loss: tracing.Staged, leaves: int, losses: int = 1) -> None:
    """Rejects an inner loss with a `psum` outside `check_vma=True`: each device would get only its local gradient.

    The first `leaves` inputs are the stepped weights, and the first `losses` results are the inner losses.
    """
    if not any(map(primitives.may_hold_an_unchecked_sum, loss.body.jaxpr.eqns)):
        return
    jaxpr = loss.again(lambda inputs: equations.run(loss.body, inputs)[:losses]).without_dead_code().body.jaxpr
    reached = tracing.dependents(jaxpr, jaxpr.invars[:leaves])
    for eqn in jaxpr.eqns:
        if reached.intersection(equations.variables(eqn.invars)) and primitives.may_hold_an_unchecked_sum(eqn):
            raise Refused(
                "an inner loss that calls psum or pmean needs shard_map with check_vma=True; under pmap, vmap or "
                "check_vma=False, each device would adapt on its own rows alone"
            )
