"""Sketches of a clients × vocabulary count matrix, computed from its non-zeros alone.

A client's non-zeros lie in blocks of `BLOCK`, padded with zeros. So memory follows the non-zeros however unequal
the clients are, and a sum over a client is a dense sum within blocks and then a small one across them.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

__all__ = ["Counts", "Sketches", "binary", "dense", "from_csr", "project", "saliency", "tf_idf"]

BLOCK = 64
_GATHERED = 2**24  # numbers that `project` holds at once


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counts:
    """A word occurs at most once in a client's blocks, padding aside."""

    words: jax.Array  # [blocks, BLOCK], columns
    values: jax.Array  # [blocks, BLOCK]
    owners: jax.Array  # [blocks], rows, in order
    clients: int = field(metadata={"static": True})


class Sketches(NamedTuple):
    """Client c's sketch is its row of `own`, plus `scale[c]` times the vector `shared`."""

    own: Counts
    scale: jax.Array  # [clients]
    shared: jax.Array  # [vocabulary]


def from_csr(values: ArrayLike, columns: ArrayLike, starts: ArrayLike, blocks: int | None = None) -> Counts:
    """From the `data`, `indices` and `indptr` of a SciPy CSR matrix without duplicates.

    `blocks` pads to a fixed shape, so that one compilation serves many matrices.
    """
    needed = int((-(-np.diff(np.asarray(starts)) // BLOCK)).sum())
    if blocks is not None and blocks < needed:
        raise ValueError(f"the matrix needs {needed} blocks, not {blocks}")
    return _pack(jnp.asarray(values), jnp.asarray(columns), jnp.asarray(starts), needed if blocks is None else blocks)


@partial(jax.jit, static_argnums=3)
def _pack(values: jax.Array, columns: jax.Array, starts: jax.Array, blocks: int) -> Counts:
    clients, sizes = len(starts) - 1, -(-jnp.diff(starts) // BLOCK)
    owners = jnp.repeat(jnp.arange(clients), sizes, total_repeat_length=blocks)
    first = starts[owners] + (jnp.arange(blocks) - (sizes.cumsum() - sizes)[owners]) * BLOCK
    at = first[:, None] + jnp.arange(BLOCK)
    real = at < starts[owners + 1, None]
    words, found = (jnp.where(real, x.at[at].get(mode="clip") if len(x) else 0, 0) for x in (columns, values))
    return Counts(words, found.astype(jnp.result_type(float)), owners, clients)


def _row_sums(counts: Counts, values: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(values.sum(1), counts.owners, counts.clients, indices_are_sorted=True)


def _at(vector: jax.Array, counts: Counts) -> jax.Array:
    return jnp.asarray(vector).at[counts.words].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _inverse(x: jax.Array) -> jax.Array:
    """Zero for zero, so that a client with no known word gets a sketch of zeros."""
    return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), 0)


def _unit_rows(counts: Counts, values: jax.Array, vocabulary: int) -> Sketches:
    own = values * _inverse(jnp.sqrt(_row_sums(counts, values**2)))[counts.owners, None]
    return Sketches(replace(counts, values=own), jnp.zeros(counts.clients, own.dtype), jnp.zeros(vocabulary, own.dtype))


@jax.jit
def saliency(counts: Counts, rates: jax.Array) -> Sketches:
    """S = normalise(−n·log p − (N − n)·log(1 − p)), for background `rates` p strictly between 0 and 1.

    That is n·a + N·b with a = log(1 − p) − log p and b = −log(1 − p), so the words that a client lacks need no work.
    """
    b = -jnp.log1p(-rates)
    total = _row_sums(counts, counts.values)
    # S does not depend on N, and dividing by it first keeps the squares of huge counts finite.
    own = counts.values * _inverse(total)[counts.owners, None] * _at(-b - jnp.log(rates), counts)
    squares = _row_sums(counts, own * (own + 2 * _at(b, counts))) + b @ b
    scale = jnp.where(total > 0, lax.rsqrt(squares), 0)
    return Sketches(replace(counts, values=own * scale[counts.owners, None]), scale, b)


@jax.jit
def tf_idf(counts: Counts, idf: jax.Array) -> Sketches:
    """normalise(n · idf)."""
    shares = counts.values * _inverse(_row_sums(counts, counts.values))[counts.owners, None]
    return _unit_rows(counts, shares * _at(idf, counts), len(idf))


@partial(jax.jit, static_argnums=1)
def binary(counts: Counts, vocabulary: int) -> Sketches:
    """normalise(n > 0)."""
    return _unit_rows(counts, (counts.values > 0).astype(counts.values.dtype), vocabulary)


@jax.jit
def project(sketches: Sketches, matrix: jax.Array) -> jax.Array:
    """Sketches times a `[vocabulary, width]` matrix."""
    own = sketches.own
    size = max(1, _GATHERED // (BLOCK * matrix.shape[1]))
    blocks = lax.map(lambda block: block[0] @ matrix[block[1]], (own.values, own.words), batch_size=size)
    rows = jax.ops.segment_sum(blocks, own.owners, own.clients, indices_are_sorted=True)
    return rows + sketches.scale[:, None] * (sketches.shared @ matrix)


def dense(sketches: Sketches) -> jax.Array:
    """The whole `[clients, vocabulary]` matrix, for looking at a few clients."""
    own = sketches.own
    return (sketches.scale[:, None] * sketches.shared).at[own.owners[:, None], own.words].add(own.values)
