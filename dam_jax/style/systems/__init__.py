"""The ways to train and use a style model, by the name that the `loss` setting gives them."""

from dam_jax.style.systems import infill, paper
from dam_jax.style.systems.interface import System

SYSTEMS: dict[str, System] = {"infill": infill.SYSTEM, "paper": paper.SYSTEM}

__all__ = ["SYSTEMS", "System"]
