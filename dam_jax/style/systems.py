"""The table of style systems. docs/contributing.md says how to add one."""

from dam_jax.style import rewriter
from dam_jax.style.baselines import catgen, controlgen, crossalign, dast, fgim, infill, paper
from dam_jax.style.model import System

__all__ = ["SYSTEMS", "System"]

SYSTEMS: dict[str, System] = {
    "infill": infill.SYSTEM,
    "pairs": rewriter.FROM_GIVEN_PAIRS,
    "made-pairs": rewriter.FROM_DISTILLED_PAIRS,
    "paper": paper.SYSTEM,
    "crossalign": crossalign.SYSTEM,
    "controlgen": controlgen.SYSTEM,
    "dast": dast.SYSTEM,
    "catgen": catgen.SYSTEM,
    "fgim": fgim.SYSTEM,
}

# These share one value of the setting `system`, and the setting `loss` picks among them.
FAMILY, LOSSES = "t5", ("infill", "pairs", "made-pairs", "paper")
DEFAULT_LOSSES = {"cpu": "infill", "paper": "paper"}  # by preset, until `train` has seen the data
FOR_PAIRS, FOR_SENTENCES = "pairs", "made-pairs"  # the losses that it then picks


def names() -> list[str]:
    """What the setting `system` may be."""
    return [FAMILY, *(name for name in SYSTEMS if name not in LOSSES)]
