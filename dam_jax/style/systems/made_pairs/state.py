"""The settings of the system that makes its own pairs, what it learns, and the files that hold it."""

import json
from typing import ClassVar, NamedTuple

from etils import epath
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax import models
from dam_jax.data import stored
from dam_jax.style.model import StyleModel, Weights
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.infill import markers
from dam_jax.style.systems.infill import reranker as rerankers
from dam_jax.style.systems.infill.markers import Markers
from dam_jax.style.systems.pairs.state import PairSettings

_SCALE_FILE = "margins.json"


class MadePairSettings(PairSettings):
    FIXED: ClassVar[tuple[str, ...]] = ("reranker",)

    reranker: str | None = None  # a BERT's name, or "none"; None takes the default where the model has subwords
    proofreader: str | None = None  # a GPT-2's name, or "none"; likewise
    filler: str | None = None  # the T5 or BART, never trained, that drafts the first pairs; None likewise
    drafts: PositiveInt = 3000  # the most sentences that it rewrites for a stage, of all domains together
    own_drafts: NonNegativeInt = 500  # and the most that the model itself does, once it has been trained


class MadePairState(NamedTuple):
    backbone: models.Pretrained
    markers: Markers
    reranker: rerankers.Reranker | None
    clear_margin: float  # that of a sentence which clearly has its style: the reranker's, or else the markers'

    @property
    def weights(self) -> Weights:
        return Weights(self.backbone.params, critic={})

    def with_weights(self, weights: Weights) -> "MadePairState":
        return self._replace(backbone=self.backbone._replace(params=weights.params))


Model = StyleModel[MadePairSettings, MadePairState]


def save(state: MadePairState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    markers.save(state.markers, run)
    rerankers.save_in_run(state.reranker, run)
    (run / _SCALE_FILE).write_text(json.dumps({"clear": state.clear_margin}))


def load(run: epath.Path) -> MadePairState:
    clear_margin = stored.validated(run / _SCALE_FILE, dict[str, PositiveFloat])["clear"]
    return MadePairState(seq2seq.load_backbone(run), markers.load(run), rerankers.load_from_run(run), clear_margin)
