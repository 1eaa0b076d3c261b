"""Reading corpora and drawing from them. Imports no JAX."""

__all__: list[str] = []
