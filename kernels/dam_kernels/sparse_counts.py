"""Sketches of a clients × vocabulary count matrix, computed from its non-zeros alone.

Each client's non-zeros lie in zero-padded blocks of `BLOCK`. So memory is proportional to the non-zeros however unequal
the clients are, and a sum over a client is a dense sum within blocks followed by a small segment sum across them.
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
    """Packs a clients × vocabulary matrix of counts, given as a SciPy CSR matrix without duplicates holds it.

    Args:
        values: Its `data`.
        columns: Its `indices`.
        starts: Its `indptr`.
        blocks: Pads to a fixed shape, so that one compilation serves many matrices.

    Returns:
        The counts, for the sketches below.

    >>> from_csr([3, 4, 1], [0, 2, 1], [0, 2, 3]).clients
    2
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
    """The KYC paper's sketch: how surprising each word's count is, S = normalise(−n·log p − (N − n)·log(1 − p)).

    That is n·a + N·b with a = log(1 − p) − log p and b = −log(1 − p), so the words that a client lacks need no work.

    Args:
        counts: Each client's count n of each word. N is its total.
        rates: Each word's background frequency p, strictly between 0 and 1.

    Returns:
        A unit vector for each client, or of zeros for a client with no word.

    >>> counts = from_csr([3, 4], [0, 2], [0, 2])
    >>> int(dense(saliency(counts, jnp.array([0.01, 0.3, 0.69]))).argmax())  # the rare word stands out
    0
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
    """The sketch normalise(n · idf).

    Args:
        counts: Each client's count n of each word.
        idf: Each word's inverse document frequency.

    Returns:
        As `saliency` does.

    >>> counts = from_csr([3, 4], [0, 2], [0, 2])
    >>> [round(value, 2) for value in dense(tf_idf(counts, jnp.ones(3)))[0].tolist()]
    [0.6, 0.0, 0.8]
    """
    shares = counts.values * _inverse(_row_sums(counts, counts.values))[counts.owners, None]
    return _unit_rows(counts, shares * _at(idf, counts), len(idf))


@partial(jax.jit, static_argnums=1)
def binary(counts: Counts, vocabulary: int) -> Sketches:
    """The sketch normalise(n > 0), which says only whether a client uses each word.

    Args:
        counts: Each client's count n of each word.
        vocabulary: The number of words.

    Returns:
        As `saliency` does.

    >>> counts = from_csr([3, 4], [0, 2], [0, 2])
    >>> [round(value, 2) for value in dense(binary(counts, 3))[0].tolist()]
    [0.71, 0.0, 0.71]
    """
    return _unit_rows(counts, (counts.values > 0).astype(counts.values.dtype), vocabulary)


@jax.jit
def project(sketches: Sketches, matrix: jax.Array) -> jax.Array:
    """Multiplies sketches by a matrix, without materialising them.

    Args:
        sketches: Of any number of clients.
        matrix: `[vocabulary, width]`.

    Returns:
        `[clients, width]`.

    >>> counts = from_csr([3, 4], [0, 2], [0, 2])
    >>> project(binary(counts, 3), jnp.ones((3, 5))).shape
    (1, 5)
    """
    own = sketches.own
    size = max(1, _GATHERED // (BLOCK * matrix.shape[1]))
    blocks = lax.map(lambda block: block[0] @ matrix[block[1]], (own.values, own.words), batch_size=size)
    rows = jax.ops.segment_sum(blocks, own.owners, own.clients, indices_are_sorted=True)
    return rows + sketches.scale[:, None] * (sketches.shared @ matrix)


def dense(sketches: Sketches) -> jax.Array:
    """Materialises the sketches, for inspecting a few clients.

    Args:
        sketches: What `saliency`, `tf_idf` or `binary` returned.

    Returns:
        `[clients, vocabulary]`.

    >>> counts = from_csr([3, 4], [0, 2], [0, 2])
    >>> dense(binary(counts, 3)).shape
    (1, 3)
    """
    own = sketches.own
    return (sketches.scale[:, None] * sketches.shared).at[own.owners[:, None], own.words].add(own.values)
