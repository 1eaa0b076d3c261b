"""Few-shot text style transfer with DAML-ATM. See docs/style.md."""

from dam_jax.style.evaluation import evaluate, score
from dam_jax.style.model import StyleModel, load
from dam_jax.style.rewriting import transfer
from dam_jax.style.settings import Settings
from dam_jax.style.workflows import adapt, train

__all__ = ["Settings", "StyleModel", "adapt", "evaluate", "load", "score", "train", "transfer"]
