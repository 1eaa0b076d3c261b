"""An Optax optimiser is opaque, so what we need to know of one is found by trying it on made-up gradients."""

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
_TINY, _ORDINARY = 1e-7, 1e-2  # one element of a gradient
_COUNTS = (0, 10, 100, 1000, 10_000, 100_000)  # steps at which a schedule is looked at


def as_function(optimizer: optax.GradientTransformation, weights: Any) -> work_folder.Function:
    """What tells it from other optimisers, and from other settings of itself."""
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
    """Whether a weight moves about as far for a tiny gradient as for an ordinary one, as it does under plain Adam."""
    cases = [(sign * size, 0) for size, sign in itertools.product((_TINY, _ORDINARY), (1, -1))]
    up, down, far_up, far_down = _moves(optimizer, jax.eval_shape(lambda: weights), cases, max(steps, _UPDATES))
    return bool(np.any((np.abs(up - down) > np.abs(far_up - far_down) / 2) & (far_up != far_down)))


def _linear(grads: Any, point: Any) -> jax.Array:
    """A loss with this gradient, for line searches."""
    return optax.tree.vdot(point, grads).real


def _moves(
    optimizer: optax.GradientTransformation, types: Any, cases: list[tuple[float, int]], max_steps: int
) -> np.ndarray:
    """`[cases, leaves]`: how far three updates move each leaf's first element. A case is its gradient, and a step.

    Steps that move nothing, as under gradient accumulation or before a warm-up, do not count among the three.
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
