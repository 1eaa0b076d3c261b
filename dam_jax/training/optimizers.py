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


def as_function(optimizer: optax.GradientTransformation, weights: Any) -> work_folder.Function:
    """The optimiser's traced update and a numerical probe, by which a folder notices a change of optimiser."""
    update = optax.with_extra_args_support(optimizer).update

    def first_update(point: Any, grads: Any) -> Any:
        value_at = functools.partial(_linear, grads)
        return update(grads, optimizer.init(point), point, value=value_at(point), grad=grads, value_fn=value_at)

    def probe() -> list[float]:
        cases = [(_ORDINARY, count) for count in _COUNTS] + [(_TINY, 0)]
        return np.abs(_moves(optimizer, types, cases, _UPDATES)).mean(1, dtype=float).tolist()

    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weights)
    return work_folder.Function(jax.make_jaxpr(first_update)(types, types), probe, is_portable=True)


def jumps_at_zero(optimizer: optax.GradientTransformation, weights: Any, steps: int) -> bool:
    """Whether a tiny gradient moves a weight about as far as an ordinary one, as under Adam without `eps_root`.

    Such an update is nearly sign(g), so training is not a smooth function of the data.
    """
    cases = [(sign * size, 0) for size, sign in itertools.product((_TINY, _ORDINARY), (1, -1))]
    up, down, far_up, far_down = _moves(optimizer, jax.eval_shape(lambda: weights), cases, max(steps, _UPDATES))
    return bool(np.any((np.abs(up - down) > np.abs(far_up - far_down) / 2) & (far_up != far_down)))


def _linear(grads: Any, point: Any) -> jax.Array:
    """A linear loss whose gradient is `grads`, for optimisers that do a line search."""
    return optax.tree.vdot(point, grads).real


def _moves(
    optimizer: optax.GradientTransformation, types: Any, cases: list[tuple[float, int]], max_steps: int
) -> np.ndarray:
    """`[cases, leaves]`: how far three updates move the first element of each leaf.

    A case is that element's gradient and the starting step count. Steps that change nothing, as under gradient
    accumulation or at the start of a warm-up, do not count among the three.
    """
    update = optax.with_extra_args_support(optimizer).update

    def moves(first: jax.Array, count: jax.Array) -> jax.Array:
        def made_up(leaf: Any) -> jax.Array:
            places = jnp.arange(leaf.size, dtype=jnp.float32)
            return jnp.where(places == 0, first, _ORDINARY * jnp.cos(places)).reshape(leaf.shape).astype(leaf.dtype)

        def later(leaf: Any) -> Any:
            return (
                leaf + count.astype(leaf.dtype) if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.signedinteger) else leaf
            )

        def once(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            steps, updates, moved, state = carry
            changes, after = update(grads, state, ones, value=value_at(ones), grad=grads, value_fn=value_at)
            firsts = jnp.concatenate([jnp.ravel(own)[:1].real.astype(jnp.float32) for own in jax.tree.leaves(changes)])
            after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)
            return steps + 1, updates + firsts.any(), moved + firsts, after

        grads, ones = jax.tree.map(made_up, types), jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), types)
        start = jax.tree.map(lambda leaf: later(jnp.asarray(leaf)), optimizer.init(ones))
        value_at = functools.partial(_linear, grads)
        unmoved = jnp.zeros(sum(leaf.size > 0 for leaf in jax.tree.leaves(types)), jnp.float32)
        return lax.while_loop(lambda own: (own[0] < max_steps) & (own[1] < _UPDATES), once, (0, 0, unmoved, start))[2]

    compiled = jax.jit(moves)
    return np.array([compiled(np.float32(first), np.int32(count)) for first, count in cases])
