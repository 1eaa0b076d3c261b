"""Splits a model's weights by a mask, for a loop of your own that holds the stepped ones apart."""

from collections.abc import Callable
from typing import Any

import jax

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine.leaves import PyTree


def partition(params: PyTree, mask: PyTree) -> tuple[PyTree, list[Any], Callable[[PyTree, list[Any]], PyTree]]:
    """The weights that a mask lets through, the frozen ones, and a function that joins the two again.

    >>> stepped, frozen, combine = partition({"a": 1.0, "b": 2.0}, {"a": True, "b": False})
    >>> stepped["b"], frozen, combine({"a": 5.0, "b": None}, frozen)
    (None, [2.0], {'a': 5.0, 'b': 2.0})

    Args:
        params: any pytree.
        mask: as for `learner`.

    Returns:
        A tree like `params` with None for each leaf that is not stepped, a list of the other arrays, and
        `combine(stepped, frozen)`. Of a stack of layers, the tree has only those that the mask picks.
    """
    layout, stepped, frozen = fits.split(params, mask)
    return layout.as_tree(stepped), frozen, lambda own, frozen: layout.as_params(jax.tree.leaves(own), frozen)
