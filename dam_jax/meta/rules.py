"""How one gradient moves the leaves: plain gradient descent, or any Optax optimiser."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from dam_jax.meta.leaves import Selection

Leaves = list[Any]


class Optimizer(Protocol):
    """An `optax.GradientTransformation`, named by its shape so that this package needs no Optax."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


class Rule(NamedTuple):
    init: Callable[[Leaves], Any]
    apply: Callable[[Leaves, Leaves, Any], tuple[Leaves, Any]]  # (leaves, gradients, state) -> (leaves, state)


def descend(leaf: jax.Array, gradient: jax.Array, rate: Any) -> jax.Array:
    """θ − rate · g, in θ's own type."""
    return leaf - (rate if type(rate) in (int, float) else jnp.asarray(rate, leaf.dtype)) * gradient


def gradient_descent(rates: Sequence[Any]) -> Rule:
    return Rule(lambda _: (), lambda leaves, grads, state: (list(map(descend, leaves, grads, rates)), state))


def from_optimizer(optimizer: Optimizer, stepped: Selection) -> Rule:
    """The optimiser sees trees shaped like `params`, with None for the leaves that are not stepped."""

    def as_tree(leaves: Leaves) -> Any:
        return stepped.merge(leaves, fill=lambda _: None)

    def apply(leaves: Leaves, grads: Leaves, state: Any) -> tuple[Leaves, Any]:
        changes, state = optimizer.update(as_tree([_guard_zeros(g) for g in grads]), state, as_tree(leaves))
        return [leaf + change.astype(leaf.dtype) for leaf, change in zip(leaves, jax.tree.leaves(changes))], state

    return Rule(lambda leaves: optimizer.init(as_tree(leaves)), apply)


@jax.custom_vjp
def _guard_zeros(gradient: jax.Array) -> jax.Array:
    """The identity. Adam and its kin take √(g²), whose derivative is 0·∞ where g² is zero; there it becomes 0.

    Every finite derivative passes unchanged, and so does a NaN at any other gradient.
    """
    return gradient


def _guard_forward(gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Optimisers scale g² by as little as 1 − β₂ before the root, so it underflows a little early.
    return gradient, jnp.abs(gradient) ** 2 < 1e6 * float(jnp.finfo(gradient.dtype).tiny)


def _guard_backward(vanishes: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return (jnp.where(vanishes & ~jnp.isfinite(cotangent), 0, cotangent),)


_guard_zeros.defvjp(_guard_forward, _guard_backward)
