"""Array maths behind dam-jax. Imports only JAX. Internal: programs should call `dam_jax.meta`."""

__all__: list[str] = []
