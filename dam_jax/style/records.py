"""What passes between a system and the code around it: examples in, and outcomes out."""

import difflib
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit

TARGET = -1  # the target's number among the domains; the sources count from 0
_FEW_WORDS = 5

Change = tuple[int, int, int, int]  # the start and end of an old span, and of the new span that replaces it


class Example(NamedTuple):
    words: list[str]  # as `data.text.words.keys` spells them
    label: int  # in training its own, in rewriting the wanted one
    # A system that learns from pairs has the wanted label in training too, and also gets these two.
    target: Sequence[str] = ()  # the words to write
    own_label: int | None = None  # in rewriting, only where the user has said what it is
    keepable: Container[str] | None = None  # the unigrams and bigrams that are common enough to store; None for all
    # The original texts, from which a cased model takes its words.
    text: str = ""
    target_text: str = ""


class DraftKey(NamedTuple):
    text: str
    to: str  # the wanted label
    attempt: int


class DraftCache(Protocol):
    """The drafts that a run has so far. They are stored, so that a resumed run need not generate them again."""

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


Proposer = Callable[[Sequence[Example]], list[Outcome]]


def unscored(edits_of: Callable[[Sequence[Example]], list[list[Edit]]]) -> Proposer:
    """The proposer of a system that gives edits without scores. An example with no usable edit has failed."""

    def outcome(example: Example, edits: list[Edit]) -> Outcome:
        is_usable = edits and not is_truncated(example.words, words.edited(example.words, edits))
        return Outcome("rewritten", [Proposal(edits)]) if is_usable else Outcome("failed")

    return lambda examples: list(map(outcome, examples, edits_of(examples)))


def is_truncated(source: Sequence[str], rewrite: Sequence[str]) -> bool:
    """Whether a rewrite lost over half of its source and over five words, as when a decoder stops early."""
    return 2 * len(rewrite) < len(source) and len(source) - len(rewrite) > _FEW_WORDS


def changes(before: Sequence[Hashable], after: Sequence[Hashable]) -> list[Change]:
    """The spans in which two sequences differ, in order."""
    opcodes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [(first, end, new_first, new_end) for kind, first, end, new_first, new_end in opcodes if kind != "equal"]


def keepable(examples: Sequence[Example]) -> Container[str] | None:
    """The examples' `keepable` features, which they all share."""
    return examples[0].keepable if examples else None


def other_labels(labels: np.ndarray, label_count: int, rng: np.random.Generator) -> np.ndarray:
    """For each label, one of the others at random."""
    return (labels + rng.integers(1, label_count, len(labels), np.int32)) % label_count
