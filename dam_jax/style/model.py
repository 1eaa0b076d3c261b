"""A style model is labels, settings and a state. A `System` is the functions that make, train and use it."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from etils import epath

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.models.weights import tensor_files
from dam_jax.style.casing import Casing
from dam_jax.style.losses import Losses
from dam_jax.style.records import DraftCache, Example, Proposer
from dam_jax.style.system_settings import TrainingSettings

_WEIGHTS_FILE = "weights.safetensors"


class Weights(NamedTuple):
    """The part of a state that gradient steps train. A system that learns nothing else can use it as its state."""

    params: dict[str, Any]  # the generator's
    critic: dict[str, Any]  # the discriminators' or classifiers' that guide it; may be empty

    @property
    def weights(self) -> "Weights":
        return self

    def with_weights(self, weights: "Weights") -> "Weights":
        return weights


class State(Protocol):
    """All that a system has learned. The training stages see only its weights."""

    @property
    def weights(self) -> Weights: ...

    def with_weights(self, weights: Weights) -> Self: ...


SettingsT = TypeVar("SettingsT", bound=TrainingSettings, covariant=True)
StateT = TypeVar("StateT", bound=State, covariant=True)
NewStateT = TypeVar("NewStateT", bound=State)


class Choices(Protocol):
    """What a model needs of `style.Settings`, which has already picked a system and filled in its schema."""

    @property
    def system_settings(self) -> Any: ...
    @property
    def picked(self) -> "System": ...
    def with_values(self, **changes: Any) -> Self: ...
    def __getattr__(self, name: str) -> Any: ...


@dataclasses.dataclass(frozen=True)
class ModelSpec(Generic[SettingsT]):
    """What is known of a model before it has any state."""

    labels: list[str]
    settings: Choices

    @property
    def system_settings(self) -> SettingsT:
        return self.settings.system_settings

    @property
    def system(self) -> "System":
        return self.settings.picked

    def label_number(self, label: str) -> int:
        return label_number(self.labels, label)

    def with_state(self, state: NewStateT) -> "StyleModel[SettingsT, NewStateT]":
        return StyleModel(self.labels, self.settings, state)


@dataclasses.dataclass(frozen=True)
class StyleModel(ModelSpec[SettingsT], Generic[SettingsT, StateT]):
    """What `load` returns and `transfer` takes. Only `labels` and `settings` are meant to be read."""

    state: StateT

    def with_weights(self, weights: Weights) -> "StyleModel[SettingsT, StateT]":
        return self.with_state(self.state.with_weights(weights))

    def with_settings(self, settings: Choices) -> "StyleModel[SettingsT, StateT]":
        return StyleModel(self.labels, settings, self.state)

    @property
    def text_form(self) -> "TextForm":
        return self.system.text_form(self)

    @property
    def writable_labels(self) -> Sequence[int]:
        return self.text_form.writable_labels or range(len(self.labels))

    @property
    def buckets(self) -> list[int]:
        """The lengths that sentences are padded to, shortest first. Longer ones are added until every pair fits."""
        form = self.text_form
        lengths = sorted(set(self.system_settings.buckets or form.default_buckets))
        while lengths[-1] < form.longest_pair:
            lengths.append(min(2 * lengths[-1], 8 * math.ceil(form.longest_pair / 8)))
        return lengths


class TextForm(NamedTuple):
    """The texts that one model can read and write."""

    lengths: Callable[[Sequence[Sequence[str]]], list[int]]  # of sentences, in the unit of the setting `buckets`
    default_buckets: Sequence[int] = (16, 24, 32)
    longest_pair: int = 0  # in the training data; a pair cannot be split, so the buckets grow to hold it
    sentences_at_once: int = 1
    casing: Casing | None = None  # None for a model that reads lower case
    style_words: Callable[[], Container[str]] = tuple  # words that are not taken for names when capitalised
    common_words: Callable[[], Callable[[str], bool] | None] = lambda: None  # a test for words that are no names
    writable_labels: Sequence[int] = ()  # empty if it can write every label


def _save_weights(state: Any, folder: epath.Path) -> None:
    tensor_files.write(state.weights._asdict(), folder / _WEIGHTS_FILE)


def _load_weights(folder: epath.Path) -> Weights:
    stored = tensor_files.read(folder / _WEIGHTS_FILE)
    return Weights(stored["params"], stored.get("critic", {}))


class Files(NamedTuple):
    """How a state is kept in a run folder. The defaults serve one that is just `Weights`."""

    save: Callable[[Any, epath.Path], None] = _save_weights
    load: Callable[[epath.Path], Any] = _load_weights
    hub_model: Callable[[Any], models.Pretrained] | None = None  # what `dam export` writes, if transformers can load it


class Pairing(NamedTuple):
    """For a system that learns from pairs. It writes whole texts, so it may move words and change punctuation."""

    augment: Callable[[StyleModel, Sequence[Example], np.random.Generator], list[Example]]
    """Data augmentation: from a domain's training pairs to the examples that are trained on."""
    distil: Callable[[StyleModel, Sequence[Sequence[Example]], DraftCache, int], list[list[Example]]] | None = None
    """Makes the pairs if they are not given: `(model, sentences by domain, drafts, seed)` gives pairs by domain."""


class System(NamedTuple):
    """One way to train a style model and to rewrite with it."""

    settings_type: type[TrainingSettings]
    """MAML and DAML apply if it extends `MetaSettings`. They need one frozen critic for all domains."""
    init: Callable[[ModelSpec, str, Sequence[Sequence[Example]], int], StyleModel]
    """`(spec, name of the pretrained model, each source domain's examples, seed)` gives an untrained model."""
    text_form: Callable[[StyleModel], TextForm]
    batch: Callable[[StyleModel, Sequence[Example], int, int, np.random.Generator, bool], Any]
    """`(model, examples, their domain's number, padded length, rng, same_shapes)` gives the losses' input.

    DAML sets `same_shapes`, because it can run the two losses as one if their inputs have the same shapes.
    """
    losses: Callable[[StyleModel], Losses]
    proposer: Callable[[StyleModel], Proposer]
    """Called once. The function that it returns rewrites one batch after another."""
    fit_shots: Callable[[StyleModel, Sequence[Example]], StyleModel] = lambda model, shots: model
    """Adds what the model learns from the target's shots without a gradient step, such as new words."""
    select: Callable[[StyleModel, Sequence[Example]], list[Example]] = lambda model, examples: list(examples)
    """The examples that are worth training on."""
    files: Files = Files()
    pairs: Pairing | None = None


def label_number(labels: list[str], label: str) -> int:
    if label not in labels:
        raise InputError(f"unknown label {label!r}; the labels are {', '.join(labels)}")
    return labels.index(label)
