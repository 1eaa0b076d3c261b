"""What a style system provides to the training stages and the commands."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from etils import epath

from dam_jax import models
from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.models.weights import tensor_files
from dam_jax.style.casing import Casing
from dam_jax.style.losses import Losses
from dam_jax.style.model import ModelSpec, State, StyleModel, Weights
from dam_jax.style.system_settings import TrainingSettings

TARGET = -1  # the target's number among the domains; the sources count from 0
_FEW_WORDS = 5
_WEIGHTS_FILE = "weights.safetensors"

SettingsT = TypeVar("SettingsT", bound=TrainingSettings)
StateT = TypeVar("StateT", bound=State)


class Example(NamedTuple):
    words: list[str]  # as `data.text.words.keys` spells them
    label: int  # in training its own, in rewriting the wanted one
    # A system that learns from pairs trains on the wanted label too. It also gets these two.
    target: Sequence[str] = ()  # the words to write
    own_label: int | None = None
    keepable: Container[str] | None = None  # the words and word pairs that a table may keep; None for any
    # And these, from which a model that reads capitals takes its words.
    text: str = ""
    target_text: str = ""


class DraftKey(NamedTuple):
    text: str
    to: str  # the wanted label
    attempt: int


class DraftBook(Protocol):
    """The drafts that a run has so far. They outlast it if it is stopped."""

    def __contains__(self, key: DraftKey) -> bool: ...
    def __getitem__(self, key: DraftKey) -> str: ...
    def add(self, drafts: Mapping[DraftKey, str]) -> None: ...


Status = Literal["rewritten", "already", "no_style", "failed"]


class Proposal(NamedTuple):
    edits: list[Edit]
    score: float | None = None  # from 0 to 1


class Outcome(NamedTuple):
    status: Status
    proposals: Sequence[Proposal] = ()  # best first


Rewriter = Callable[[Sequence[Example]], list[list[Edit]]]
Proposer = Callable[[Sequence[Example]], list[Outcome]]


class Schedule(NamedTuple):
    group: int = 4  # the most sentences that stay together on a device, and so share a domain, in a plain step
    adapt_epochs: int = 4
    least_adapt_steps: int = 10
    most_adapt_steps: int = 200
    averages: bool = False  # whether a stage ends with a mean of its recent weights
    # From the rows and the settings, the most steps of stage 1 and of adapting, unless they were set. Where there is
    # such a function, held-out pairs may end those stages sooner, and the three numbers above are not read.
    most_steps: Callable[[int, Any], int] | None = None

    def adapt_steps(self, shots: int, batch_size: int) -> int:
        by_epochs = math.ceil(self.adapt_epochs * shots / batch_size)
        return min(max(by_epochs, self.least_adapt_steps), self.most_adapt_steps)


def _save_weights(state: Any, folder: epath.Path) -> None:
    tensor_files.write(state.weights._asdict(), folder / _WEIGHTS_FILE)


def _load_weights(folder: epath.Path) -> Any:
    stored = tensor_files.read(folder / _WEIGHTS_FILE)
    return Weights(stored["params"], stored.get("critic", {}))


class System(NamedTuple, Generic[SettingsT, StateT]):
    """One way to train a style model and to rewrite with it, as functions of its own settings and state."""

    init: Callable[[ModelSpec[SettingsT], str, Sequence[Sequence[Example]], int], StyleModel[SettingsT, StateT]]
    """`(spec, name of the pretrained model, each source domain's examples, seed)` gives an untrained model."""
    fit_shots: Callable[[StyleModel[SettingsT, StateT], Sequence[Example]], StyleModel[SettingsT, StateT]]
    """Adds what the model learns from the target's shots without a gradient step, such as new words."""
    lengths: Callable[[StyleModel[SettingsT, StateT], Sequence[Sequence[str]]], list[int]]
    """The lengths of sentences, in the units of the setting `buckets`."""
    select: Callable[[StyleModel[SettingsT, StateT], Sequence[Example]], list[Example]]
    """The examples that are worth training on."""
    batch: Callable[[StyleModel[SettingsT, StateT], Sequence[Example], int, int, np.random.Generator, bool], Any]
    """`(model, examples, their domain's number, padded length, rng, same_shapes)` gives the losses' input.

    DAML sets `same_shapes`, because it can run the two losses as one if their inputs have the same shapes.
    """
    losses: Callable[[StyleModel[SettingsT, StateT]], Losses]
    rewriter: Callable[[StyleModel[SettingsT, StateT]], Rewriter] | None = None
    """Called once. The function that it returns gives each example's edits, for one batch after another."""
    proposer: Callable[[StyleModel[SettingsT, StateT]], Proposer] | None = None
    """In place of `rewriter`, for a system that scores its rewrites and knows when none is needed."""
    schedule: Schedule = Schedule()
    meta_learns: bool = True
    """Whether MAML and DAML apply. They need one frozen critic for all domains, and settings with `MetaSettings`."""
    settings_type: type[TrainingSettings] = TrainingSettings
    save: Callable[[StateT, epath.Path], None] = _save_weights
    """Writes the state into the run folder. The default serves a state that is just `Weights`."""
    load: Callable[[epath.Path], StateT] = _load_weights
    default_buckets: Callable[[StyleModel[SettingsT, StateT]], Sequence[int]] = lambda model: (16, 24, 32)
    hub_model: Callable[[StateT], models.Pretrained] | None = None
    """What `dam export` writes, if transformers has a class for it."""
    family: str | None = None
    """A name that several systems share as the setting `system`. The setting `loss` then picks among them."""
    learns_from_pairs: bool = False
    """Whether its examples have a `target`. It then writes whole texts, and may move words and change punctuation."""
    min_score: float = 0.0
    """The default of `--min-score`."""
    writable_labels: Callable[[StyleModel[SettingsT, StateT]], Sequence[int]] = lambda model: range(len(model.labels))
    sentences_at_once: Callable[[StyleModel[SettingsT, StateT]], int] = lambda model: 1
    longest_pair: Callable[[StyleModel[SettingsT, StateT]], int] = lambda model: 0
    """Of those that it was given, in the units of `buckets`. A pair cannot be cut, so the buckets grow to hold it."""
    style_words: Callable[[StyleModel[SettingsT, StateT]], Container[str]] = lambda model: ()
    """Words that clearly carry a style, and so are not taken for names where they have a capital."""
    casing: Callable[[StyleModel[SettingsT, StateT]], Casing | None] = lambda model: None
    """None for a model that reads lower case. Any other gets its examples' words as they were written."""
    make_pairs: (
        Callable[[StyleModel[SettingsT, StateT], Sequence[Sequence[Example]], DraftBook, int], list[list[Example]]]
        | None
    ) = None
    """`(model, some domains' examples, the drafts so far, seed)` gives pairs for each domain.

    A system that has it is given labelled sentences, and trains on the pairs that it makes of them.
    """
    lessons: Callable[[StyleModel[SettingsT, StateT], Sequence[Example], np.random.Generator], list[Example]] = (
        lambda model, pairs, rng: list(pairs)
    )
    """What is trained on in place of a domain's pairs, once some have been held out."""
    for_this_machine: Callable[[], Mapping[str, Any]] = dict
    """Values for the settings that are None. A run records them, and keeps them on any machine."""


def proposer_of(model: StyleModel) -> Proposer:
    """A system without one has failed wherever it has no edit."""
    if model.system.proposer:
        return model.system.proposer(model)
    assert model.system.rewriter, "a system needs a rewriter or a proposer"
    rewriter = model.system.rewriter(model)

    def outcome(example: Example, edits: list[Edit]) -> Outcome:
        is_usable = edits and not breaks_off(example.words, words.edited(example.words, edits))
        return Outcome("rewritten", [Proposal(edits)]) if is_usable else Outcome("failed")

    return lambda examples: list(map(outcome, examples, rewriter(examples)))


def breaks_off(source: Sequence[str], rewrite: Sequence[str]) -> bool:
    """Whether most of a sentence of some length is gone, as when a decoder stops early."""
    return 2 * len(rewrite) < len(source) and len(source) - len(rewrite) > _FEW_WORDS


def keepable(examples: Sequence[Example]) -> Container[str] | None:
    """The examples of one call all have the same."""
    return examples[0].keepable if examples else None


def other_labels(labels: np.ndarray, label_count: int, rng: np.random.Generator) -> np.ndarray:
    """For each label, one of the others at random."""
    return (labels + rng.integers(1, label_count, len(labels), np.int32)) % label_count
