"""Scores a sentence's rewrites: all of them by the markers, and the best few again with the reranker.

A margin is the log-odds of the wanted label against its likeliest rival. Margins and strengths are on the lexicon's
scale. The weights were chosen on Yelp dev.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style.baselines.infill.lexicon import Lexicon
from dam_jax.style.classifiers.reranker import Reranker
from dam_jax.style.records import Example

_CONTENT_STRENGTH = 0.75  # a weaker word is content, and a stronger one carries style
_UNRELATED_COSINE = 0.3  # the cosine between unrelated words, which is subtracted from the similarity
_MIDPOINT_SCORE = -4.0  # a rewrite with this score has a confidence of one half
# With a reranker, the margin is a weighted sum of the two classifiers'.
_MARKERS_WEIGHT, _RERANKER_WEIGHT = 0.25, 1.5


class Candidate(NamedTuple):
    edits: list[Edit]
    log_probability: float  # of the fills


class Terms(NamedTuple):
    """A rewrite's features other than its margin, or a weight for each of them."""

    fluency: float  # the fills' log-probability
    similarity: float  # of the new words to the old
    changed_words: float
    content_changes: float  # content words lost, and words added
    leftover_style: float  # the strength of the unwanted markers that remain
    repeated_words: float
    edit_count: float


class Scoring(NamedTuple):
    """score = log sigmoid(margin - margin_bar) + weights · terms"""

    margin_bar: float
    weights: Terms

    def score(self, margin: float, terms: Terms) -> float:
        return float(np.dot(self.weights, terms) - np.logaddexp(0, self.margin_bar - margin))


_BY_MARKERS = Scoring(
    margin_bar=3.0,
    weights=Terms(
        fluency=0.25,
        similarity=0.8,
        changed_words=-0.4,
        content_changes=-0.1,
        leftover_style=-0.25,
        repeated_words=-2,
        edit_count=-0.2,
    ),
)
_WITH_RERANKER = Scoring(
    margin_bar=6.0,
    weights=Terms(
        fluency=0.2,
        similarity=0.6,
        changed_words=-0.45,
        content_changes=-0.1,
        leftover_style=-0.05,
        repeated_words=-2,
        edit_count=-0.5,
    ),
)


class Scored(NamedTuple):
    """A scored rewrite. As tuples, these sort by score."""

    score: float
    margin: float
    edits: list[Edit]
    words: list[str]  # after the edits
    terms: Terms


def confidence(rewrite: Scored) -> float:
    """The score, mapped monotonically to the range from 0 to 1."""
    return float(special.expit(rewrite.score - _MIDPOINT_SCORE))


def by_markers(lexicon: Lexicon, example: Example, candidates: Sequence[Candidate]) -> list[Scored]:
    """Scores the candidates with the markers alone. Returns one for each distinct text, best first."""
    strengths = lexicon.unwanted_strengths(example)
    best_by_wording: dict[tuple[str, ...], Scored] = {}
    for candidate in itertools.chain.from_iterable(map(_subsets, candidates)):
        rewritten = Example(words.edited(example.words, candidate.edits), example.label)
        if rewritten.words == example.words or not any(map(words.is_lexical, rewritten.words)):
            continue
        terms = _measure(lexicon, example, strengths, candidate, rewritten)
        margin = lexicon.markers.margin(rewritten.words, example.label)
        scored = Scored(_BY_MARKERS.score(margin, terms), margin, candidate.edits, rewritten.words, terms)
        wording = tuple(rewritten.words)
        best_by_wording[wording] = max(best_by_wording.get(wording, scored), scored)
    return sorted(best_by_wording.values(), reverse=True)


def _subsets(candidate: Candidate) -> Iterator[Candidate]:
    """Every subset of a candidate's edits is a candidate too, and costs no more decoding."""
    for count in range(1, len(candidate.edits) + 1):
        for edits in itertools.combinations(candidate.edits, count):
            yield Candidate(list(edits), candidate.log_probability * count / len(candidate.edits))


def _measure(
    lexicon: Lexicon, example: Example, strengths: np.ndarray, candidate: Candidate, rewritten: Example
) -> Terms:
    changed_words, content_changes, similarity, written = 0, 0, 0.0, []
    for edit in candidate.edits:
        old, new = example.words[edit.first : edit.end], words.keys(edit.text)
        lost = [word for word in old if word not in new]
        added = [word for word in new if word not in old]
        changed_words += max(len(lost), len(added))
        is_content = strengths[edit.first : edit.end] < _CONTENT_STRENGTH
        content_changes += sum(word in lost and content for word, content in zip(old, is_content))
        content_changes += max(0, len(new) - len(old))
        if lost and added:
            similarity += lexicon.direction(lost) @ lexicon.direction(added) - _UNRELATED_COSINE
        written += new
    written_twice = len(written) - len(set(written))
    stutters = sum(word == following and word in written for word, following in itertools.pairwise(rewritten.words))
    return Terms(
        fluency=candidate.log_probability,
        similarity=similarity,
        changed_words=changed_words,
        content_changes=content_changes,
        leftover_style=(lexicon.unwanted_strengths(rewritten) - _CONTENT_STRENGTH).clip(0).sum(),
        repeated_words=written_twice + stutters,
        edit_count=len(candidate.edits),
    )


def reranked(reranker: Reranker, rewrites: Sequence[Scored], labels: Sequence[int]) -> list[Scored]:
    """The same rewrites in the same order, with new margins and scores."""
    if not rewrites:
        return []
    rescored = []
    for rewrite, own_margin in zip(rewrites, reranker.margins([rewrite.words for rewrite in rewrites], labels)):
        margin = _MARKERS_WEIGHT * rewrite.margin + _RERANKER_WEIGHT * own_margin
        rescored.append(rewrite._replace(score=_WITH_RERANKER.score(margin, rewrite.terms), margin=margin))
    return rescored
