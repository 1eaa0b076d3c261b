"""Whether a draft is good enough to learn from: it must have the new style throughout, and the old content.

The bars were chosen by reading drafts of training sentences.
"""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from dam_jax.data.text import words
from dam_jax.style.records import Example
from dam_jax.style.rewriter import writing
from dam_jax.style.rewriter.distillation import style_margins
from dam_jax.style.rewriter.distillation.state import Model

_MIN_LEANING, _MIN_GAIN = 0.2, 0.75  # of a draft, and of a draft over its source
_MIN_CONTENT = 0.42
# A stretch that the draft left alone may not lean so far the old way. A change, such as a new negation, also reaches a
# few words after it.
_OLD_STYLE, _MIN_STRETCH, _REACH = -0.65, 3, 2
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
    before = style_margins.read(model, [drafts[number] for number in numbers])
    after = style_margins.read(
        model, [Example(list(drafts[number].target), drafts[number].label) for number in numbers]
    )
    for row, number in enumerate(numbers):
        content = _spelling_kept(drafts[number])
        if before.content.size:
            content = (content + float(before.content[row] @ after.content[row])) / 2
        if after.leaning[row] >= max(_MIN_LEANING, before.leaning[row] + _MIN_GAIN) and content >= _MIN_CONTENT:
            found[number] = Verdict(float(after.leaning[row]), content)
    left = [(number, each) for number, verdict in enumerate(found) if verdict for each in _left_alone(drafts[number])]
    for (number, _), leaning in zip(left, style_margins.of_sentences(model, [stretch for _, stretch in left])):
        if leaning <= _OLD_STYLE:
            found[number] = None
    return found


def _is_a_rewrite(draft: Example) -> bool:
    is_new = list(draft.target) != draft.words and any(map(words.is_lexical, draft.target))
    return is_new and writing.numbers(draft.target) == writing.numbers(draft.words)


def _spelling_kept(draft: Example) -> float:
    """By letters, so that "u r" has something of "you are", and no language needs spaces."""
    old, new = (" ".join(side).lower() for side in (draft.words, draft.target))
    return difflib.SequenceMatcher(None, old, new, autojunk=False).ratio()


def _left_alone(draft: Example) -> list[Example]:
    """A whole text can have the new style while one of its clauses keeps the old."""
    blocks = difflib.SequenceMatcher(None, draft.words, list(draft.target), autojunk=False).get_matching_blocks()
    stretches = [draft.words[first + _REACH * bool(first or new) : first + size] for first, new, size in blocks]
    return [Example(own, draft.label) for own in stretches if sum(map(words.is_lexical, own)) >= _MIN_STRETCH]
