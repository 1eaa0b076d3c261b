"""The ways to train and use a style model: T5 with either of its losses, and the five that it is compared with."""

from dam_jax.style.settings import Settings
from dam_jax.style.systems import catgen, controlgen, crossalign, dast, fgim, infill, paper
from dam_jax.style.systems.interface import System

SYSTEMS: dict[str, System] = {
    "infill": infill.SYSTEM,
    "paper": paper.SYSTEM,
    "crossalign": crossalign.SYSTEM,
    "controlgen": controlgen.SYSTEM,
    "dast": dast.SYSTEM,
    "catgen": catgen.SYSTEM,
    "fgim": fgim.SYSTEM,
}

__all__ = ["SYSTEMS", "System", "of"]


def of(settings: Settings) -> System:
    return SYSTEMS[settings.loss if settings.system == "t5" else settings.system]
