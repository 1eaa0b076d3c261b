"""The settings and the state of the rewriter on distilled pairs, and the files that store the state."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import pydantic
from etils import epath
from pydantic import PositiveFloat, PositiveInt

from dam_jax.data.disk import stored
from dam_jax.style import casing as casings
from dam_jax.style import seq2seq
from dam_jax.style.classifiers import markers
from dam_jax.style.classifiers import reranker as rerankers
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.model import StyleModel
from dam_jax.style.rewriter.distillation.teacher import for_this_machine
from dam_jax.style.rewriter.student import PairSettings
from dam_jax.training import machine

_SCALE_FILE = "margins.json"
# A few thousand pairs cannot teach the opposite of every complaint. t5-small guesses, and this model often knows it.
_LARGE_STUDENT, _LARGE_STUDENTS_BYTES = "google/flan-t5-base", 16 * 2**30
_PAIRS_PER_SENTENCE = 1.25
_MIN_STEP_LIMIT = 120  # a few pairs get several epochs


class DistillationSettings(PairSettings):
    FIXED: ClassVar[tuple[str, ...]] = ("reranker",)

    reranker: str | None = None  # a BERT's name, or "none"; None takes the default where the model has subwords
    # `resolution` fills in these two for the machine, so every run that had a teacher records it.
    teacher: str | None = None
    drafts: PositiveInt | None = None  # the budget for the sources together, and again for the shots
    styles: tuple[tuple[str, str], ...] = ()  # labels, each with its description for the teacher's prompt

    @pydantic.field_validator("styles", mode="before")
    @classmethod
    def _from_a_table(cls, styles: Any) -> Any:
        return tuple(sorted(styles.items())) if isinstance(styles, Mapping) else styles

    def default_model(self, preset: str) -> str | None:
        has_room = machine.device_memory() >= _LARGE_STUDENTS_BYTES
        return _LARGE_STUDENT if preset == "cpu" and has_room else super().default_model(preset)

    @classmethod
    def for_this_machine(cls) -> Mapping[str, Any]:
        return for_this_machine()

    def max_steps(self, rows: int) -> int:
        """About one epoch. That has most pairs in both directions, and after it the validation loss rises."""
        pairs = int(_PAIRS_PER_SENTENCE * min(rows, self.drafts or rows))
        return min(super().max_steps(pairs), max(pairs // self.batch_size, _MIN_STEP_LIMIT))


@dataclasses.dataclass(frozen=True)
class DistillationState(seq2seq.BackboneState):
    markers: Markers
    reranker: rerankers.Reranker | None
    clear_margin: float  # the raw margin of a sentence that clearly has its style, by which margins are divided
    casing: casings.Casing | None


Model = StyleModel[DistillationSettings, DistillationState]


def save(state: DistillationState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    markers.save(state.markers, run)
    rerankers.save_in_run(state.reranker, run)
    (run / _SCALE_FILE).write_text(json.dumps({"clear": state.clear_margin}))
    casings.save(state.casing, run)


def load(run: epath.Path) -> DistillationState:
    clear_margin = stored.validated(run / _SCALE_FILE, dict[str, PositiveFloat])["clear"]
    classifiers = markers.load(run), rerankers.load_from_run(run)
    return DistillationState(seq2seq.load_backbone(run), *classifiers, clear_margin, casings.load(run))
