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
    """Weight tying: the backbone's "embedding" is also the kernel of the heads' output layer."""

    init: Callable[[Backbone, Vocabulary], Params]  # initialises the rest of the plain head
    stays_tied: bool = False  # if False, the heads get their own copy once the backbone is trained


class Encoder(NamedTuple):
    """How a task creates, saves and loads its backbone, and tokenises text for it."""

    default_model: Callable[[bool], str]  # given whether the backbone will be trained
    create: Callable[[str, Settings, Vocabulary, int], Backbone]  # (model's name, settings, vocabulary, seed)
    save: Callable[[Backbone, epath.Path], None]
    load: Callable[[epath.Path, Settings], Backbone]
    tokenize: Callable[[Backbone, Vocabulary, str], TokenizedText]
    tied_output: TiedOutput | None = None
    # (model's name, settings, labels) -> the backbone and output layer, if the model was fine-tuned for those labels.
    load_fine_tuned: Callable[[str, Settings, Sequence[str]], tuple[Backbone, Params] | None] = lambda *_: None
    sizes: Collection[str] = ()  # the names of the models that it trains from scratch


class WordLookup(NamedTuple):
    """Builds a client's word table, and looks up each unit's features in it. The defaults give word counts and case."""

    table: Callable[[Backbone, WordCounts], word_tables.WordTable] = lambda backbone, counts: word_tables.build(counts)
    features: Callable[[word_tables.WordTable, Vocabulary, Sequence[str], int], np.ndarray] = word_tables.word_features


class Adaptation(NamedTuple):
    """How the counts head adapts a task to a client."""

    correction: Correction = NO_CORRECTION
    # From a client's counts to the input of `Correction.digest`.
    client_features: Callable[[Vocabulary, Estimator, WordCounts], np.ndarray] = lambda *_: np.zeros(1)
    # From the virtual clients' counts, their class priors and their pools' indices.
    fit_estimator: Callable[[Sequence[WordCounts], np.ndarray, Sequence[int]], Estimator] | None = None
    # Converts word counts to counts of the backbone's tokens, if the two functions above need those.
    retokenize: Callable[[Backbone, WordCounts], WordCounts] | None = None
    word_lookup: WordLookup | None = None  # gives the correction its `word_features`
    varies_class_priors: bool = False  # whether virtual clients are resampled to other class priors
    varies_case: bool = False  # whether some virtual clients write in lower, upper or title case
    # From the correction's trained params to the variants that cross-validation chooses among, by name.
    candidates: Callable[[Params], dict[str, Params]] = lambda learned: {"learned": learned}
    # How much more a new client gains than a held-out one, whose text the backbone saw. See `shrinkage.choose`.
    slope_ratio: float = 1.0
    mixes_unigrams: bool = False  # whether the correction obeys the setting `unigram_share`


class Task(NamedTuple):
    encoder: Encoder
    defaults: Mapping[str, Any]  # for the settings that are None

    # Learning from rows
    is_usable: Callable[[Document], bool]  # other rows are skipped
    has_answer: Callable[[Document], bool]  # a file is refused if any row has no target
    needs: str  # completes that error message: "...; it needs ___"
    labels: Callable[[Sequence[Document]], list[str]] | None  # None where the classes are the backbone's own tokens
    targets: Callable[[list[str], Vocabulary, Document, TokenizedText], np.ndarray]  # a class for each unit

    # Predicting. The scores are each unit's log-probabilities of every label, or in a language model of its target
    # token. A language model that is a mixture of two heads has a column for each.
    predict: Callable[[list[str], TokenizedText, np.ndarray], Prediction]
    describe: Callable[[str, Prediction], str | list[tuple[str, str]]]  # for a report: words, or labelled excerpts
    metric: str
    compute_metric: Callable[[Sequence[Document], Sequence[Prediction]], float]
    gain: Callable[[float, float], float] = lambda before, after: after - before

    reads_labels: bool = True  # False where the targets come from the text itself, so that files need no labels
    adaptation: Adaptation = Adaptation()
    frozen_defaults: Mapping[str, Any] = MappingProxyType({})  # further defaults for a frozen backbone
    frozen_rows: int | None = None  # the default limit on rows, over all clients, for a frozen backbone
    # Refuses settings that the task cannot work with, given whether the backbone comes from another run.
    check_settings: Callable[[Settings, bool], None] = lambda settings, has_parent: None


def has_text(document: Document) -> bool:
    return bool(document.text.strip())


def rounded(value: Any) -> float:
    """Rounds a number in a prediction. Further digits would depend on the batch's shape."""
    return round(float(value), 5)
