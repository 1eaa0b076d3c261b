"""All that a style run has learned, and its files."""

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from dam_jax import models
from dam_jax.data import domains, sampling
from dam_jax.errors import InputError
from dam_jax.models import tensor_files
from dam_jax.style import reranker as rerankers
from dam_jax.style import vocabulary
from dam_jax.style.markers import Markers
from dam_jax.style.settings import Settings
from dam_jax.training import configs, runs

KIND = "style"
BACKBONES = ("t5", "bart")
_BACKBONE, _MARKERS, _CRITIC, _SOURCES = "model", "markers.json", "discriminator.safetensors", "sources.json"
_RERANKER = "reranker"
_SOURCE_TEXTS = 3000


class StyleModel(NamedTuple):
    """What `load` returns and `transfer` takes. Only `labels` and `settings` are meant to be read."""

    labels: list[str]
    settings: Settings
    backbone: Any  # a `models.Pretrained`, or for a comparison system a `vocabulary.WordModel`
    critic: dict[str, Any]  # the discriminator: trained in stage 1, then frozen; may be empty
    markers: Markers | None = None
    source_texts: Mapping[str, list[str]] = MappingProxyType({})  # for D-Acc's judge, by the domain's fingerprint
    reranker: rerankers.Reranker | None = None

    def label_number(self, label: str) -> int:
        return label_number(self.labels, label)

    @property
    def has_subwords(self) -> bool:
        """False for a vocabulary of bytes, like the tiny models'."""
        return self.backbone.config.vocab_size > 1000

    @property
    def buckets(self) -> list[int]:
        """Padded lengths in tokens."""
        return sorted(set(self.settings.buckets or ((16, 24, 32) if self.has_subwords else (128,))))


def label_number(labels: list[str], label: str) -> int:
    if label not in labels:
        raise InputError(f"unknown label {label!r}; the labels are {', '.join(labels)}")
    return labels.index(label)


def sample_sources(corpora: Sequence[Sequence[domains.Row]]) -> dict[str, list[str]]:
    return {
        domains.fingerprint(rows): [rows[i].text for i in sampling.draw_shots(rows, _SOURCE_TEXTS // len(corpora), 0)]
        for rows in corpora
    }


def save(model: StyleModel, folder: epath.Path) -> None:
    (models if model.settings.system == "t5" else vocabulary).save(model.backbone, folder / _BACKBONE)
    if model.critic:
        tensor_files.write(model.critic, folder / _CRITIC)
    if model.markers:
        table = dict(zip(model.markers.rows, model.markers.weights.round(5).tolist()))
        (folder / _MARKERS).write_text(json.dumps(table))
    if model.reranker and model.reranker.head:
        rerankers.save(model.reranker, folder / _RERANKER)
    if model.source_texts:
        (folder / _SOURCES).write_text(json.dumps(model.source_texts))


def describe(folder: epath.PathLike) -> tuple[runs.Run, Settings]:
    """A finished style run's record and settings, without its weights."""
    run = runs.read_finished(epath.Path(folder), KIND)
    return run, configs.checked(Settings, run.settings, folder)


def load(run: epath.PathLike) -> StyleModel:
    """Opens a finished run folder. It needs no network, and runs no code from the folder."""
    folder = epath.Path(run)
    record, settings = describe(folder)
    if not (folder / _BACKBONE).is_dir():
        raise InputError(f"{folder} is damaged: its {_BACKBONE} folder is missing")
    is_t5, place = settings.system == "t5", folder / _BACKBONE
    try:
        backbone = models.load(str(place), kinds=BACKBONES) if is_t5 else vocabulary.load(place)
        model = StyleModel(record.labels, settings, backbone, {})
        if (folder / _SOURCES).exists():
            model = model._replace(source_texts=json.loads((folder / _SOURCES).read_bytes()))
        if (folder / _RERANKER).exists():
            model = model._replace(reranker=rerankers.load(folder / _RERANKER))
        if settings.loss == "paper" or not is_t5:
            return model._replace(critic=tensor_files.read(folder / _CRITIC))
        table = json.loads((folder / _MARKERS).read_bytes())
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged: {error}") from error
    return model._replace(markers=Markers({name: i for i, name in enumerate(table)}, np.array(list(table.values()))))
