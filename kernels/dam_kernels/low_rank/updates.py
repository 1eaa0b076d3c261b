"""A matrix's gradients as pairs of low-rank factors, and the matmuls that apply them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels.jaxprs import tracing
from dam_kernels.jaxprs.shared_product import shared_gradient, shared_product


class Update(NamedTuple):
    """The matrix leftᵀ·right, or one such matrix per scanned layer.

    A factor is `[*layers, blocks, rows, width]`, and its rank is blocks × rows. The two stay apart because
    XLA would copy a factor that was reshaped on its way from one scan to the next. An integer
    factor has width 1, and stands for one-hot rows.
    """

    left: jax.Array
    right: jax.Array
    term: jax.Array  # of width 1: which gradient each row belongs to, counted from 1; a row of term 0 is ignored

    @property
    def kind(self) -> tuple[bool, bool]:
        return is_one_hot(self.left), is_one_hot(self.right)

    def transposed(self) -> "Update":
        return self._replace(left=self.right, right=self.left)


class Coefficients(NamedTuple):
    """A weight is `scale` · shared + Σₜ `terms[t − 1]` · gradientₜ."""

    scale: jax.Array | None  # None stands for 1
    terms: jax.Array


class Arithmetic(NamedTuple):
    """The dtypes and the precision of the matmuls with low-rank factors."""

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


def join_entries(entries: Sequence[dict[int, Sequence[Update]]]) -> dict[int, tuple[Update, ...]]:
    """`join`, for each leaf."""
    return {leaf: join([update for entry in entries for update in entry[leaf]]) for leaf in entries[0]}


def reserve(types: Any, count: int) -> Any:
    """Zeros with room for `count` updates of each of these abstract types."""

    def room(factor: Any) -> jax.Array:
        *layers, blocks, rows, width = factor.shape
        return tracing.zeros(factor.update(shape=(*layers, count * blocks, rows, width)))

    return jax.tree.map(room, types)


def write(reserved: Any, update: Any, slot: jax.Array) -> Any:
    """Fills one of the places that `reserve` made."""
    return jax.tree.map(
        lambda room, factor: lax.dynamic_update_slice_in_dim(room, factor, slot * factor.shape[-3], room.ndim - 3),
        reserved,
        update,
    )


def add(result: jax.Array, rows: jax.Array, update: Update, terms: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """result + (rows·leftᵀ · coefficients)·right, without materialising leftᵀ·right. `rows` may be one-hot."""
    coefficients = _of_each_row(terms, update).ravel().astype(result.dtype)
    overlap = _overlap(rows, update.left, arithmetic).astype(result.dtype) * coefficients
    if is_one_hot(update.right):
        return result.at[:, update.right.ravel()].add(overlap, mode="promise_in_bounds")
    return result + arithmetic.dot(overlap, update.right, 0)


def _of_each_row(terms: jax.Array, update: Update) -> jax.Array:
    return jnp.pad(terms, (1, 0)).at[update.term].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _exact(dtype: Any) -> Arithmetic:
    """Full precision, for matmuls that replace elementwise sums over a dense gradient, which no accelerator rounds."""
    accumulator = jnp.promote_types(dtype, jnp.float32)
    return Arithmetic(accumulator, accumulator, lax.Precision.HIGHEST)


def _for_each_layer(function: Callable[..., jax.Array], update: Update, *others: Any) -> jax.Array:
    for _ in range(update.left.ndim - 3):
        function = jax.vmap(function)
    return function(update, *others)


def squared_norm(updates: Sequence[Update], term: int, dtype: Any) -> jax.Array:
    """The squared Frobenius norm of one term's gradient: |XᵀD|² is the sum of (X Xᵀ) * (D Dᵀ)."""
    arithmetic = _exact(dtype)

    def inner_product(first: Update, second: Update) -> jax.Array:
        left, right = (_overlap(lax.collapse(a, 0, 2), b, arithmetic) for a, b in zip(first[:2], second[:2]))
        of_this_term = (first.term.reshape(-1, 1) == term) & (second.term.ravel() == term)
        return jnp.sum(left.astype(arithmetic.accumulator) * right, where=of_this_term)

    products = [_for_each_layer(inner_product, first, second).sum() for first in updates for second in updates]
    return sum(products, jnp.zeros((), arithmetic.accumulator))


def added_to(matrices: jax.Array, update: Update, terms: jax.Array) -> jax.Array:
    """`[*layers, rows, columns]` plus leftᵀ · coefficients · right."""
    if is_one_hot(update.right):
        return added_to(matrices.mT, update.transposed(), terms).mT

    def added(update: Update, matrix: jax.Array) -> jax.Array:
        right = (update.right * _of_each_row(terms, update)).astype(matrix.dtype)
        if is_one_hot(update.left):
            return matrix.at[update.left.ravel()].add(lax.collapse(right, 0, 2), mode="promise_in_bounds")
        return matrix + shared_gradient(update.left, right).astype(matrix.dtype)

    return _for_each_layer(added, update, matrices)


def _overlap(rows: jax.Array, factor: jax.Array, arithmetic: Arithmetic) -> jax.Array:
    """rows·factorᵀ."""
    if is_one_hot(rows) and is_one_hot(factor):
        return rows == factor.ravel()
    if is_one_hot(rows):
        return lax.collapse(factor, 0, 2)[:, rows.ravel()].T
    if is_one_hot(factor):
        return rows[:, factor.ravel()]
    return arithmetic.dot(rows, factor, 1)
