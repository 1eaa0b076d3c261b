"""An extractive summary of a corpus, by TextRank (Mihalcea and Tarau 2004) on TF-IDF cosine similarities."""

import heapq
import zlib
from collections.abc import Iterable

import numpy as np

from dam_jax.data.counting import MAX_SENTENCE_LENGTH, SUMMARY_SENTENCES, Sketch
from dam_jax.data.text import privacy, word_rules
from dam_jax.data.text.sentences import split

_CANDIDATES = 500  # sentences in the graph
_DAMPING = 0.85


def added(sketch: Sketch, texts: Iterable[str]) -> Sketch:
    """Returns the sketch with a summary of the texts."""
    return sketch.model_copy(update={"summary": sentences(texts)})


def sentences(texts: Iterable[str]) -> list[str]:
    """Returns the most central of a sample of the texts' sentences. It reads the texts once.

    The ranks are the fixed point of PageRank, r = 1 + d M r, where d is the damping factor and M is the matrix of
    similarities with each column normalised to sum to one.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    parts = (part for text in texts for part in split(text))
    redacted = (privacy.without_identifiers(part) for part in parts if len(part) <= MAX_SENTENCE_LENGTH)
    usable = filter(word_rules.has_word, redacted)
    sample = list(dict.fromkeys(heapq.nsmallest(_CANDIDATES, usable, key=lambda part: zlib.crc32(part.encode()))))
    if len(sample) <= SUMMARY_SENTENCES:
        return sample
    vectors = TfidfVectorizer(tokenizer=word_rules.words, token_pattern=None).fit_transform(sample)
    similarities = (vectors @ vectors.T).toarray() * (1 - np.eye(len(sample)))
    transitions = similarities / np.maximum(similarities.sum(0), 1e-12)
    ranks = np.linalg.solve(np.eye(len(sample)) - _DAMPING * transitions, np.ones(len(sample)))
    return [sample[i] for i in np.argsort(-ranks, kind="stable")[:SUMMARY_SENTENCES]]
