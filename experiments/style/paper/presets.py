"""How large a cell is on each kind of machine."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dam_jax import style
from experiments.style.paper.cells import Cell


class Preset(NamedTuple):
    backbones: Mapping[str, str]
    changes: Mapping[str, Any]  # to every cell's settings
    share: float = 1  # of the steps, in a cell without `all_steps`
    test_rows: int | None = None  # in a cell without `all_rows`
    adapt_epochs: int | None = None  # None: as `dam style adapt` chooses
    judges: tuple[str | None, str | None] = (None, None)  # the encoder and the language model


_SIZES = ("pretrain_steps", "meta_steps")  # the settings of which a cell gets a share
_TINY = {"pretrain_steps": 2, "meta_steps": 2, "batch_size": 4, "buckets": (24,), "tasks": 2, "beams": 2}
_TINY |= {"vocabulary": 32, "embedding": 8, "hidden": 8, "style_width": 4, "filters": 4, "layers": 1}
_PAPER = Preset({"t5": "t5-base", "bart": "facebook/bart-base"}, {"preset": "paper"}, adapt_epochs=50)
_TRIAL = {**_PAPER.changes, "pretrain_steps": 2, "meta_steps": 2, "adapt_steps": 2}

PRESETS = {
    "cpu": Preset({"t5": "t5-small", "bart": "facebook/bart-base"}, {}, share=0.25, test_rows=300),
    "paper": _PAPER,
    # The same model and batches, for two steps a stage: it shows that a machine can run the preset above.
    "paper-trial": Preset(_PAPER.backbones, _TRIAL, test_rows=16),
    "tiny": Preset({"t5": "t5-tiny", "bart": "bart-tiny"}, _TINY, 1, 4, 1, ("tfidf", "none")),
}


def settings(cell: Cell, preset: Preset) -> style.Settings:
    # The product's own paper preset also picks the loss as written, which here is a row of its own.
    for_any_system = {"loss": "infill", **cell.changes, **preset.changes}
    read = style.Settings(**cell.changes).read_values()
    whole = style.Settings(**{name: value for name, value in for_any_system.items() if name in read})
    sizes = {name: getattr(whole, name) for name in _SIZES if name in read}
    return dataclasses.replace(whole, **{name: math.ceil(_share(cell, preset) * size) for name, size in sizes.items()})


def adapt_steps(cell: Cell, preset: Preset, shots: int) -> int:
    own = settings(cell, preset)
    if own.adapt_steps is not None:
        return own.adapt_steps
    if preset.adapt_epochs:
        return math.ceil(preset.adapt_epochs * shots / own.batch_size)
    schedule = own.system_settings.SCHEDULE
    steps = math.ceil(_share(cell, preset) * schedule.adapt_steps(shots, own.batch_size))
    return max(steps, schedule.least_adapt_steps)


def _share(cell: Cell, preset: Preset) -> float:
    return 1 if cell.all_steps else preset.share
