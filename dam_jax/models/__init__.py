"""Models in Flax Linen, their weights, and decoding."""

from dam_jax.models.pretrained import Pretrained, load, save
from dam_jax.models.t5 import T5, T5Config

__all__ = ["T5", "Pretrained", "T5Config", "load", "save"]
