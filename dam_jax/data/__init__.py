"""Reading corpora and drawing from them. Imports no JAX. See docs/data.md."""

from dam_jax.data.columns import Columns
from dam_jax.data.corpora import Corpus

__all__ = ["Columns", "Corpus"]
