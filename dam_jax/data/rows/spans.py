"""Converts character spans to entities.

Python's tools count code points. Tools that run in a browser may count UTF-16 units, of which an emoji has two, and may
count CRLF as one. Where these conventions differ, the one under which the spans fit the text best is used.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dam_jax.data.rows.columns import Columns
from dam_jax.data.rows.tags import Entity, TagError

_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "type", "tag", "labels"))


class _Span(NamedTuple):
    start: int
    end: int
    label: str
    marked: str | None  # the span's text, if the tool stored it


def is_span(cell: Any) -> bool:
    return isinstance(cell, Mapping | list | tuple)


def entities(text: str, cells: Sequence[Any], columns: Columns, utf16_offsets: bool = False) -> tuple[Entity, ...]:
    """Converts spans, each `[start, end, label]` or an object, to entities with offsets into `text.strip()`."""
    spans = _in_code_points(text, [_parsed(cell, columns) for cell in cells], utf16_offsets)
    indent, found = len(text) - len(text.lstrip()), set()
    for span in spans:
        start, end, label, stated = span
        if not (0 <= start < end <= len(text) and (marked := text[start:end]).strip()):
            raise TagError(f"the span from {start} to {end} holds no word of a text of {len(text)} characters")
        if stated is not None and not any(_fit(text, span)):
            raise TagError(f"the span from {start} to {end} holds {marked[:40]!r}, but says that it is {stated[:40]!r}")
        first = start + len(marked) - len(marked.lstrip()) - indent  # annotators often select a space too
        found.add(Entity(first, first + len(marked.strip()), label))
    for earlier, later in itertools.pairwise(ordered := sorted(found)):
        if later.start < earlier.end:
            first_words, second_words = (text.strip()[each.start : each.end][:40] for each in (earlier, later))
            raise TagError(f"the entities {first_words!r} and {second_words!r} overlap; keep one")
    return tuple(ordered)


def _parsed(cell: Any, columns: Columns) -> _Span:
    marked = None
    if isinstance(cell, Mapping):
        marked = cell["text"] if isinstance(cell.get("text"), str) else None
        cell = [next((cell[key] for key in keys if key in cell), None) for keys in _KEYS]
    start, end, named = cell if is_span(cell) and len(cell) == len(_KEYS) else (None, None, None)
    label = columns.label_of(named[0] if isinstance(named, list) and len(named) == 1 else named)
    if not (isinstance(start, int) and isinstance(end, int) and label):
        raise TagError('needs spans such as [0, 4, "PER"], or {"start": 0, "end": 4, "label": "PER"}')
    return _Span(start, end, label, marked)


def _in_code_points(text: str, spans: list[_Span], utf16_offsets: bool) -> list[_Span]:
    """Tries each convention for offsets. In a tie, the exporting tool's own convention wins."""
    if not spans or ("\r\n" not in text and max(text, default="") <= "\uffff"):
        return spans
    conventions = itertools.product((False, True), (utf16_offsets, not utf16_offsets))
    candidates = [_converted(text, spans, is_utf16, crlf_is_one) for crlf_is_one, is_utf16 in conventions]
    return max(candidates, key=lambda converted: [sum(fits) for fits in zip(*(_fit(text, span) for span in converted))])


def _converted(text: str, spans: list[_Span], is_utf16: bool, crlf_is_one: bool) -> list[_Span]:
    """Converts offsets to code points. One that falls inside a character or past the end is put out of range."""

    def units(index: int) -> int:
        return 0 if crlf_is_one and text.startswith("\r\n", index) else 1 + (is_utf16 and text[index] > "\uffff")

    offsets = list(itertools.accumulate(map(units, range(len(text))), initial=0))
    indices = {offset: index for index, offset in reversed(list(enumerate(offsets)))}
    beyond = len(text) + 1
    return [span._replace(start=indices.get(span.start, beyond), end=indices.get(span.end, beyond)) for span in spans]


def _fit(text: str, span: _Span) -> tuple[bool, bool]:
    """Returns whether the span covers the text that it claims to, and whether it ends at word boundaries."""
    if not (0 <= span.start < span.end <= len(text) and (marked := text[span.start : span.end]).strip()):
        return False, False
    # Label Studio spells a line break with a backslash.
    is_as_stated = span.marked is not None and span.marked.replace("\\n", " ").split() == marked.split()
    cuts_a_word = any(0 < at < len(text) and text[at - 1 : at + 1].isalnum() for at in (span.start, span.end))
    return is_as_stated, not cuts_a_word
