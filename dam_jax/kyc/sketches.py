"""What a head reads of a client: the paper's five sketches as one table, or the counts head's own evidence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dam_jax.errors import InputError
from dam_jax.kyc import corrections, features, heads, trunks
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.vocabulary import Tally
from dam_kernels import sparse_counts


class Kind(NamedTuple):
    size: Callable[[KycModel], int]
    of: Callable[[KycModel, Tally], Any]  # a vector, or `sparse_counts.Sketches` of one client


def _content_counts(model: KycModel, tally: Tally) -> sparse_counts.Counts:
    """Padded to a power of two, so that a few compilations serve all clients."""
    columns = np.flatnonzero(tally.counts * model.vocabulary.is_content)
    blocks = 1 << (len(columns) // sparse_counts.BLOCK).bit_length()
    padded = np.resize(columns, blocks * sparse_counts.BLOCK)
    return sparse_counts.from_csr(tally.counts[padded], padded, np.array([0, len(columns)]), blocks)


def _summary(model: KycModel, tally: Tally) -> np.ndarray:
    read = [each.features for each in features.encode(model, tally.sketch.summary, trunks.QUICK) if each.cut.units]
    if not read:
        raise InputError("this model reads a summary, and the sketch has none; make it with dam kyc sketch --summary")
    mean = features.standardised(model, np.concatenate(read)).mean(0)
    return mean / max(np.linalg.norm(mean), 1e-9)


def _words(model: KycModel) -> int:
    return len(model.vocabulary.words)


KINDS = {
    "saliency": Kind(_words, lambda m, t: sparse_counts.saliency(_content_counts(m, t), m.vocabulary.content_rates)),
    "tfidf": Kind(_words, lambda m, t: sparse_counts.tf_idf(_content_counts(m, t), m.vocabulary.idf)),
    "binary": Kind(_words, lambda m, t: sparse_counts.binary(_content_counts(m, t), _words(m))),
    "length": Kind(lambda m: 1, lambda m, t: np.log1p([t.sketch.words / max(t.sketch.texts, 1)]) / 4),
    "summary": Kind(lambda m: m.trunk.width, _summary),
}


def evidence(model: KycModel, tally: Tally) -> Any:
    reads = heads.reads(model.settings.head)
    if reads == "counts":
        return corrections.CORRECTIONS[model.task].evidence(model.vocabulary, model.estimator, tally).astype(np.float32)
    return KINDS[model.settings.sketch].of(model, tally) if reads == "sketch" else np.zeros(1, np.float32)


def reads_each_word(model: KycModel) -> bool:
    return model.task == "ner" and model.settings.head == heads.COUNTS


def word_table(model: KycModel, tally: Tally) -> corrections.WordTable:
    return corrections.word_table(tally) if reads_each_word(model) else corrections.NO_WORDS
