"""The inner update: SGD with momentum, weight decay and clipping, or any Optax optimiser.

Given the clipping factor, SGD is linear. So the same code updates a dense leaf and a factored leaf's coordinates.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.meta.engine import learning_rates
from dam_jax.meta.engine.fit import Fit, Layout
from dam_jax.meta.engine.leaves import Leaves, same_structure
from dam_jax.meta.engine.options import Optimizer, Options
from dam_kernels.hvp import while_loops
from dam_kernels.jaxprs import equations, indices, leafwise, meshes, singularities, tracing


class Gradient(NamedTuple):
    """One loss at one step."""

    leaves: Leaves  # as JAX gives them
    squared_norm: jax.Array | None  # over all leaves; needed only to clip
    value: jax.Array
    value_at: Callable[[Leaves], jax.Array]  # for an optimiser with a line search


def init_opt_state(options: Options, layout: Layout, weights: Leaves) -> Any:
    if options.inner_optimizer is not None:
        return options.inner_optimizer.init(layout.as_tree(weights))
    return [jnp.zeros_like(leaf) for leaf in weights] if options.has_momentum else None


class _Translated(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def for_auto_axes(optimizer: Any, fit: Fit, mesh: Any) -> Any:
    """An optimiser may close over a learned setting, whose type has the mesh's Explicit axes."""
    if optimizer is None:
        return None
    examples = (weights := fit.layout.as_tree(fit.shared)), fit.opt_states[0], weights
    try:
        closed_over = tracing.trace(optimizer.update, *examples).body.consts
    except TypeError:  # it needs the loss, for a line search
        return optimizer
    if not any(jax.typeof(value).sharding.mesh.explicit_axes for value in closed_over):
        return optimizer
    update = meshes.translated(optimizer.update, mesh, examples)
    return _Translated(optimizer.init, lambda grads, state, params: update(grads, state, params))


def squared_norm(leaves: Sequence[jax.Array]) -> jax.Array:
    upcast = [leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)) for leaf in leaves]
    return sum((jnp.sum((leaf * leaf.conj()).real) for leaf in upcast), jnp.asarray(0.0))


def step(
    options: Options, fit: Fit, count: Any, weights: Leaves, opt_states: list[Any], gradients: Sequence[Gradient]
) -> tuple[list[Leaves], list[Any]]:
    """Applies the losses' gradients in turn. Returns the weights after each, and the new optimiser states."""
    points, opt_states = [], list(opt_states)
    for i, gradient in enumerate(gradients):
        conjugated = gradient._replace(leaves=[leaf.conj() for leaf in gradient.leaves])
        if options.inner_optimizer is None:
            directions, opt_states[i] = _directions(
                options, weights, opt_states[i], conjugated, options.decays and i == 0
            )
            each = zip(weights, directions, learning_rates.at_step(options.inner_lr, fit, count))
            weights = [tracing.typed_like(leaf - _scaled(lr, direction), leaf) for leaf, direction, lr in each]
        else:
            weights, opt_states[i] = _optimize(options.inner_optimizer, fit.layout, weights, opt_states[i], conjugated)
        points.append(weights)
    return points, opt_states


def _directions(
    options: Options, weights: Leaves, velocity: Leaves | None, gradient: Gradient, decays: bool
) -> tuple[Leaves, Leaves | None]:
    """Optax's order: clip, add the decay, then add the momentum."""
    directions = gradient.leaves
    if options.clip_norm is not None:
        assert gradient.squared_norm is not None
        # Squared norms are compared, because the square root has no derivative at zero.
        limit = _as_float(options.clip_norm, gradient.squared_norm.dtype)
        within = (gradient.squared_norm < limit**2) | (gradient.squared_norm == 0)
        clipping = jnp.where(within, 1, limit) / jnp.sqrt(jnp.where(within, 1, gradient.squared_norm))
        directions = [_scaled(clipping, direction) for direction in directions]
    if decays:
        directions = [direction + _scaled(options.weight_decay, leaf) for direction, leaf in zip(directions, weights)]
    if velocity is None:
        return directions, None
    directions = [direction + _scaled(options.momentum, last) for direction, last in zip(directions, velocity)]
    return directions, list(map(tracing.typed_like, directions, velocity))


