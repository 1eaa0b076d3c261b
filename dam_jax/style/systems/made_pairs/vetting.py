"""Whether a draft is good enough to learn from: it must have the new style throughout, and the old content.

The bars were chosen by reading drafts of training sentences.
"""

import difflib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.text import words
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.made_pairs import leanings
from dam_jax.style.systems.made_pairs.state import Model
from dam_jax.style.systems.pairs import writing

_LEAST_LEANING, _LEAST_GAIN = 0.25, 0.6  # of a draft, and of a draft over its source
_LEAST_OF_A_HALF = -0.3
_WORDS_TO_HALVE = 8
_LEAST_CONTENT = 0.5
_CLEAR_LEANING = 0.9  # more than this makes no draft better


class Verdict(NamedTuple):
    leaning: float  # of the draft, to the wanted label
    content: float  # up to 1, for a draft that keeps all of it

    @property
    def merit(self) -> float:
        return min(self.leaning, _CLEAR_LEANING) + 2 * self.content


def verdicts(model: Model, drafts: Sequence[Example]) -> list[Verdict | None]:
    """Each draft is the `target` of its example. One that fails gets None."""
    found: list[Verdict | None] = [None] * len(drafts)
    numbers = [number for number, draft in enumerate(drafts) if _is_a_rewrite(draft)]
    before = leanings.read(model, [drafts[number] for number in numbers])
    after = leanings.read(model, [Example(list(drafts[number].target), drafts[number].label) for number in numbers])
    for row, number in enumerate(numbers):
        content = _spelling_kept(drafts[number])
        if before.content.size:
            content = (content + float(before.content[row] @ after.content[row])) / 2
        if after.leaning[row] >= max(_LEAST_LEANING, before.leaning[row] + _LEAST_GAIN) and content >= _LEAST_CONTENT:
            found[number] = Verdict(float(after.leaning[row]), content)
    passed = [number for number, verdict in enumerate(found) if verdict]
    worst = worst_halves(model, [Example(list(drafts[number].target), drafts[number].label) for number in passed])
    for number in itertools.compress(passed, worst < _LEAST_OF_A_HALF):
        found[number] = None
    return found


def _is_a_rewrite(draft: Example) -> bool:
    is_new = list(draft.target) != draft.words and any(map(words.is_lexical, draft.target))
    return is_new and writing.numbers(draft.target) == writing.numbers(draft.words)


def _spelling_kept(draft: Example) -> float:
    """By letters, so that "u r" has something of "you are", and no language needs spaces."""
    old, new = (" ".join(side).lower() for side in (draft.words, draft.target))
    return difflib.SequenceMatcher(None, old, new, autojunk=False).ratio()


def worst_halves(model: Model, texts: Sequence[Example]) -> np.ndarray:
    """The lesser leaning of a text's two halves, which shows a clause that kept its old style. 0 for a short text."""
    long = [number for number, each in enumerate(texts) if len(each.words) >= _WORDS_TO_HALVE]
    halves = [
        Example(half, each.label)
        for each in (texts[number] for number in long)
        for half in (each.words[: len(each.words) // 2], each.words[len(each.words) // 2 :])
    ]
    worst = np.zeros(len(texts))
    worst[long] = leanings.of_sentences(model, halves).reshape(-1, 2).min(1)
    return worst
