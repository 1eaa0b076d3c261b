"""All that a KYC run has learned, and its files."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax
from etils import epath

from dam_jax.data.disk import stored
from dam_jax.kyc import backbones, heads, tasks
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.tasks.interface import Estimator, Task, WordLookup
from dam_jax.kyc.vocabulary import Vocabulary
from dam_jax.models.weights import hashing, model_files, tensor_files
from dam_jax.runs import manifest, storage, upgrade
from dam_jax.training import configs

KIND = "kyc"
_BACKBONE, _HEADS, _VOCABULARY = "model", "heads.safetensors", "vocabulary.json"


class Origin(NamedTuple):
    folder: epath.Path
    record: manifest.Run


class KycModel(NamedTuple):
    """What `load` returns. Only `task`, `labels`, `clients` and `settings` are meant to be read."""

    task: str
    labels: list[str]
    clients: list[str]  # those it was trained on
    settings: Settings
    vocabulary: Vocabulary
    backbone: backbones.Backbone
    weights: Params  # the heads', by name
    scale: dict[str, Any]  # a frozen encoder's feature means ("centre") and standard deviations ("spread"), or empty
    estimator: Estimator  # what the counts head fitted in closed form; may be empty
    origin: Origin | None = None  # once it has been stored

    @property
    def task_definition(self) -> Task:
        return tasks.find(self.task, is_pretrained=self.backbone.tokenizer is not None)

    @property
    def predicts_words(self) -> bool:
        """Whether the classes are the backbone's own tokens, and not labels."""
        return self.task_definition.labels is None

    @property
    def word_lookup(self) -> WordLookup | None:
        return self.task_definition.adaptation.word_lookup if self.head().reads == "counts" else None

    @property
    def reads_any_word(self) -> bool:
        """Whether a sketch's words are split into the backbone's tokens, and so need not be in the vocabulary."""
        return self.head().reads == "counts" and self.task_definition.adaptation.retokenize is not None

    @property
    def shared_embedding(self) -> Any:
        """For `layers.tied`: None where the heads have their own output kernels."""
        tied = self.task_definition.encoder.tied_output
        return self.backbone.params["embedding"] if tied and tied.stays_tied else None

    def head(self, name: str | None = None) -> heads.Head:
        """The head with this name, by default the one in the settings."""
        return heads.get(name or self.settings.head, self.task_definition.adaptation.correction)

    def learned(self) -> dict[str, Any]:
        return {"weights": self.weights, "scale": self.scale, "estimator": self.estimator}

    def fingerprint(self) -> str:
        """A hash of all that a client's digest depends on. Runs and databases store it, so it must never change."""
        vocabulary = dataclasses.asdict(self.vocabulary)
        if self.vocabulary.word_rule == 1:
            del vocabulary["word_rule"]
        settings = dataclasses.asdict(self.settings)
        # These settings act only through the learned weights.
        for name in ("trunk_slowdown", "unigram_share", "held_out_share", "least_word_rows", "text_prefix"):
            del settings[name]
        described = json.dumps([self.task, settings, vocabulary])
        return hashing.fingerprint([bytearray(described.encode()), self.learned(), self.backbone.params])


def save(model: KycModel, folder: epath.Path) -> None:
    model.task_definition.encoder.save(model.backbone, folder / _BACKBONE)
    tensor_files.write(model.learned(), folder / _HEADS)
    (folder / _VOCABULARY).write_text(json.dumps(dataclasses.asdict(model.vocabulary)))


def load(run: epath.PathLike) -> KycModel:
    """Opens a finished run. It needs no network, and runs no code from the folder.

    Args:
        run: The folder that `train` wrote.

    Returns:
        The model, for `register`, `predict` and `evaluate`.

    Raises:
        InputError: If the folder is not a finished KYC run, or is damaged.

    >>> load(kyc_run).labels
    ['down', 'up']
    """
    folder = epath.Path(run)
    record = manifest.read_finished(folder, KIND)
    task, settings = record.system, configs.checked(Settings, upgrade.upgrade(record).settings, folder)
    with manifest.opening(folder, record):
        if not (folder / _BACKBONE).is_dir():
            raise ValueError(f"its {_BACKBONE} folder is missing")
        is_pretrained = (folder / _BACKBONE / model_files.TOKENIZER).exists()
        backbone = tasks.find(task, is_pretrained).encoder.load(folder / _BACKBONE, settings)
        learned: dict[str, Any] = {"scale": {}, "estimator": {}} | tensor_files.read(folder / _HEADS)
        vocabulary = stored.validated(folder / _VOCABULARY, Vocabulary)
        model = KycModel(task, record.labels, list(record.data["clients"]), settings, vocabulary, backbone, **learned)
    params, weights = jax.device_put((backbone.params, model.weights))
    return model._replace(
        backbone=backbone._replace(params=params),
        weights=weights,
        origin=Origin(folder.resolve() if storage.is_local(folder) else folder, record),
    )
