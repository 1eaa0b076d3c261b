"""Probes an Optax optimiser with synthetic gradients, since its settings cannot be inspected."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dam_jax.runs import work_folder

_UPDATES = 3
_TINY, _ORDINARY = 1e-7, 1e-2  # magnitudes of one gradient element
_COUNTS = (0, 10, 100, 1000, 10_000, 100_000)  # step counts at which a schedule is sampled


def traced(optimizer: optax.GradientTransformation, weights: Any) -> work_folder.TracedFunction:
    """The optimiser's traced update and a numerical probe, by which a folder notices a change of optimiser."""
    update = optax.with_extra_args_support(optimizer).update

    def first_update(point: Any, grads: Any) -> Any:
        value_at = functools.partial(_linear, grads)
        return update(grads, optimizer.init(point), point, value=value_at(point), grad=grads, value_fn=value_at)

    def probe() -> list[float]:
        cases = [(_ORDINARY, count) for count in _COUNTS] + [(_TINY, 0)]
        return np.abs(_displacements(optimizer, shapes, cases, _UPDATES)).mean(1, dtype=float).tolist()

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weights)
    return work_folder.TracedFunction(jax.make_jaxpr(first_update)(shapes, shapes), probe, is_portable=True)


def is_discontinuous_at_zero(optimizer: optax.GradientTransformation, weights: Any, steps: int) -> bool:
    """Whether a tiny gradient moves a weight about as far as an ordinary one, as under Adam without `eps_root`.

    Such an update is nearly sign(g), so training is not a smooth function of the data.
    """
    cases = [(sign * size, 0) for size, sign in itertools.product((_TINY, _ORDINARY), (1, -1))]
    up, down, far_up, far_down = _displacements(optimizer, jax.eval_shape(lambda: weights), cases, max(steps, _UPDATES))
    return bool(np.any((np.abs(up - down) > np.abs(far_up - far_down) / 2) & (far_up != far_down)))


def _linear(grads: Any, point: Any) -> jax.Array:
    """A linear loss whose gradient is `grads`, for optimisers that do a line search."""
    return optax.tree.vdot(point, grads).real


def _displacements(
    optimizer: optax.GradientTransformation, types: Any, cases: list[tuple[float, int]], max_steps: int
) -> np.ndarray:
    """`[cases, leaves]`: how far three updates move the first element of each leaf.

    A case is that element's gradient and the starting step count. Steps that change nothing, as under gradient
    accumulation or at the start of a warm-up, do not count among the three.
    """
    update = optax.with_extra_args_support(optimizer).update

    def displacement(first: jax.Array, count: jax.Array) -> jax.Array:
        def synthetic_gradient(leaf: Any) -> jax.Array:
            indices = jnp.arange(leaf.size, dtype=jnp.float32)
            return jnp.where(indices == 0, first, _ORDINARY * jnp.cos(indices)).reshape(leaf.shape).astype(leaf.dtype)

        def advance_count(leaf: Any) -> Any:
            return (
                leaf + count.astype(leaf.dtype) if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.signedinteger) else leaf
            )

        def one_update(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            steps, updates, total, state = carry
            deltas, after = update(grads, state, ones, value=value_at(ones), grad=grads, value_fn=value_at)
            firsts = jnp.concatenate([jnp.ravel(x)[:1].real.astype(jnp.float32) for x in jax.tree.leaves(deltas)])
            after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)
            return steps + 1, updates + firsts.any(), total + firsts, after

        grads, ones = (
            jax.tree.map(synthetic_gradient, types),
            jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), types),
        )
        start = jax.tree.map(lambda leaf: advance_count(jnp.asarray(leaf)), optimizer.init(ones))
        value_at = functools.partial(_linear, grads)
        zeros = jnp.zeros(sum(leaf.size > 0 for leaf in jax.tree.leaves(types)), jnp.float32)
        return lax.while_loop(
            lambda carry: (carry[0] < max_steps) & (carry[1] < _UPDATES), one_update, (0, 0, zeros, start)
        )[2]

    compiled = jax.jit(displacement)
    return np.array([compiled(np.float32(first), np.int32(count)) for first, count in cases])
