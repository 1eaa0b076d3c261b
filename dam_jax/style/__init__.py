"""Rewrites sentences in another style, learning a new domain from a few of its sentences.

`train` learns from source domains, `adapt` fits the result to a target domain, and `transfer` rewrites text with it.
The pure loss functions are in `dam_jax.style.losses`.
"""

from dam_jax.style.model import StyleModel
from dam_jax.style.rewriting import Rewrite, rewrites, transfer
from dam_jax.style.run_folder import load
from dam_jax.style.scoring.evaluation import evaluate, score
from dam_jax.style.settings import Settings
from dam_jax.style.workflows import adapt, train

__all__ = ["Rewrite", "Settings", "StyleModel", "adapt", "evaluate", "load", "rewrites", "score", "train", "transfer"]
