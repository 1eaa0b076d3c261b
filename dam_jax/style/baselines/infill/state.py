"""The infill system's settings, what it learns, and the files that hold it."""

import dataclasses
from typing import ClassVar

import pydantic
from etils import epath

from dam_jax.style import seq2seq
from dam_jax.style.classifiers import markers
from dam_jax.style.classifiers import reranker as rerankers
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.model import StyleModel


class InfillSettings(seq2seq.Seq2SeqSettings):
    FIXED: ClassVar[tuple[str, ...]] = ("reranker",)

    reranker: str | None = None  # a BERT's name, or "none"; None takes the default where the model has subwords
    gumbel: bool = False  # an ablation of loss = "paper"; it is refused here, since ignoring it would mislead

    @pydantic.field_validator("gumbel")
    @classmethod
    def _is_off(cls, gumbel: bool) -> bool:
        if gumbel:
            raise ValueError('it needs loss = "paper"')
        return gumbel


@dataclasses.dataclass(frozen=True)
class InfillState(seq2seq.BackboneState):
    markers: Markers
    reranker: rerankers.Reranker | None


Model = StyleModel[InfillSettings, InfillState]


def save(state: InfillState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    markers.save(state.markers, run)
    rerankers.save_in_run(state.reranker, run)


def load(run: epath.Path) -> InfillState:
    return InfillState(seq2seq.load_backbone(run), markers.load(run), rerankers.load_from_run(run))
