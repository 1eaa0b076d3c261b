"""Whether a draft is good enough to learn from: it must have the new style throughout, and the old content.

The bars were chosen by reading drafts of training sentences.
"""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from dam_jax.data.text import words
from dam_jax.style.records import Example
from dam_jax.style.rewriter import decoding
from dam_jax.style.rewriter.distillation import style_margins
from dam_jax.style.rewriter.distillation.state import Model

_MIN_MARGIN, _MIN_GAIN = 0.2, 0.75  # of a draft, and of a draft over its source
_MIN_CONTENT = 0.42
# A stretch that the draft left alone may not lean so far the old way. A change, such as a new negation, also reaches a
# few words after it.
_OLD_STYLE, _MIN_SPAN_WORDS, _REACH = -0.65, 3, 2
_CLEAR_MARGIN = 0.9  # more than this makes no draft better


class DraftScore(NamedTuple):
    margin: float  # of the draft, to the wanted label
    content: float  # up to 1, for a draft that keeps all of it

    @property
    def quality(self) -> float:
        return min(self.margin, _CLEAR_MARGIN) + 2 * self.content


def scores(model: Model, drafts: Sequence[Example]) -> list[DraftScore | None]:
    """Each draft is the `target` of its example. One that fails gets None."""
    found: list[DraftScore | None] = [None] * len(drafts)
    numbers = [number for number, draft in enumerate(drafts) if _is_a_rewrite(draft)]
    before = style_margins.assess(model, [drafts[number] for number in numbers])
    after = style_margins.assess(
        model, [Example(list(drafts[number].target), drafts[number].label) for number in numbers]
    )
    for row, number in enumerate(numbers):
        content = _character_overlap(drafts[number])
        if before.content.size:
            content = (content + float(before.content[row] @ after.content[row])) / 2
        if after.margin[row] >= max(_MIN_MARGIN, before.margin[row] + _MIN_GAIN) and content >= _MIN_CONTENT:
            found[number] = DraftScore(float(after.margin[row]), content)
    left = [(number, each) for number, score in enumerate(found) if score for each in _unedited_spans(drafts[number])]
    for (number, _), margin in zip(left, style_margins.of_sentences(model, [span for _, span in left])):
        if margin <= _OLD_STYLE:
            found[number] = None
    return found


def _is_a_rewrite(draft: Example) -> bool:
    is_new = list(draft.target) != draft.words and any(map(words.is_lexical, draft.target))
    return is_new and decoding.numbers(draft.target) == decoding.numbers(draft.words)


def _character_overlap(draft: Example) -> float:
    """By letters, so that "u r" has something of "you are", and no language needs spaces."""
    old, new = (" ".join(side).lower() for side in (draft.words, draft.target))
    return difflib.SequenceMatcher(None, old, new, autojunk=False).ratio()


def _unedited_spans(draft: Example) -> list[Example]:
    """A whole text can have the new style while one of its clauses keeps the old."""
    blocks = difflib.SequenceMatcher(None, draft.words, list(draft.target), autojunk=False).get_matching_blocks()
    spans = [draft.words[first + _REACH * bool(first or new) : first + size] for first, new, size in blocks]
    return [Example(own, draft.label) for own in spans if sum(map(words.is_lexical, own)) >= _MIN_SPAN_WORDS]
