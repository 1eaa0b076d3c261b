"""The pair system's settings, what it learns, and the files that hold it."""

import json
from typing import NamedTuple

from etils import epath
from pydantic import PositiveFloat

from dam_jax import models
from dam_jax.data.disk import stored
from dam_jax.style import casing as casings
from dam_jax.style import seq2seq
from dam_jax.style.classifiers import markers
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.model import StyleModel, Weights

_SEEN_FILE = "pairs.json"


class PairSettings(seq2seq.Seq2SeqSettings):
    learning_rate: PositiveFloat = 5e-4


class SeenPairs(NamedTuple):
    """What the training pairs were like."""

    wanted_labels: list[int]  # those that some pair led to
    sentences: int  # the most that a usual text had
    longest: int = 0  # in tokens
    words_lost: int | None = None  # the most of its source's that a usual rewrite lacked; older runs did not count


class PairState(NamedTuple):
    backbone: models.Pretrained
    markers: Markers  # they tell whether a rewrite has reached the wanted style
    seen: SeenPairs
    casing: casings.Casing | None

    @property
    def weights(self) -> Weights:
        return Weights(self.backbone.params, critic={})

    def with_weights(self, weights: Weights) -> "PairState":
        return self._replace(backbone=self.backbone._replace(params=weights.params))


Model = StyleModel[PairSettings, PairState]


def save(state: PairState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    markers.save(state.markers, run)
    (run / _SEEN_FILE).write_text(json.dumps(state.seen._asdict()))
    casings.save(state.casing, run)


def load(run: epath.Path) -> PairState:
    seen = stored.validated(run / _SEEN_FILE, SeenPairs)
    return PairState(seq2seq.load_backbone(run), markers.load(run), seen, casings.load(run))
