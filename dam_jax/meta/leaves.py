"""Picks out the leaves of a pytree that a gradient can move."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PyTree = Any


class Selection(NamedTuple):
    """Some leaves of a pytree, by their position among all its leaves."""

    tree: PyTree
    positions: tuple[int, ...]

    def of(self, tree: PyTree) -> list[Any]:
        """The chosen leaves of a tree of the same structure."""
        leaves = jax.tree.leaves(tree)
        return [leaves[position] for position in self.positions]

    def merge(self, chosen: Sequence[Any], fill: Callable[[Any], Any] = lambda leaf: leaf) -> PyTree:
        """The whole tree, with `chosen` in their places and `fill(leaf)` in the others."""
        leaves, structure = jax.tree.flatten(self.tree)
        replaced = dict(zip(self.positions, chosen, strict=True))
        return jax.tree.unflatten(
            structure, [replaced[i] if i in replaced else fill(leaf) for i, leaf in enumerate(leaves)]
        )


def is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))


def differentiable(params: PyTree, mask: PyTree = True) -> Selection:
    """The floating leaves that `mask`, a prefix tree of booleans, lets through."""
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(spread_prefix("mask", mask, params)))
    return Selection(params, tuple(i for i, (leaf, wanted) in enumerate(pairs) if wanted and is_differentiable(leaf)))


def spread_prefix(name: str, prefix: PyTree, params: PyTree) -> PyTree:
    """A tree like `params` that repeats each leaf of `prefix` over its subtree."""
    try:
        return jax.tree.map(lambda value, subtree: jax.tree.map(lambda _: value, subtree), prefix, params)
    except ValueError as error:
        raise ValueError(f"{name} must be one value or a prefix tree of params: {error}") from None


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
