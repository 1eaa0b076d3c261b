"""From vetted pairs to what the model trains on: both directions, joined clauses, and sentences that need nothing."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.text import words
from dam_jax.style.systems.interface import Example

_LEAST_TO_REVERSE = 0.5  # a milder rewrite would teach the model to find style in plain facts
_JOINED_SHARE, _PLAIN_SHARE = 0.35, 0.3  # of the number of single pairs
_LONGEST_CLAUSE = 8  # words
_ANDS = (["and"], ["and"], [",", "and"], [","])
_BUTS = (["but"], [",", "but"])
_CONTRAST_CHANCE, _PLAIN_CLAUSE_CHANCE = 0.2, 0.15  # that the first clause already has the wanted style, or none
_NAME_CHANCE, _NO_STOP_CHANCE = 0.12, 0.1
_PLACEHOLDER = "x1"  # as `protection` writes for a name


class Vetted(NamedTuple):
    words: list[str]
    own_label: int
    rewrite: list[str]
    label: int
    leaning: float  # of the rewrite, to its label


def from_pairs(
    vetted: Sequence[Vetted], plain: Sequence[list[str]], known_words: Container[str], rng: np.random.Generator
) -> list[Example]:
    """`known_words` are the training text's. Clauses are joined only if it has English's words for that."""
    single = [Example(each.words, each.label, each.rewrite, each.own_label) for each in vetted]
    # Reversed, a pair's target is a person's own sentence, with words that no filler would have found.
    single += [
        Example(each.rewrite, each.own_label, each.words, each.label)
        for each in vetted
        if each.leaning >= _LEAST_TO_REVERSE
    ]
    joined = list(_joined(single, plain, rng)) if "and" in known_words and "but" in known_words else []
    labels = sorted({pair.label for pair in single})
    unchanged = [Example(sentence, label, sentence, label) for sentence in plain for label in labels]
    return [_varied(each, rng) for each in single + joined + unchanged[: int(_PLAIN_SHARE * len(single))]]


def _clause(sentence: Sequence[str]) -> list[str]:
    """Empty unless the sentence is a short statement."""
    body = list(sentence[:-1] if sentence[-1] in ".!" else sentence)
    is_simple = all(map(words.is_lexical, body)) and body[:1] not in (["and"], ["so"], ["but"])
    return body if is_simple and len(body) <= _LONGEST_CLAUSE else []


def _joined(pairs: Sequence[Example], plain: Sequence[list[str]], rng: np.random.Generator) -> Iterator[Example]:
    """The filler seldom turns two clauses well at once. Two good pairs, joined, show that each needs its own change."""
    by_direction = defaultdict(list)
    for pair in pairs:
        if _clause(pair.words) and _clause(pair.target):
            by_direction[pair.own_label, pair.label].append((_clause(pair.words), _clause(pair.target)))
    plain_clauses = list(filter(None, map(_clause, plain)))

    def one_of(choices: Sequence[list[str]]) -> list[str]:
        return choices[int(rng.integers(len(choices)))]

    for (own_label, label), clauses in by_direction.items():
        # "Good but slow" becomes "good and fast". A style that only adds or drops words leaves a contrast standing.
        turns_meaning = np.mean([not (set(old) < set(new) or set(new) < set(old)) for old, new in clauses]) > 0.5
        for _ in range(min(int(_JOINED_SHARE * len(pairs) / len(by_direction)), len(clauses) ** 2 // 4)):
            (first, new_first), (second, new_second) = (clauses[n] for n in rng.choice(len(clauses), 2, replace=False))
            joint = new_joint = one_of(_ANDS)
            chance = rng.random()
            if chance < _CONTRAST_CHANCE:
                first, joint = new_first, one_of(_BUTS)
                new_joint = [*joint[:-1], "and"] if turns_meaning else joint
            elif chance < _CONTRAST_CHANCE + _PLAIN_CLAUSE_CHANCE and plain_clauses:
                first = new_first = one_of(plain_clauses)
            yield Example([*first, *joint, *second, "."], label, [*new_first, *new_joint, *new_second, "."], own_label)


def _varied(pair: Example, rng: np.random.Generator) -> Example:
    """People's sentences have hidden names in them, and often no full stop. A corpus may have neither."""
    source, target = list(pair.words), list(pair.target)
    if rng.random() < _NO_STOP_CHANCE and source[-1] == target[-1] == "." and min(len(source), len(target)) > 1:
        source, target = source[:-1], target[:-1]
    nouns = [
        word for before, word in itertools.pairwise(source) if before in ("the", "this", "at", "from", "in", "our")
    ]
    kept = [word for word in nouns if words.is_lexical(word) and source.count(word) == target.count(word) == 1]
    if kept and rng.random() < _NAME_CHANCE:
        source, target = ([_PLACEHOLDER if word == kept[-1] else word for word in side] for side in (source, target))
    return pair._replace(words=source, target=target)
