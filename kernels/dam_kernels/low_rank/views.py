"""Where each axis of a transposed or reshaped array lies in the leaf that it came from.

An axis is a sequence of pieces, each a (size, stride) in the leaf's row-major order. Two uses of a leaf can share
factors when they cut it into the same two sets of pieces, whatever transposes and reshapes led there.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

Piece = tuple[int, int]
Axis = tuple[Piece, ...]
View = tuple[Axis, ...]


class Cut(NamedTuple):
    """A matricisation: which pieces of a leaf form the layers, and the rows and columns of each layer's matrix."""

    layers: View
    rows: Axis
    columns: Axis


def as_matrices(leaf: jax.Array, cut: Cut) -> jax.Array:
    """The leaf as `[*layers, rows, columns]`."""
    pieces = _pieces(cut)
    order = _leaf_order(pieces)
    transposed = leaf.reshape([pieces[i][0] for i in order]).transpose([order.index(i) for i in range(len(order))])
    return transposed.reshape([size(axis) for axis in (*cut.layers, cut.rows, cut.columns)])


def as_leaf(matrices: jax.Array, cut: Cut, shape: Sequence[int]) -> jax.Array:
    """Undoes `as_matrices`."""
    pieces = _pieces(cut)
    return matrices.reshape([n for n, _ in pieces]).transpose(_leaf_order(pieces)).reshape(shape)


def lies_transposed(cut: Cut) -> bool:
    """Whether the leaf's last axis runs along the cut's rows."""
    return any(stride == 1 for _, stride in cut.rows)


def _pieces(cut: Cut) -> Axis:
    return tuple(piece for axis in (*cut.layers, cut.rows, cut.columns) for piece in axis)


def whole(shape: Sequence[int]) -> View:
    """The view of an untouched leaf."""
    return tuple(((n, math.prod(shape[i + 1 :])),) if n > 1 else () for i, n in enumerate(shape))


def size(axis: Axis) -> int:
    return math.prod(n for n, _ in axis)


def flatten(axes: Iterable[Axis]) -> Axis:
    """Several axes as one, with neighbouring pieces merged where they are contiguous in the leaf."""
    merged: list[Piece] = []
    for n, stride in (piece for axis in axes for piece in axis):
        if merged and merged[-1][1] == n * stride:
            n *= merged.pop()[0]
        merged.append((n, stride))
    return tuple(merged)


def reshape(view: View, shape: Sequence[int]) -> View | None:
    """The view after a reshape, or None if a new axis would end in the middle of a transposed piece."""
    left = list(flatten(view))
    axes = []
    for wanted in shape:
        axis = []
        while wanted > 1:
            n, stride = left.pop(0)
            taken = min(n, wanted)
            if n % taken or wanted % taken:
                return None
            if taken < n:
                left.insert(0, (n // taken, stride))
            axis.append((taken, stride * n // taken))
            wanted //= taken
        axes.append(tuple(axis))
    return tuple(axes)


def _leaf_order(axis: Axis) -> list[int]:
    return sorted(range(len(axis)), key=lambda i: -axis[i][1])


def canonical(axis: Axis) -> Axis:
    """One name for all orderings of the same pieces."""
    return flatten((axis[i],) for i in _leaf_order(axis))


def to_canonical(rows: jax.Array, axis: Axis) -> jax.Array:
    """Reorders the columns of a matrix from the order of `axis` to the leaf's own."""
    return _permute_columns(rows, [n for n, _ in axis], _leaf_order(axis))


def from_canonical(rows: jax.Array, axis: Axis) -> jax.Array:
    """Undoes `to_canonical`."""
    order = _leaf_order(axis)
    return _permute_columns(rows, [axis[i][0] for i in order], [order.index(i) for i in range(len(axis))])


def _permute_columns(rows: jax.Array, sizes: list[int], order: list[int]) -> jax.Array:
    if order == sorted(order):
        return rows
    return rows.reshape(len(rows), *sizes).transpose(0, *(i + 1 for i in order)).reshape(rows.shape)
