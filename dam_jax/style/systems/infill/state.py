"""The infill system's settings, what it learns, and the files that hold it."""

import json
from typing import ClassVar, NamedTuple

import numpy as np
import pydantic
from etils import epath

from dam_jax import models
from dam_jax.style.model import StyleModel, Weights
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.infill import reranker as rerankers
from dam_jax.style.systems.infill.markers import Markers

_MARKERS_FILE, _RERANKER_FOLDER = "markers.json", "reranker"


class InfillSettings(seq2seq.Seq2SeqSettings):
    FIXED: ClassVar[tuple[str, ...]] = ("reranker",)

    reranker: str | None = None  # a BERT's name, or "none"; None takes the default where the model has subwords
    gumbel: bool = False  # the other loss's ablation: were it only ignored, its result would mislead

    @pydantic.field_validator("gumbel")
    @classmethod
    def _is_off(cls, gumbel: bool) -> bool:
        if gumbel:
            raise ValueError('it needs loss = "paper"')
        return gumbel


class InfillState(NamedTuple):
    backbone: models.Pretrained
    markers: Markers
    reranker: rerankers.Reranker | None

    @property
    def weights(self) -> Weights:
        return Weights(self.backbone.params, critic={})

    def with_weights(self, weights: Weights) -> "InfillState":
        return self._replace(backbone=self.backbone._replace(params=weights.params))


Model = StyleModel[InfillSettings, InfillState]


def save(state: InfillState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    weights_by_feature = dict(zip(state.markers.rows, state.markers.weights.round(5).tolist()))
    (run / _MARKERS_FILE).write_text(json.dumps(weights_by_feature))
    if state.reranker and state.reranker.head:
        rerankers.save(state.reranker, run / _RERANKER_FOLDER)


def load(run: epath.Path) -> InfillState:
    backbone = seq2seq.load_backbone(run)
    weights_by_feature = dict(json.loads((run / _MARKERS_FILE).read_bytes()))
    rows = {feature: row for row, feature in enumerate(weights_by_feature)}
    reranker = rerankers.load(run / _RERANKER_FOLDER) if (run / _RERANKER_FOLDER).exists() else None
    return InfillState(backbone, Markers(rows, np.array(list(weights_by_feature.values()))), reranker)
