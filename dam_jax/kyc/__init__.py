"""One model that fits each client from a sketch of its word counts. See docs/kyc.md."""

from dam_jax.data.counting import Sketch, sketch
from dam_jax.kyc.evaluation import evaluate
from dam_jax.kyc.inference import Client, predict, register
from dam_jax.kyc.model import KycModel, load
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.workflows import train

__all__ = ["Client", "KycModel", "Settings", "Sketch", "evaluate", "load", "predict", "register", "sketch", "train"]
