"""Exact second-order meta-gradients for any JAX loss. Needs JAX alone. See docs/guides/meta.md."""

from dam_jax.meta.checking import check
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.targets import current_target, target
from dam_jax.meta.implicit import Residuals, implicit_maml
from dam_jax.meta.inspection import explain
from dam_jax.meta.learners import Learner, RunInfo, learner
from dam_jax.meta.objectives import Info, adapt, daml, maml
from dam_jax.meta.partitions import partition
from dam_jax.meta.tasks import value_and_grad
from dam_jax.meta.timing import benchmark, estimate
from dam_kernels.fallbacks import FallbackWarning

__all__ = [
    "FallbackWarning",
    "Fit",
    "Info",
    "Learner",
    "Residuals",
    "RunInfo",
    "adapt",
    "benchmark",
    "check",
    "current_target",
    "daml",
    "estimate",
    "explain",
    "implicit_maml",
    "learner",
    "maml",
    "partition",
    "target",
    "value_and_grad",
]
