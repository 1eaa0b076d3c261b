"""What a task provides to training, prediction and the service."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from dam_jax.data.rows.checking import Document
from dam_jax.kyc import word_tables
from dam_jax.kyc.backbones import Backbone, TokenizedText
from dam_jax.kyc.heads import NO_CORRECTION, Correction
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.vocabulary import Vocabulary, WordCounts

Prediction = dict[str, Any]  # as JSON shows it
Estimator = dict[str, np.ndarray]  # what a task fits to virtual clients without gradient steps


class TiedOutput(NamedTuple):
    """For a trunk whose "embedding" is the kernel of the heads' output layer too."""

    init: Callable[[Backbone, Vocabulary], Params]  # the rest of the plain head
    stays_tied: bool = False  # or else the heads get a copy of their own, once the trunk is trained


class Encoder(NamedTuple):
    """How a task makes, stores and feeds its trunk."""

    default_model: Callable[[bool], str]  # given whether the trunk will be trained
    create: Callable[[str, Settings, Vocabulary, int], Backbone]  # (model's name, settings, vocabulary, seed)
    save: Callable[[Backbone, epath.Path], None]
    load: Callable[[epath.Path, Settings], Backbone]
    tokenize: Callable[[Backbone, Vocabulary, str], TokenizedText]
    tied_output: TiedOutput | None = None
    # From (model's name, settings, labels), the trunk and output layer of a model that was fine-tuned for those labels.
    load_fine_tuned: Callable[[str, Settings, Sequence[str]], tuple[Backbone, Params] | None] = lambda *_: None
    sizes: Collection[str] = ()  # the names of the models that it makes from nothing


class WordLookup(NamedTuple):
    """What a correction is told of each single unit. The defaults are those of a word's own count and case."""

    table: Callable[[Backbone, WordCounts], word_tables.WordTable] = lambda backbone, counts: word_tables.build(counts)
    features: Callable[[word_tables.WordTable, Vocabulary, Sequence[str], int], np.ndarray] = word_tables.word_features


class Adaptation(NamedTuple):
    """What the counts head does for a task."""

    correction: Correction = NO_CORRECTION
    # From a client's counts, the array that the correction digests.
    client_features: Callable[[Vocabulary, Estimator, WordCounts], np.ndarray] = lambda *_: np.zeros(1)
    # From each virtual client's counts, its label shares, and the number of the rows that it was drawn from.
    fit_estimator: Callable[[Sequence[WordCounts], np.ndarray, Sequence[int]], Estimator] | None = None
    # Where those two read counts of the trunk's tokens, and not of the vocabulary's words.
    retokenize: Callable[[Backbone, WordCounts], WordCounts] | None = None
    word_lookup: WordLookup | None = None  # gives the correction its `word_features`
    varies_class_priors: bool = False  # whether virtual clients get other label shares than their real one's
    varies_case: bool = False  # whether some virtual clients write in lower, upper or title case
    # From the correction's params as it has learned them and as they started, those to choose among, by name.
    candidates: Callable[[Params], dict[str, Params]] = lambda learned: {"learned": learned}
    # How many times more a sketch tells of a new client than of a held-out one, whose text the trunk has learned.
    slope_ratio: float = 1.0
    mixes_unigrams: bool = False  # whether the correction obeys the setting `unigram_share`


class Task(NamedTuple):
    encoder: Encoder
    defaults: Mapping[str, Any]  # for the settings that are None

    # Learning from rows
    is_usable: Callable[[Document], bool]  # others are left out
    has_answer: Callable[[Document], bool]  # a file with a row that lacks one is refused
    needs: str  # ends that message, "...; it needs ___"
    labels: Callable[[Sequence[Document]], list[str]] | None  # None where the classes are the trunk's own tokens
    targets: Callable[[list[str], Vocabulary, Document, TokenizedText], np.ndarray]  # a class for each unit

    # Answering. The scores are each unit's log-probabilities: of every label, or without labels of its own word.
    # A language model that is a mixture of two heads has a column for each.
    predict: Callable[[list[str], TokenizedText, np.ndarray], Prediction]
    describe: Callable[[str, Prediction], str | list[tuple[str, str]]]  # for a report: words, or labelled excerpts
    metric: str
    compute_metric: Callable[[Sequence[Document], Sequence[Prediction]], float]
    gain: Callable[[float, float], float] = lambda before, after: after - before

    reads_labels: bool = True  # False where the answers are in the text itself, so that files need no labels
    adaptation: Adaptation = Adaptation()
    frozen_defaults: Mapping[str, Any] = MappingProxyType({})  # further defaults where the trunk is never trained
    frozen_rows: int | None = None  # the most rows, over all clients, that such a trunk reads by default
    # Refuses settings that the task cannot work with, given whether the trunk comes from another run.
    check_settings: Callable[[Settings, bool], None] = lambda settings, has_parent: None


def has_text(document: Document) -> bool:
    return bool(document.text.strip())


def rounded(value: Any) -> float:
    """For a prediction: further digits would depend on the batch's shape."""
    return round(float(value), 5)
