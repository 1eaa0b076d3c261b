"""Splits a model's weights by a mask, for a training loop of your own that updates only some of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine.leaves import PyTree


class Partition(NamedTuple):
    stepped: PyTree
    frozen: list[Any]
    combine: Callable[[PyTree, list[Any]], PyTree]
    select: Callable[[PyTree], PyTree]


def partition(params: PyTree, mask: PyTree) -> Partition:
    """Splits `params` into the weights that a mask selects and the frozen rest, with a function to rejoin them.

    >>> stepped, frozen, combine, select = partition({"a": 1.0, "b": 2.0}, {"a": True, "b": False})
    >>> stepped["b"], frozen, combine({"a": 5.0, "b": None}, frozen), select({"a": 3.0, "b": 4.0})
    (None, [2.0], {'a': 5.0, 'b': 2.0}, {'a': 3.0, 'b': None})

    Args:
        params: any pytree.
        mask: as for `learner`.

    Returns:
        `stepped` is a tree like `params` with None for each leaf that is not stepped. Of a stack of layers, it has only
        those that the mask picks. `frozen` is a list of the other arrays, and `combine(stepped, frozen)` joins the two.
        `select(tree)` takes the stepped part of another tree like `params`, such as its gradient.
    """
    layout, stepped, frozen = fits.split(params, mask)
    return Partition(
        layout.as_tree(stepped),
        frozen,
        lambda stepped, frozen: layout.as_params(jax.tree.leaves(stepped), frozen),
        lambda tree: layout.as_tree(layout.stepped_in(tree)),
    )
