"""Guards low-rank factors against catastrophic cancellation, by an orthogonal change of basis.

Take features near 1000 that a later layer centres. The large part of X cancels in XᵀD. But the correction's x·Xᵀ holds
that part squared, and its rounding error swamps the rest. For any orthogonal U, (UX)ᵀ(UD) = XᵀD, so U may be computed
from the data under `stop_gradient`. Here it holds the eigenvectors of the difference of the normalised Gram matrices
XXᵀ and DDᵀ. Each large component then lies in a row of its own, whose other factor is small.

Cancellation is measured in every step, over all of a matrix's uses together, and the eigendecomposition runs only if
there is some. The measurement and the branch still cost a copy of all factors.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels import refusals
from dam_kernels.jaxprs import tracing
from dam_kernels.jaxprs.shared_product import shared_product
from dam_kernels.low_rank.updates import Update

# The threshold on Σᵢ|xᵢ|²|dᵢ|² / |XᵀD|². Unguarded factors have about √(this ratio) times a dense gradient's error.
MAX_CANCELLATION = 100


class _Grams(NamedTuple):
    """The Gram matrices `[*layers, rank, rank]` of both factors, with zeros between rows of different terms."""

    left: jax.Array
    right: jax.Array
    terms: jax.Array  # `[*layers, rank]`
    cancels: jax.Array  # `[*layers]`


def guarded(factors: dict[int, tuple[Update, ...]]) -> dict[int, tuple[Update, ...]]:
    """The same gradients, in a basis without cancellation. One-hot factors are exact already, and stay unchanged."""
    places = [
        (leaf, i)
        for leaf, updates in factors.items()
        for i, update in enumerate(updates)
        if not any(update.kind) and update.left.shape[-3:-1] != (1, 1)
    ]
    if not places:
        return factors
    pairs = [factors[leaf][i][:2] for leaf, i in places]
    grams = [_grams(lax.stop_gradient(factors[leaf][i])) for leaf, i in places]
    is_accurate = ~refusals.anywhere(functools.reduce(jnp.logical_or, (own.cancels.any() for own in grams)))
    found = dict(zip(places, lax.cond(is_accurate, lambda pairs, _: pairs, _all_transformed, pairs, grams)))
    return {
        leaf: tuple(Update._make((*found.get((leaf, i), own[:2]), own.term)) for i, own in enumerate(updates))
        for leaf, updates in factors.items()
    }


def _rows(factor: jax.Array) -> jax.Array:
    return lax.collapse(factor, factor.ndim - 3, factor.ndim - 1)


@jax.jit
def _grams(update: Update) -> _Grams:
    terms = _rows(update.term)
    lowest = min(update.left.dtype, update.right.dtype, key=lambda dtype: dtype.itemsize)

    def gram(factor: jax.Array) -> jax.Array:
        factor, accumulator = factor.astype(lowest), jnp.promote_types(lowest, jnp.float32)
        return jnp.where(terms == terms.mT, shared_product(factor, factor, 1, None, accumulator, factor.ndim - 2), 0)

    left, right = gram(_rows(update.left)), gram(_rows(update.right))
    each, whole = jnp.trace(left * right, axis1=-2, axis2=-1), jnp.sum(left * right, (-2, -1))
    return _Grams(left, right, terms[..., 0], each > MAX_CANCELLATION * whole)


def _all_transformed(pairs: list[tuple[jax.Array, ...]], grams: list[_Grams]) -> list[tuple[jax.Array, ...]]:
    return list(map(_pair_transformed, pairs, grams))


@jax.jit
def _pair_transformed(pair: tuple[jax.Array, ...], grams: _Grams) -> tuple[jax.Array, ...]:
    basis = _eigenbasis(grams)
    return tuple(_times(basis, factor) for factor in pair)


def _eigenbasis(grams: _Grams) -> jax.Array:
    def normalised(gram: jax.Array) -> jax.Array:
        return gram / jnp.trace(gram, axis1=-2, axis2=-1)[..., None, None]

    # The difference keeps X's large directions apart from D's. Its eigenvalues lie within ±1, so the shift keeps the
    # terms apart too, and sorts the eigenvectors by term.
    eye, cancels = jnp.eye(grams.left.shape[-1], dtype=grams.left.dtype), grams.cancels[..., None, None]
    shift = 3 * (grams.terms - grams.terms.min(-1, keepdims=True))[..., None] * eye
    _, vectors = jnp.linalg.eigh(jnp.where(cancels, normalised(grams.left) - normalised(grams.right), 0) + shift)
    places = jnp.argsort(jnp.argsort(grams.terms, stable=True), stable=True)
    return jnp.where(cancels, jnp.take_along_axis(vectors.mT, places[..., None], -2), eye)


def _times(basis: jax.Array, factor: jax.Array) -> jax.Array:
    rows = tracing.upcast(_rows(factor))
    transformed = jnp.matmul(basis.astype(rows.dtype), rows, precision=lax.Precision.HIGHEST)
    return transformed.astype(factor.dtype).reshape(factor.shape)
