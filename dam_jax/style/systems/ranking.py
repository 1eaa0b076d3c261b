"""Scores a sentence's rewrites: all of them by the markers, and the best few again with the reranker.

Strengths and margins are on the lexicon's scale. The weights were chosen on Yelp dev.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import words
from dam_jax.data.words import Edit
from dam_jax.style.reranker import Reranker
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.lexicon import Lexicon

_FAINT = 0.75  # a weaker word is content
_UNRELATED = 0.3  # the cosine at which a new word's likeness to the old counts for nothing
_MARKER_SHARE, _RERANKER_SHARE = 0.25, 1.5  # of the margin, where there is a reranker


class Candidate(NamedTuple):
    edits: list[Edit]
    log_probability: float  # of the fills


class Terms(NamedTuple):
    """A score is the log-probability that the margin passes a bar, plus these times their weights."""

    fluency: float  # the fills' log-probability
    likeness: float  # of the new words to the old
    changed: float  # words
    content: float  # content words lost, and words added
    mixed: float  # the strength of the markers left
    repeated: float  # words
    places: float  # edits


_BY_MARKERS = 3.0, Terms(0.25, 0.8, -0.4, -0.1, -0.25, -2, -0.2)
_RERANKED = 6.0, Terms(0.2, 0.6, -0.45, -0.1, -0.05, -2, -0.5)


class Scored(NamedTuple):
    score: float
    margin: float  # of the wanted label
    edits: list[Edit]
    words: list[str]
    terms: Terms


def _score(margin: float, terms: Terms, rule: tuple[float, Terms]) -> float:
    return float(np.dot(rule[1], terms) - np.logaddexp(0, rule[0] - margin))


def by_markers(lexicon: Lexicon, example: Example, candidates: Sequence[Candidate]) -> list[Scored]:
    """Best first, one for each wording. A candidate's edits also count in every smaller choice, which costs nothing."""
    strengths, best = lexicon.unwanted(example), dict[tuple[str, ...], Scored]()
    for candidate in candidates:
        for count in range(1, len(candidate.edits) + 1):
            for edits in map(list, itertools.combinations(candidate.edits, count)):
                after = Example(words.edited(example.words, edits), example.label)
                if after.words != example.words and any(map(words.is_lexical, after.words)):
                    fluency = candidate.log_probability * count / len(candidate.edits)
                    terms = _terms(lexicon, example, strengths, Candidate(edits, fluency), after)
                    margin, key = lexicon.markers.margin(*after), tuple(after.words)
                    scored = Scored(_score(margin, terms, _BY_MARKERS), margin, edits, after.words, terms)
                    best[key] = max(best.get(key, scored), scored)
    return sorted(best.values(), reverse=True)


def _terms(lexicon: Lexicon, example: Example, strengths: np.ndarray, candidate: Candidate, after: Example) -> Terms:
    written, changed, content, likeness = [words.keys(edit.text) for edit in candidate.edits], 0, 0, 0.0
    for (first, end, _), new in zip(candidate.edits, written):
        old = example.words[first:end]
        lost, added = [key for key in old if key not in new], [key for key in new if key not in old]
        changed += max(len(lost), len(added))
        content += sum(key in lost and strength < _FAINT for key, strength in zip(old, strengths[first:end]))
        content += max(0, len(new) - len(old))
        if lost and added:
            likeness += lexicon.direction(lost) @ lexicon.direction(added) - _UNRELATED
    filled = list(itertools.chain(*written))
    repeated = len(filled) - len(set(filled)) + sum(a == b and a in filled for a, b in itertools.pairwise(after.words))
    mixed = (lexicon.unwanted(after) - _FAINT).clip(0).sum()
    return Terms(candidate.log_probability, likeness, changed, content, mixed, repeated, len(written))


def reranked(reranker: Reranker, rewrites: Sequence[Scored], labels: Sequence[int]) -> list[Scored]:
    """In the same order."""
    if not rewrites:
        return []
    second = reranker.margins([each.words for each in rewrites], labels)
    margins = [_MARKER_SHARE * each.margin + _RERANKER_SHARE * opinion for each, opinion in zip(rewrites, second)]
    return [each._replace(score=_score(m, each.terms, _RERANKED), margin=m) for each, m in zip(rewrites, margins)]
