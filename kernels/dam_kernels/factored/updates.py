"""Gradients of a matrix kept as two thin factors, and products with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels.shared_product import shared_product


class Update(NamedTuple):
    """The matrix leftᵀ·right, or one such matrix per scanned layer.

    A factor is `[*layers, blocks, rows, width]`, and its rank is blocks × rows. The two stay apart because
    XLA would copy a factor that was reshaped on its way from one scan to the next. An integer
    factor has width 1, and stands for one-hot rows.
    """

    left: jax.Array
    right: jax.Array
    first_reader: jax.Array  # of width 1: losses before this number do not see the row

    @property
    def kind(self) -> tuple[bool, bool]:
        return is_one_hot(self.left), is_one_hot(self.right)

    def transposed(self) -> "Update":
        return self._replace(left=self.right, right=self.left)


class Arithmetic(NamedTuple):
    """How the thin products are computed."""

    operands: Any
    accumulator: Any
    precision: Any

    def dot(self, rows: jax.Array, factor: jax.Array, axis: int) -> jax.Array:
        rows, factor = rows.astype(self.operands), factor.astype(self.operands)
        return shared_product(rows, factor, axis, self.precision, self.accumulator)


def is_one_hot(factor: jax.Array) -> bool:
    return jnp.issubdtype(factor.dtype, jnp.integer)


def join(updates: Sequence[Update]) -> tuple[Update, ...]:
    """The same sum in as few updates as possible: one of each kind."""

    def concatenate(*factors: jax.Array) -> jax.Array:
        if len(factors) == 1:
            return factors[0]
        widest = max((factor.dtype for factor in factors), key=lambda dtype: dtype.itemsize)
        flat = [lax.collapse(factor.astype(widest), -3, -1) for factor in factors]
        return jnp.expand_dims(jnp.concatenate(flat, -2), -3)

    kinds = sorted({update.kind for update in updates})
    return tuple(jax.tree.map(concatenate, *(u for u in updates if u.kind == kind)) for kind in kinds)


def reserve(update: Update, count: int) -> Update:
    """`update`, followed by zeros to hold `count` of its size in all. A scan's carry cannot grow."""

    def pad(factor: jax.Array) -> jax.Array:
        return jnp.pad(factor, [(0, 0)] * (factor.ndim - 3) + [(0, (count - 1) * factor.shape[-3]), (0, 0), (0, 0)])

    return jax.tree.map(pad, update)


def write(reserved: Update, update: Update, slot: jax.Array) -> Update:
    """Fills one of the places that `reserve` made."""
    return jax.tree.map(
        lambda room, factor: lax.dynamic_update_slice_in_dim(room, factor, slot * factor.shape[-3], room.ndim - 3),
        reserved,
        update,
    )


def subtract(result: jax.Array, rows: jax.Array, update: Update, rate: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """result − rate · (rows·leftᵀ)·right, without forming leftᵀ·right. `rows` may be one-hot, and `rate` per rank."""
    overlap = _overlap(rows, update.left, arithmetic).astype(result.dtype) * -rate
    if is_one_hot(update.right):
        return result.at[:, update.right.ravel()].add(overlap, mode="promise_in_bounds")
    return result + arithmetic.dot(overlap, update.right, 0)


def _overlap(rows: jax.Array, factor: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """rows·factorᵀ."""
    if is_one_hot(rows) and is_one_hot(factor):
        return rows == factor.ravel()
    if is_one_hot(rows):
        return lax.collapse(factor, 0, 2)[:, rows.ravel()].T
    if is_one_hot(factor):
        return rows[:, factor.ravel()]
    return arithmetic.dot(rows, factor, 1)
