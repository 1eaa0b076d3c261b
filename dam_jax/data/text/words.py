"""Splits a sentence into words, and applies word-level edits that leave every other character unchanged."""

import bisect
import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dam_jax.data.text.sentences import starts as sentence_starts
from dam_jax.data.text.word_rules import LETTERS, composed

# A word keeps its clitic even where a corpus has split it off ("did n't", "it 's"), so that an edit takes both.
_WORD = re.compile(rf"{LETTERS}(?: ?n['’]t\b| ?['’](?:s|m|d|ll|re|ve)\b|['’-]{LETTERS})*|\S", re.IGNORECASE)


class Word(NamedTuple):
    key: str  # the spelling that models see: no inner space, and in lower case unless it is `cased`
    start: int
    end: int


class Edit(NamedTuple):
    """Replaces words `first` to `end` − 1 with `text`."""

    first: int
    end: int
    text: str


def split(text: str, cased: bool = False) -> list[Word]:
    return [Word(_key(found[0], cased), *found.span()) for found in _WORD.finditer(text)]


def keys(text: str, cased: bool = False) -> list[str]:
    """Returns the normalised spelling of each word, as in `Word.key`."""
    return [_key(word, cased) for word in _WORD.findall(text)]


@functools.lru_cache(maxsize=2**18)  # this also interns the keys, which saves memory on a large corpus
def _key(word: str, cased: bool) -> str:
    return (composed(word) if cased else composed(word).lower()).replace(" ", "").replace("’", "'")


def lowered(keys_: Sequence[str]) -> list[str]:
    return [key.lower() for key in keys_]


def is_lexical(key: str) -> bool:
    """Whether an edit may change this word. Numbers, punctuation, emoji and identifiers are content, and are kept."""
    return key.replace("'", "").replace("-", "").isalpha()


def sentences(text: str, words: Sequence[Word]) -> list[range]:
    """Returns the range of word indices of each sentence. In ASCII text, a boundary needs a space."""
    word_starts = [word.start for word in words]
    firsts = sorted({bisect.bisect_left(word_starts, start) for start in sentence_starts(text)} - {0, len(words)})
    cuts = [
        first for first in firsts if words[first - 1].end < words[first].start or not words[first - 1].key.isascii()
    ]
    return [range(first, end) for first, end in itertools.pairwise([0, *cuts, len(words)]) if end > first]


def edited(keys_: Sequence[str], edits: Sequence[Edit], cased: bool = False) -> list[str]:
    result = list(keys_)
    for edit in sorted(edits, reverse=True):
        result[edit.first : edit.end] = keys(edit.text, cased)
    return result


def splice(text: str, words: Sequence[Word], edits: Sequence[Edit], fixed: Collection[str] = ()) -> str:
    """Applies edits that do not overlap. New words take the case of those that they replace.

    A word whose key is in `fixed` keeps its case even if a deletion moves it to the start of the text.
    """
    for edit in sorted(edits, reverse=True):
        if edit.first == edit.end:
            at = words[edit.first - 1].end if edit.first else words[0].start
            text = _joined(text[:at] + (f" {edit.text}" if edit.first else f"{edit.text} "), text[at:])
            continue
        start, end = words[edit.first].start, words[edit.end - 1].end
        new = cased_like(text[start:end], edit.text)
        if not new and start and text[start - 1].isspace():  # a deletion also removes one of the two spaces around it
            start -= 1
        elif not new:
            rest = text[end:].lstrip()
            is_fixed = edit.end < len(words) and words[edit.end].key in fixed
            text = text[:end] + (rest if is_fixed else cased_like(text[start], rest))
        text = _joined(_joined(text[:start], new), text[end:])
    return text


def _joined(left: str, right: str) -> str:
    """Concatenates two strings, with a space if deleting punctuation would otherwise merge two words."""
    return left + " " * (left[-1:].isalnum() and right[:1].isalnum()) + right


def cased_like(old: str, new: str) -> str:
    if old.isupper() and len(old) > 1:
        return new.upper()
    return new[:1].upper() + new[1:] if old[0].isupper() else new
