"""Filters the teacher's drafts. A draft must have the new style throughout, and keep the old content.

The thresholds were chosen by reading drafts of training sentences.
"""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from dam_jax.data.text import words
from dam_jax.style.records import Example
from dam_jax.style.rewriter import decoding
from dam_jax.style.rewriter.distillation import style_margins
from dam_jax.style.rewriter.distillation.state import Model

_MIN_MARGIN, _MIN_GAIN = 0.2, 0.75  # a draft's minimum margin, and its minimum gain over its source's
_MIN_CONTENT = 0.42
# A draft fails if a span that it left unedited has a margin of `_OLD_STYLE` or less. The first `_REACH` words after an
# edit are not counted, since an edit such as a negation changes their meaning too.
_OLD_STYLE, _MIN_SPAN_WORDS, _REACH = -0.65, 3, 2
_CLEAR_MARGIN = 0.9  # a larger margin does not raise a draft's quality


class DraftScore(NamedTuple):
    margin: float  # for the wanted label
    content: float  # its similarity to the source, up to 1

    @property
    def quality(self) -> float:
        return min(self.margin, _CLEAR_MARGIN) + 2 * self.content


def scores(model: Model, drafts: Sequence[Example]) -> list[DraftScore | None]:
    """Scores each draft, which is the `target` of its example. A draft that fails the filter gets None."""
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
    """The overlap in characters, so that "u r" partly matches "you are", and a language needs no spaces."""
    old, new = (" ".join(side).lower() for side in (draft.words, draft.target))
    return difflib.SequenceMatcher(None, old, new, autojunk=False).ratio()


def _unedited_spans(draft: Example) -> list[Example]:
    """The spans that a draft copied. A whole text can have the new style while one of its clauses keeps the old."""
    blocks = difflib.SequenceMatcher(None, draft.words, list(draft.target), autojunk=False).get_matching_blocks()
    spans = [draft.words[first + _REACH * bool(first or new) : first + size] for first, new, size in blocks]
    return [Example(own, draft.label) for own in spans if sum(map(words.is_lexical, own)) >= _MIN_SPAN_WORDS]
