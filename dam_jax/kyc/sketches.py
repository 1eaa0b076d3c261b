"""The client features that a head takes: one of the paper's five sketch vectors, or the counts head's statistics."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dam_jax.errors import InputError
from dam_jax.kyc import backbones, features, word_tables
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks.interface import WordLookup
from dam_jax.kyc.vocabulary import WordCounts
from dam_kernels import sparse_counts


class SketchKind(NamedTuple):
    size: Callable[[KycModel], int]
    vector: Callable[[KycModel, WordCounts], Any]  # an array, or `sparse_counts.Sketches` of one client


def _content_counts(model: KycModel, counts: WordCounts) -> sparse_counts.Counts:
    """The counts without stop words, padded to a power of two so that a few compilations serve all clients."""
    columns = np.flatnonzero(counts.by_column * model.vocabulary.is_content)
    blocks = 1 << (len(columns) // sparse_counts.BLOCK).bit_length()
    padded = np.resize(columns, blocks * sparse_counts.BLOCK)
    return sparse_counts.from_csr(counts.by_column[padded], padded, np.array([0, len(columns)]), blocks)


def _vocabulary_size(model: KycModel) -> int:
    return len(model.vocabulary.words)


def _saliency(model: KycModel, counts: WordCounts) -> sparse_counts.Sketches:
    """The paper's default: -n log p - (N - n) log(1 - p) at unit norm, for counts n of total N and background p."""
    return sparse_counts.saliency(_content_counts(model, counts), model.vocabulary.content_frequencies)


def _tf_idf(model: KycModel, counts: WordCounts) -> sparse_counts.Sketches:
    return sparse_counts.tf_idf(_content_counts(model, counts), model.vocabulary.idf)


def _binary(model: KycModel, counts: WordCounts) -> sparse_counts.Sketches:
    return sparse_counts.binary(_content_counts(model, counts), _vocabulary_size(model))


def _mean_length(model: KycModel, counts: WordCounts) -> np.ndarray:
    words_per_text = counts.sketch.words / max(counts.sketch.texts, 1)
    return np.log1p([words_per_text]) / 4


def _summary(model: KycModel, counts: WordCounts) -> np.ndarray:
    """The backbone's mean features over the summary's sentences, normalised to unit length."""
    encoded = features.encode(model, counts.sketch.summary, backbones.SERVING_BUCKETS)
    by_sentence = [sentence.features for sentence in encoded if sentence.text.units]
    if not by_sentence:
        raise InputError("this model reads a summary, and the sketch has none; make it with dam kyc sketch --summary")
    mean = features.standardised(model, np.concatenate(by_sentence)).mean(0)
    return mean / max(np.linalg.norm(mean), 1e-9)


KINDS = {
    "saliency": SketchKind(_vocabulary_size, _saliency),
    "tfidf": SketchKind(_vocabulary_size, _tf_idf),
    "binary": SketchKind(_vocabulary_size, _binary),
    "length": SketchKind(lambda model: 1, _mean_length),
    "summary": SketchKind(lambda model: model.backbone.width, _summary),
}


def retokenize(model: KycModel, counts: WordCounts) -> WordCounts:
    """Counts of the backbone's tokens, for a task whose correction needs those. Otherwise `counts` itself."""
    convert = model.task_definition.adaptation.retokenize
    return convert(model.backbone, counts) if convert else counts


def client_features(model: KycModel, counts: WordCounts) -> Any:
    """The input of `Head.digest` for this client."""
    match model.head().reads:
        case "sketch":
            return KINDS[model.settings.sketch].vector(model, counts)
        case "counts":
            features_of = model.task_definition.adaptation.client_features
            return features_of(model.vocabulary, model.estimator, retokenize(model, counts)).astype(np.float32)
        case "nothing":
            return np.zeros(1, np.float32)


def word_table(model: KycModel, counts: WordCounts) -> word_tables.WordTable:
    return model.word_lookup.table(model.backbone, counts) if model.word_lookup else word_tables.EMPTY


def word_features(model: KycModel, table: word_tables.WordTable, words: Sequence[str], units: int) -> np.ndarray:
    return (model.word_lookup or WordLookup()).features(table, model.vocabulary, words, units)
