"""The table of style systems. docs/architecture.md says how to add one."""

from dam_jax.style import seq2seq
from dam_jax.style.baselines import catgen, controlgen, crossalign, dast, fgim, infill, paper
from dam_jax.style.records import System
from dam_jax.style.rewriter import given_pairs, made_pairs

__all__ = ["SYSTEMS", "System"]

SYSTEMS: dict[str, System] = {
    "infill": infill.SYSTEM,
    "pairs": given_pairs.SYSTEM,
    "made-pairs": made_pairs.SYSTEM,
    "paper": paper.SYSTEM,
    "crossalign": crossalign.SYSTEM,
    "controlgen": controlgen.SYSTEM,
    "dast": dast.SYSTEM,
    "catgen": catgen.SYSTEM,
    "fgim": fgim.SYSTEM,
}

DEFAULT_FAMILY = seq2seq.FAMILY
DEFAULT_LOSSES = {"cpu": "infill", "paper": "paper"}  # by preset
FOR_PAIRS, FOR_SENTENCES = "pairs", "made-pairs"  # the losses that `train` picks for such data


def names() -> list[str]:
    """What the setting `system` may be."""
    return list(dict.fromkeys(system.family or name for name, system in SYSTEMS.items()))


def members(family: str) -> list[str]:
    """What the setting `loss` may then be. A system that stands alone has none."""
    return [name for name, system in SYSTEMS.items() if system.family == family]


def find(system: str, loss: str | None) -> System:
    return SYSTEMS[system] if system in SYSTEMS else SYSTEMS[str(loss)]
