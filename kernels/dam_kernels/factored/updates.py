"""Gradients of a matrix kept as two thin factors, and products with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Update(NamedTuple):
    """The matrix leftᵀ·right, or one such matrix per scanned layer.

    A factor is `[*layers, rank, width]`. An integer factor is `[*layers, rank, 1]` and stands for one-hot rows.
    """

    left: jax.Array
    right: jax.Array

    @property
    def kind(self) -> tuple[bool, bool]:
        return is_one_hot(self.left), is_one_hot(self.right)

    @property
    def rank(self) -> int:
        return self.left.shape[-2]

    def transposed(self) -> "Update":
        return Update(self.right, self.left)


class Arithmetic(NamedTuple):
    """How the thin products are computed."""

    operands: Any
    accumulator: Any
    precision: Any

    def dot(self, a: jax.Array, b: jax.Array, axes: tuple[int, int]) -> jax.Array:
        numbers = (((axes[0],), (axes[1],)), ((), ()))
        a, b = a.astype(self.operands), b.astype(self.operands)
        return lax.dot_general(a, b, numbers, self.precision, self.accumulator)


def is_one_hot(factor: jax.Array) -> bool:
    return jnp.issubdtype(factor.dtype, jnp.integer)


def join(updates: Sequence[Update]) -> tuple[Update, ...]:
    """The same sum in as few updates as possible: one of each kind."""

    def concatenate(*factors: jax.Array) -> jax.Array:
        widest = max((factor.dtype for factor in factors), key=lambda dtype: dtype.itemsize)
        return lax.concatenate([factor.astype(widest) for factor in factors], factors[0].ndim - 2)

    kinds = sorted({update.kind for update in updates})
    return tuple(jax.tree.map(concatenate, *(u for u in updates if u.kind == kind)) for kind in kinds)


def reserve(update: Update, count: int) -> Update:
    """`update`, followed by zeros to hold `count` of its size in all. A scan's carry cannot grow."""

    def pad(factor: jax.Array) -> jax.Array:
        return jnp.pad(factor, [(0, 0)] * (factor.ndim - 2) + [(0, (count - 1) * update.rank), (0, 0)])

    return jax.tree.map(pad, update)


def write(reserved: Update, update: Update, slot: jax.Array) -> Update:
    """Fills one of the places that `reserve` made."""
    return jax.tree.map(
        lambda room, factor: lax.dynamic_update_slice_in_dim(room, factor, slot * update.rank, room.ndim - 2),
        reserved,
        update,
    )


def subtract(result: jax.Array, rows: jax.Array, update: Update, rate: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """result − rate · (rows·leftᵀ)·right, without forming leftᵀ·right. `rows` may be one-hot too."""
    overlap = _overlap(rows, update.left, arithmetic).astype(result.dtype) * -jnp.asarray(rate, result.dtype)
    if is_one_hot(update.right):
        return result.at[:, update.right[:, 0]].add(overlap, mode="promise_in_bounds")
    return result + arithmetic.dot(overlap, update.right, (1, 0))


def _overlap(a: jax.Array, b: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """a·bᵀ."""
    if is_one_hot(a) and is_one_hot(b):
        return a == b.T
    if is_one_hot(a):
        return b[:, a[:, 0]].T
    if is_one_hot(b):
        return a[:, b[:, 0]]
    return arithmetic.dot(a, b, (1, 1))
