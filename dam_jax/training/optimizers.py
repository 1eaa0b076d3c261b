"""An Optax optimiser is opaque, so what we need to know of one is found by trying it on made-up gradients."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

_TINY, _ORDINARY = 1e-7, 1e-2  # one element of a gradient
_COUNTS = (0, 10, 100, 1000, 10_000, 100_000)  # steps at which a schedule is looked at


def signature(optimizer: optax.GradientTransformation, weights: Any) -> list[float]:
    """Numbers that differ between optimisers, or between settings of one."""
    cases = [(_ORDINARY, count) for count in _COUNTS] + [(_TINY, 0)]
    return np.abs(_moves(optimizer, weights, cases)).mean(1, dtype=float).tolist()


def jumps_at_zero(optimizer: optax.GradientTransformation, weights: Any) -> bool:
    """Whether a weight moves about as far for a tiny gradient as for an ordinary one, as it does under plain Adam."""
    up, down, far_up, far_down = _moves(
        optimizer, weights, [(sign * size, 0) for size, sign in itertools.product((_TINY, _ORDINARY), (1, -1))]
    )
    return bool(np.any((np.abs(up - down) > np.abs(far_up - far_down) / 2) & (far_up != far_down)))


def _moves(optimizer: optax.GradientTransformation, weights: Any, cases: list[tuple[float, int]]) -> np.ndarray:
    """`[cases, leaves]`: how far three updates move each leaf's first element. A case is its gradient, and a step."""
    types, update = jax.eval_shape(lambda: weights), optax.with_extra_args_support(optimizer).update

    def moves(first: jax.Array, count: jax.Array) -> jax.Array:
        def made_up(leaf: Any) -> jax.Array:
            places = jnp.arange(leaf.size, dtype=jnp.float32)
            return jnp.where(places == 0, first, _ORDINARY * jnp.cos(places)).reshape(leaf.shape).astype(leaf.dtype)

        def later(leaf: Any) -> Any:
            return (
                leaf + count.astype(leaf.dtype) if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.signedinteger) else leaf
            )

        def value_at(point: Any) -> jax.Array:
            return optax.tree.vdot(point, grads).real

        def once(state: Any, _: None) -> tuple[Any, jax.Array]:
            changes, after = update(grads, state, ones, value=value_at(ones), grad=grads, value_fn=value_at)
            firsts = [jnp.ravel(leaf)[:1].real.astype(jnp.float32) for leaf in jax.tree.leaves(changes)]
            return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state), jnp.concatenate(firsts)

        grads, ones = jax.tree.map(made_up, types), jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), types)
        start = jax.tree.map(lambda leaf: later(jnp.asarray(leaf)), optimizer.init(ones))
        return lax.scan(once, start, length=3)[1].sum(0)

    compiled = jax.jit(moves)
    return np.array([compiled(np.float32(first), np.int32(count)) for first, count in cases])
