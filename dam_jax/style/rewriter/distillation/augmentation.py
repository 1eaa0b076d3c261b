"""Data augmentation for distilled pairs: half-flipped sentences, joined clauses, and masked names."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dam_jax.data.text import words
from dam_jax.style import records
from dam_jax.style.records import Change, Example
from dam_jax.style.rewriter import student
from dam_jax.style.rewriter.distillation.state import Model

_JOINED_SHARE, _HALF_FLIPPED_CHANCE = 0.25, 0.3
_MAX_CLAUSE_LENGTH = 8  # words
_MIN_CONJUNCTION_COUNT = 5  # a word must stand between two changes in this many pairs to count as a conjunction
_NAME_CHANCE, _NO_STOP_CHANCE = 0.1, 0.1
_RARE_SHARE = 0.01  # a name's placeholder may replace a word that is in at most this share of the pairs
_PLACEHOLDER = "x1"  # what `masking` writes in place of a name


def from_pairs(model: Model, pairs: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    changes = [records.changes(pair.words, pair.target) for pair in pairs]
    half_flipped = [
        _half_flipped(pair, own[int(rng.integers(len(own)))])
        for pair, own in zip(pairs, changes)
        if len(own) == 2 and all(map(_swaps_words, own)) and rng.random() < _HALF_FLIPPED_CHANCE
    ]
    counts = Counter(word for pair in pairs for word in set(pair.words))
    rare = {word for word, count in counts.items() if count <= _RARE_SHARE * len(pairs) and words.is_lexical(word)}
    augmented = [*pairs, *half_flipped, *_joined(pairs, _usual_conjunction(pairs, changes), rng)]
    return [_varied(each, rare, rng) for each in student.with_capitals(model, augmented, rng)]


def _swaps_words(change: Change) -> bool:
    first, end, new_first, new_end = change
    return end - first == new_end - new_first == 1


def _half_flipped(pair: Example, applied: Change) -> Example:
    """Applies one of two changes to the source. The model learns to keep a part that already has the wanted style."""
    first, end, new_first, new_end = applied
    return pair._replace(words=[*pair.words[:first], *pair.target[new_first:new_end], *pair.words[end:]])


def _usual_conjunction(pairs: Sequence[Example], changes: Sequence[Sequence[Change]]) -> list[str]:
    """The word that most often stands alone between two changes, which is the language's "and"."""
    between = Counter(
        pair.words[before[1]]
        for pair, own in zip(pairs, changes)
        for before, after in itertools.pairwise(own)
        if after[0] - before[1] == 1 and words.is_lexical(pair.words[before[1]])
    )
    return [word for word, count in between.most_common(1) if count >= _MIN_CONJUNCTION_COUNT]


def _clause(sentence: Sequence[str]) -> list[str]:
    """The sentence without its final mark, or nothing unless it is a short statement."""
    body = list(sentence[:-1] if sentence[-1] in ".!" else sentence)
    return body if all(map(words.is_lexical, body)) and len(body) <= _MAX_CLAUSE_LENGTH else []


def _joined(pairs: Sequence[Example], conjunction: list[str], rng: np.random.Generator) -> Iterator[Example]:
    """Joins short pairs two by two. A teacher often flips only one of two clauses, so few such drafts pass."""
    by_label = defaultdict(list)
    for pair in pairs:
        if _clause(pair.words) and _clause(pair.target):
            by_label[pair.label].append(pair)
    inner = {word for pair in pairs for word in pair.words[1:]}

    def second(sentence: Sequence[str]) -> list[str]:
        first, *rest = _clause(sentence)
        return [first if first in inner else first.lower(), *rest]

    for short in by_label.values():
        for _ in range(min(int(_JOINED_SHARE * len(pairs) / len(by_label)), len(short) ** 2 // 4)):
            one, other = (short[number] for number in rng.choice(len(short), 2, replace=False))
            between = [","] * (not conjunction or rng.random() < 0.4) + conjunction
            source = [*_clause(one.words), *between, *second(other.words), "."]
            yield one._replace(words=source, target=[*_clause(one.target), *between, *second(other.target), "."])


def _varied(pair: Example, rare: set[str], rng: np.random.Generator) -> Example:
    """Sometimes masks a word or drops the full stop. Users' sentences have both, and a corpus may have neither."""
    source, target = list(pair.words), list(pair.target)
    if rng.random() < _NO_STOP_CHANCE and source[-1] == target[-1] == "." and min(len(source), len(target)) > 1:
        source, target = source[:-1], target[:-1]
    kept = [word for word in source[1:] if word in rare and source.count(word) == target.count(word) == 1]
    if kept and rng.random() < _NAME_CHANCE:
        source, target = ([_PLACEHOLDER if word == kept[-1] else word for word in side] for side in (source, target))
    return pair._replace(words=source, target=target)
