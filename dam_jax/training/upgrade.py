"""What a run that an earlier release stored means today."""

from collections.abc import Mapping
from typing import Any, Protocol

from etils import epath

from dam_jax.training import training_text

# By the kind of run: each setting that an older record lacks, with the value that such a run was trained with.
# These are facts about the past, so they stay as they are when a default changes.
_UNRECORDED: dict[str, dict[str, Any]] = {
    "style": {
        "system": "t5",
        "preset": "cpu",
        "strategy": "daml",
        "precision": "highest",
        "checkpoint_seconds": 300,
        "reconstruction": True,
        "discriminator": True,
        "pretrained": True,
        "reranker": None,
        "gumbel": False,
    },
    "kyc": {"weight_penalty": None, "checkpoint_seconds": 300, "trunk_slowdown": None, "unigram_share": 0.0}
    | {"held_out_share": 0.0, "least_word_rows": 1, "text_prefix": False},
}
# Rules made the pairs before a teacher did. These were their settings, and these are the teacher's.
_OF_RULES, _OF_A_TEACHER = ("filler", "proofreader", "own_drafts"), ("teacher", "styles", "drafts")
_FROZEN_ROWS = {"classify": 8000}  # by task, the most that a frozen trunk read before format 8


class Record(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def system(self) -> str: ...
    @property
    def settings(self) -> Mapping[str, Any]: ...
    @property
    def stages(self) -> Mapping[str, int]: ...
    @property
    def data(self) -> Mapping[str, Any]: ...
    @property
    def version(self) -> int: ...
    @property
    def first_version(self) -> int | None: ...


def settings(stored: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """A record's settings, with those that did not yet exist. The record is left alone: other runs hold its hash."""
    dropped = _OF_RULES + _OF_A_TEACHER if "filler" in stored else ()
    return _UNRECORDED.get(kind, {}) | {name: value for name, value in stored.items() if name not in dropped}


def left_open(record: Record) -> tuple[str, ...]:
    """The settings that a run may go on with at any value, since it began before they meant anything."""
    return _OF_A_TEACHER if "filler" in record.settings else ()


def first_version(record: Record) -> int:
    return record.first_version or record.version


def begun_with(record: Record) -> dict[str, Any]:
    """What a run from before format 8 goes on with. A run that is adapted from it gets today's defaults instead."""
    if first_version(record) >= 8:
        return {}
    stated, found = record.settings, dict[str, Any](held_out_share=0.0, least_word_rows=1)
    if record.kind == "style":
        return found
    is_capped = record.system in _FROZEN_ROWS and not (stated.get("fine_tune") or "parent" in record.data)
    if is_capped:
        each = max(2, _FROZEN_ROWS[record.system] // max(1, len(record.data.get("clients", ()))))
        found["rows_per_client"] = stated.get("rows_per_client") or each
    return found | {"text_prefix": False, "folds": stated.get("folds")}


def stages(record: Record, planned: Mapping[str, int]) -> dict[str, int]:
    """Its steps in the stages that are `planned` today. Before format 8, a KYC run held out other numbers of folds."""
    if first_version(record) >= 8 or record.kind == "style":
        return dict(record.stages)
    return {name: record.stages.get(name, steps) for name, steps in planned.items()}


def move_training_text(run: epath.Path) -> None:
    """For a run that is about to be written in format 8. Until then, such files lay beside its record."""
    pairs = run / training_text.PAIRS
    rounds = [f"{pairs.name}/{path.name}" for path in pairs.iterdir()] if pairs.is_dir() else []
    for name in (training_text.SAMPLES, training_text.SOURCES, *rounds):
        if (run / name).exists():
            (moved := training_text.folder(run) / name).parent.mkdir(exist_ok=True)
            (run / name).replace(moved)
    if pairs.exists():
        pairs.rmtree()
