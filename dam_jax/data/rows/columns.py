"""Finds the columns that hold a table's text and label, and normalises labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dam_jax.errors import InputError

# A name in an earlier list takes priority. A table with two names from the same list is ambiguous.
_DEFAULT_NAMES = {
    "text": [["text"], ["sentence", "review", "reviewtext", "reviewbody", "content", "body", "comment", "tweet"]],
    "label": [
        ["label"],
        ["sentiment", "class", "category", "polarity", "style", "target", "rating", "stars", "score"],
        ["entities", "span", "ents", "cats"],
    ],
    "tags": [["nertags"], ["tags", "ner", "label"]],
}
_HINTS = {
    "text": ("text", "sentence", "review"),
    "label": ("label", "sentiment", "class"),
    "tags": ("ner_tags", "tags"),
}
_WORDS = ("tokens", "words")
# The names of a text's column and of its rewrite's, in a table of pairs.
_PAIRS = [("source", "target"), ("src", "tgt"), ("input", "output"), ("original", "rewrite"), ("before", "after")]
_INTEGRAL_FLOAT = re.compile(r"([+-]?\d+)[.,]0+")


class NoSuchColumn(InputError):
    pass


@dataclass(frozen=True)
class Columns:
    """Says which columns to read, where their names are not the usual ones.

    Attributes:
        text: Names of the text's column, or its number from 1. A file uses the first that it has.
        label: The same for the label.
        renamed: New names for labels, by their old ones.
        target: For a table of pairs, names of the column that holds each text's rewrite.

    >>> Columns(label=["stars"], renamed={"1": "negative"}).label_of(1.0)
    'negative'
    """

    text: Sequence[str] = ()
    label: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    target: Sequence[str] = ()

    def _requested(self, role: str) -> Sequence[str]:
        return getattr(self, _flag(role))

    def numbers(self, role: str) -> list[int]:
        """Returns the indices, from 0, of the columns that the user gave by number."""
        return [int(name) - 1 for name in self._requested(role) if name.isdecimal() and len(name) < 10 and int(name)]

    def matches(self, role: str, header: Sequence[str]) -> list[int]:
        """Returns the columns whose names fit a role: "text", "label", "tags" or "target"."""
        names, requested = [_normalised(name) for name in header], [_normalised(name) for name in self._requested(role)]
        requested_names = [[name] for name in requested if not name.isdecimal()]
        for wanted in requested_names if requested else _DEFAULT_NAMES.get(role, ()):
            if found := [i for i, name in enumerate(names) if name in wanted or name.removesuffix("s") in wanted]:
                return found
        return []

    def pair(self, header: Sequence[str]) -> tuple[int, int] | None:
        """Returns the columns of a text and of its rewrite, if the table holds pairs."""
        if self.target:
            text, target = self._candidates("text", header), self._candidates("target", header)
            return (text[0], target[0]) if len(text) == len(target) == 1 else None
        return None if self.matches("text", header) else self.named_pair(header)

    def named_pair(self, header: Sequence[str]) -> tuple[int, int] | None:
        """Returns two columns with the usual names of a pair, unless the user has chosen the columns."""
        if self.text or self.label:
            return None
        names = [_normalised(name).removesuffix("text") for name in header]
        return next(((names.index(a), names.index(b)) for a, b in _PAIRS if a in names and b in names), None)

    def words(self, header: Sequence[str]) -> int | None:
        """Returns the column of word lists, if the table holds tagged text. Beside a text, `words` may be a count."""
        names = [_normalised(name) for name in header]
        column = next((names.index(name) for name in _WORDS if name in names), None)
        if self.text:
            is_asked_for = self._candidates("text", header) == [column]
            return column if is_asked_for and self._candidates("tags", header) and not self.target else None
        has_tags = "nertags" in names or (bool(self.matches("tags", header)) and not self.matches("label", header))
        return column if has_tags or not self.matches("text", header) else None

    def has_one_word_per_row(self, header: Sequence[str]) -> bool:
        names = set(map(_normalised, header))
        return bool(not self.text and names & {"word", "token"} and names & {"tag", "nertag", "ner"})

    def _candidates(self, role: str, header: Sequence[str]) -> list[int]:
        return self.matches(role, header) or [i for i in self.numbers(role) if i < len(header)][:1]

    def find(self, role: str, header: Sequence[str], place: object) -> int:
        found, flag = self._candidates(role, header), f"--{_flag(role)}-column"
        if len(found) > 1:
            first, second = (f"{header[i]!r} (column {i + 1})" for i in found[:2])
            raise InputError(f"{place}: both {first} and {second} could be the {role}; choose with {flag}")
        if not found:
            wanted = " or ".join(f'"{name[:40]}"' for name in self._requested(role) or _HINTS[role])
            present = ", ".join(repr(name[:30]) for name in header[:8])
            raise NoSuchColumn(
                f"{place}: needs a column {wanted}, but has {present}; give its name, or its number from 1, with {flag}"
            )
        return found[0]

    def label_of(self, cell: Any) -> str | None:
        """Normalises and renames a label. 1, 1.0 and "1" are the same label, and so are true and TRUE."""
        if not isinstance(cell, str | int | float) or cell != cell or not (label := str(cell).strip()):
            return None
        if whole := _INTEGRAL_FLOAT.fullmatch(label):
            label = whole[1]
        elif label.lower() in ("true", "false"):
            label = label.capitalize()
        return self.renamed.get(label, label)


def _flag(role: str) -> str:
    return "label" if role == "tags" else role


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
