"""Converts a sequence of word tags to entities."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dam_jax.data.rows.columns import Columns

OUTSIDE = "O"
_PREFIXED, _SUFFIXED = re.compile(r"([BIESLUM])[-_](.+)"), re.compile(r"(.+)[-_]([BIESLUM])")
_UNTYPED, _UNTYPED_LABEL = frozenset("BIESLUM"), "ENTITY"  # a corpus with one kind of entity may tag just B, I and O


class Entity(NamedTuple):
    start: int  # in code points
    end: int
    label: str


def is_tag(text: str) -> bool:
    """Whether the text is unmistakably a tag. An IO tag such as PERSON is not, since it could be a word."""
    return text == OUTSIDE or bool(_PREFIXED.fullmatch(text) or _SUFFIXED.fullmatch(text))


def chunks(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Each entity's first word, last word and label, from BIO, IOB1, BIOES, BILOU or BMES tags."""
    found: list[tuple[int, int, str]] = []
    for i, (before, tag) in enumerate(itertools.pairwise([OUTSIDE, *tags])):
        if tag[0] in "IELM" and before[0] in "BIM" and before[2:] == tag[2:]:
            found[-1] = (found[-1][0], i, tag[2:])
        elif tag != OUTSIDE:
            found.append((i, i, tag[2:]))
    return found


class TagError(ValueError):
    def __init__(self, cause: str, word: int = 0) -> None:
        super().__init__(cause)
        self.word = word  # the index of the word in its sentence


class TagReader:
    """Reads one split's tags. Either all entity tags have a prefix such as B- or I-, or none does (the IO scheme)."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self._has_outside = columns, False
        self._prefixed_example = self._bare_example = ""  # for error messages

    def entities(self, words: Sequence[str], tags: Sequence[Any]) -> tuple[Entity, ...]:
        """Returns entities with offsets into the non-blank words, joined by spaces."""
        if len(tags) != len(words):
            raise TagError(f"has {len(words)} words and {len(tags)} tags; it needs words, and for each a tag")
        starts = list(itertools.accumulate((len(word) + 1 if word.strip() else 0 for word in words), initial=0))
        found = chunks([self._with_prefix(tag, word) for word, tag in enumerate(tags)])
        return tuple(
            Entity(starts[first], starts[last + 1] - 1, _renamed(self._columns, label))
            for first, last, label in found
            if starts[last + 1] > starts[first]
        )

    def require_entities(self) -> None:
        """Call this after the last sentence. Part-of-speech tags look like IO tags, but never include O."""
        if self._bare_example and not self._has_outside:
            raise TagError(
                f"no word has the tag O, so tags such as {self._bare_example!r} mark no entities; see --label-column"
            )

    def _with_prefix(self, cell: Any, word: int) -> str:
        tag = self._columns.label_of(cell)
        if tag is None or tag.lstrip("-").isdecimal():
            advice = "" if tag is None else "; name each number, as in --rename-label 0=O --rename-label 1=B-PER"
            raise TagError(f"needs words, and for each a tag such as O or B-PER, but has {cell!r:.40}{advice}", word)
        if tag == OUTSIDE:
            self._has_outside = True
            return tag
        if found := _PREFIXED.fullmatch(tag):
            self._prefixed_example, prefixed = tag, f"{found[1]}-{found[2]}"
        elif found := _SUFFIXED.fullmatch(tag):
            self._prefixed_example, prefixed = tag, f"{found[2]}-{found[1]}"
        elif tag in _UNTYPED:
            self._prefixed_example, prefixed = tag, f"{tag}-{_UNTYPED_LABEL}"
        else:
            self._bare_example, prefixed = tag, f"I-{tag}"
        if self._prefixed_example and self._bare_example:
            raise TagError(
                f"the tag {self._bare_example!r} lacks a prefix such as B- or I-, which {self._prefixed_example!r} has",
                word,
            )
        return prefixed


def _renamed(columns: Columns, label: str) -> str:
    return columns.renamed.get(label, label)
