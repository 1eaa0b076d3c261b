"""Selects the differentiable leaves of a pytree, and reads masks and prefix trees."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Leaves = list[Any]
Rows = tuple[bool, ...] | None  # which entries of a first axis; None for all


class Selection(NamedTuple):
    """Some leaves of a pytree, by their position among all its leaves."""

    tree: PyTree
    positions: tuple[int, ...]

    def of(self, tree: PyTree) -> Leaves:
        """The chosen leaves of a tree of the same structure."""
        leaves = jax.tree.leaves(tree)
        return [leaves[position] for position in self.positions]

    def merge(self, chosen: Sequence[Any]) -> PyTree:
        """The whole tree, with `chosen` in their places."""
        leaves, structure = jax.tree.flatten(self.tree)
        replaced = dict(zip(self.positions, chosen, strict=True))
        return jax.tree.unflatten(structure, [replaced.get(i, leaf) for i, leaf in enumerate(leaves)])

    def as_gradient(self, grads: Sequence[Any]) -> PyTree:
        """The whole tree with `grads` in their places, zeros for other numbers, and None for constants."""
        leaves, structure = jax.tree.flatten(self.tree)
        found = dict(zip(self.positions, grads, strict=True))
        for i, (leaf, constant) in enumerate(zip(leaves, _equinox_constants(self.tree))):
            if i not in found:
                found[i] = jnp.zeros_like(leaf) if (is_array(leaf) or isinstance(leaf, int)) and not constant else None
        return jax.tree.unflatten(structure, [found[i] for i in range(len(leaves))])


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)


def arrays(tree: PyTree, kind: Callable[[Any], bool] = is_array) -> Selection:
    return Selection(tree, tuple(i for i, leaf in enumerate(jax.tree.leaves(tree)) if kind(leaf)))


def is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def is_function(value: Any) -> bool:
    """An Equinox module can be called too, but it is a tree of values."""
    return callable(value) and jax.tree_util.all_leaves([value])


def _equinox_constants(tree: PyTree) -> list[bool]:
    """For each leaf, whether it is a non-array field of an Equinox module. Equinox never trains those."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    parts = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
    return [isinstance(part, module) and not is_array(leaf) for part in parts for leaf in jax.tree.leaves(part)]


def differentiable(tree: PyTree) -> Selection:
    """The floating and complex leaves."""

    def is_inexact(leaf: Any) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.inexact) if is_array(leaf) else isinstance(leaf, float | complex)

    pairs = enumerate(zip(jax.tree.leaves(tree), _equinox_constants(tree)))
    return Selection(tree, tuple(i for i, (leaf, constant) in pairs if is_inexact(leaf) and not constant))


def stepped(params: PyTree, mask: PyTree | Callable[[PyTree], PyTree]) -> dict[int, Rows]:
    """The differentiable leaves that `mask` selects, by position, each with its selected layers or None for all."""
    (values, structure), candidates = jax.tree.flatten(params), differentiable(params).positions
    tree = mask(params) if is_function(mask) else True if mask is None else mask
    flags, paths = broadcast_prefix("mask", tree, structure), names(structure)
    picked = {i: _as_flags(flags[i], np.shape(values[i]), paths[i]) for i in candidates}
    found = {i: None if all(rows) else rows for i, rows in picked.items() if any(rows)}
    if is_function(mask) and candidates and not found:
        raise ValueError("the mask function lets no leaf take a step; it is called on all of params, not on each leaf")
    return found


def _as_flags(value: Any, shape: tuple[int, ...], name: str) -> tuple[bool, ...]:
    """One boolean for the whole leaf, or one for each entry of its first axis."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"mask must not be traced, but is at params{name}; use NumPy, or an inner_lr of zero")
    flags = np.asarray(value) if is_array(value) or isinstance(value, int | float) else np.array(None)
    if not np.isin(flags, (0, 1)).all():
        raise TypeError(f"mask must hold booleans, but has {value!r} at params{name}")
    if flags.size == 1:
        return (bool(flags.item()),)
    if flags.ndim not in (1, len(shape)) or not shape or flags.shape[0] != shape[0] or flags.size != shape[0]:
        raise TypeError(
            f"mask needs one boolean for a whole leaf or for each entry of its first axis, but has an array of shape "
            f"{flags.shape} at params{name}, of shape {shape}; to freeze some elements, give them an inner_lr of zero"
        )
    if flags.ndim < len(shape) and shape[-1] == shape[0]:
        raise ValueError(
            f"a mask of shape {flags.shape} could mean the first or the last axis of params{name}, of shape {shape}; "
            f"for the first, give it the shape {(shape[0], *[1] * (len(shape) - 1))}"
        )
    return tuple(map(bool, flags.ravel()))


def broadcast_prefix(name: str, prefix: PyTree, structure: Any) -> Leaves:
    """Broadcasts a prefix tree to one value, possibly None, for each leaf of `structure`. Errors mention `name`."""
    found: Leaves = [None] * structure.num_leaves

    def assign(value: Any, positions: PyTree) -> None:
        for position in jax.tree.leaves(positions):
            found[position] = value

    try:
        jax.tree.map(assign, prefix, _positions(structure), is_leaf=lambda node: node is None)
    except ValueError as error:
        raise ValueError(f"{name} must be one value or a prefix tree of params: {error}") from None
    return found


def same_structure(first: PyTree, second: PyTree) -> bool:
    structure: Any = jax.tree.structure(first)
    return bool(structure == jax.tree.structure(second))


def names(structure: Any) -> list[str]:
    """Each leaf's `keystr`."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(_positions(structure))]


def _positions(structure: Any) -> PyTree:
    return jax.tree.unflatten(structure, range(structure.num_leaves))
