"""Reads corpora, and samples batches and tasks from them. It imports no JAX. See docs/reference/data.md."""

from dam_jax.data.corpora import Corpus
from dam_jax.data.rows.columns import Columns

__all__ = ["Columns", "Corpus"]
