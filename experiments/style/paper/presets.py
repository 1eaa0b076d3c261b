"""How large a cell is on each kind of machine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dam_jax import style
from dam_jax.style import systems
from experiments.style.paper.cells import Cell


class Preset(NamedTuple):
    backbones: Mapping[str, str]
    changes: Mapping[str, Any]  # to every cell's settings
    seconds: float | None = None  # of gradient steps, for each row. None leaves the steps to the settings
    test_rows: int | None = None  # in a cell without `all_rows`
    drafts: Mapping[str, int] = {}  # by target, for the sources and again for the shots; else the machine's default
    adapt_epochs: int | None = None  # None: as `dam style adapt` chooses
    judges: tuple[str | None, str | None] = (None, None)  # the encoder and the language model


_TINY = {"pretrain_steps": 2, "meta_steps": 2, "batch_size": 4, "buckets": (24,), "tasks": 2, "beams": 2}
_TINY |= {"vocabulary": 32, "embedding": 8, "hidden": 8, "style_width": 4, "filters": 4, "layers": 1}
_CPU_DRAFTS = {"yelp": 3000, "amazon": 1000, "imdb": 1000, "yahoo": 1000}  # a thousand take one core seven minutes
_PAPER = Preset({"t5": "t5-base", "bart": "facebook/bart-base"}, {"preset": "paper"}, adapt_epochs=50)
_TRIAL = {**_PAPER.changes, "pretrain_steps": 2, "meta_steps": 2, "adapt_steps": 2, "drafts": 64}

PRESETS = {
    "cpu": Preset({"t5": "t5-small", "bart": "facebook/bart-base"}, {}, seconds=300, test_rows=300, drafts=_CPU_DRAFTS),
    "paper": _PAPER,
    # The same model and batches, for two steps a stage: it shows that a machine can run the preset above.
    "paper-trial": Preset(_PAPER.backbones, _TRIAL, test_rows=16),
    # Its models have random weights, and could learn nothing from a teacher.
    "tiny": Preset(
        {"t5": "t5-tiny", "bart": "bart-tiny"},
        _TINY | {"loss": "infill"},
        test_rows=4,
        adapt_epochs=1,
        judges=("tfidf", "none"),
    ),
}


def settings(cell: Cell, preset: Preset) -> style.Settings:
    """The rewriter is the default one, where the product's own paper preset would pick the loss as written."""
    drafts = {"drafts": preset.drafts[cell.target]} if preset.drafts else {}
    for_any_system = {"loss": systems.FOR_SENTENCES, **drafts, **preset.changes, **cell.changes}
    picked_by = "system" if "system" in for_any_system else "loss"
    read = style.Settings(**{picked_by: for_any_system[picked_by]}).read_values()
    return style.Settings(**{name: value for name, value in for_any_system.items() if name in read})
