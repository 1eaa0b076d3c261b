"""Exact, fast meta-gradients (`dam_jax.meta`) and few-shot style transfer (`dam_jax.style`)."""

__all__: list[str] = []
