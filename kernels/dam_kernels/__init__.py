"""Array maths behind dam-jax. Imports only JAX. All but `sparse_counts` is internal to `dam_jax`."""

__all__: list[str] = []
