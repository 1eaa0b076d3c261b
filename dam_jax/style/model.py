"""A style model: its labels, its settings, and the state that its system has learned."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

from dam_jax.errors import InputError
from dam_jax.style.system_settings import TrainingSettings

if TYPE_CHECKING:  # both import the systems, which import this module
    from dam_jax.style.records import System
    from dam_jax.style.settings import Settings


class Weights(NamedTuple):
    """The part of a state that gradient steps train. A system that learns nothing else can use it as its state."""

    params: dict[str, Any]  # of the network that writes
    critic: dict[str, Any]  # of the discriminators or classifiers that guide it; may be empty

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


@dataclasses.dataclass(frozen=True)
class ModelSpec(Generic[SettingsT]):
    """What is known of a model before it has any state."""

    labels: list[str]
    settings: "Settings"

    @property
    def system_settings(self) -> SettingsT:
        return self.settings.system_settings

    @property
    def system(self) -> "System":
        return self.settings.find_system()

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

    def with_settings(self, settings: "Settings") -> "StyleModel[SettingsT, StateT]":
        return StyleModel(self.labels, settings, self.state)

    @property
    def buckets(self) -> list[int]:
        """The lengths that sentences are padded to, shortest first. The last is doubled until every pair fits."""
        lengths = sorted(set(self.system_settings.buckets or self.system.default_buckets(self)))
        while lengths[-1] < (longest := self.system.longest_pair(self)):
            lengths.append(min(2 * lengths[-1], 8 * math.ceil(longest / 8)))
        return lengths


def label_number(labels: list[str], label: str) -> int:
    if label not in labels:
        raise InputError(f"unknown label {label!r}; the labels are {', '.join(labels)}")
    return labels.index(label)
