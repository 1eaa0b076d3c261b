"""Exact second-order meta-gradients for any JAX loss. Needs JAX alone. See docs/meta.md."""

from dam_jax.meta.objectives import Info, adapt, daml, explain, maml
from dam_jax.meta.tasks import value_and_grad

__all__ = ["Info", "adapt", "daml", "explain", "maml", "value_and_grad"]