def _as_float(number: Any, dtype: Any) -> jax.Array:
    """Converts to a float first, since an integer could overflow, directly or when squared."""
    return jnp.asarray(float(number) if isinstance(number, int) else number, dtype)


def _scaled(factor: Any, leaf: jax.Array) -> jax.Array:
    """`factor * leaf`, in the leaf's dtype."""
    return (float(factor) if type(factor) in (int, float) else jnp.asarray(factor, leaf.dtype)) * leaf


def _optimize(
    optimizer: Optimizer, layout: Layout, weights: Leaves, state: Any, gradient: Gradient
) -> tuple[Leaves, Any]:
    """The optimiser sees trees shaped like `params`, with None for the leaves that are not stepped."""
    grads = layout.as_tree(gradient.leaves)
    extras = {"value": gradient.value, "grad": grads, "value_fn": lambda tree: gradient.value_at(jax.tree.leaves(tree))}
    if not any(p.kind == p.VAR_KEYWORD for p in inspect.signature(optimizer.update).parameters.values()):
        extras = {}
    stacker = leafwise.Stacker()
    before = state.state(stacker) if isinstance(state, leafwise.Stacked) else state

    def stepped() -> tuple[Leaves, Any]:
        changes, after = optimizer.update(grads, before, layout.as_tree(weights), **extras)
        pairs = zip(weights, jax.tree.leaves(changes), strict=True)
        updated = [tracing.typed_like(leaf + change.astype(leaf.dtype), leaf) for leaf, change in pairs]
        return updated, _as_weak_as(after, before)

    updated, after = _differentiable(stepped, stacker)
    return updated, state.holding(after, stacker) if isinstance(state, leafwise.Stacked) else after


def _as_weak_as(after: Any, before: Any) -> Any:
    """Restores the weak types of an optimiser state. If they changed, a jitted step would compile twice."""
    if not same_structure(after, before):
        return after

    def one(new: Any, old: Any) -> Any:
        are_alike = isinstance(old, jax.Array) and isinstance(new, jax.Array) and new.dtype == old.dtype
        return tracing.typed_like(new, old) if are_alike else new

    return jax.tree.map(one, after, before)


_WITHIN_RANGE = indices.refusing(
    "inner_optimizer looks up an index out of bounds; give its schedule a value for every step"
)


def _differentiable(update: Callable[[], Any], stacker: leafwise.Stacker) -> Any:
    """Runs an optimiser's update, rewritten to have finite derivatives. One that cannot be traced runs unchanged."""
    try:
        staged = tracing.stage(update)
    except Exception:
        return update()
    rewrites = [singularities.FINITE_DERIVATIVES, _WITHIN_RANGE]
    if while_loops.REVERSIBLE.applies_to(staged.body.jaxpr):  # it has a line search
        rewrites = [singularities.DISCARDED_CANDIDATES, *rewrites, while_loops.REVERSIBLE]

    def rewritten(body: equations.Body) -> leafwise.Function:
        for rewrite in rewrites:
            if rewrite.applies_to(body.jaxpr):
                body = tracing.trace(partial(rewrite.run, body), [var.aval for var in body.jaxpr.invars]).body
        return lambda inputs: equations.run(body, inputs)

    def rematerialised(body: equations.Body) -> leafwise.Function:
        """Saves only the inputs. Adam would otherwise save six arrays of the weights' size, and Muon dozens."""
        return jax.checkpoint(rewritten(body), prevent_cse=False)

    if staged.body.jaxpr.effects:
        return staged.unflatten(rewritten(staged.body)([]))
    return staged.unflatten(leafwise.run(staged.body, rematerialised, stacker))
