"""Word tokenisation, for each version of the sketch's format. docs/reference/formats.md states the rules."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal

import regex

Rule = Literal[1, 2]
NEWEST: Rule = 2

LETTERS = r"\w[\w\u0300-\u036f]*"  # a word with its combining accents, for text whose offsets must be kept
_WORD_1, _TOKEN_1 = re.compile(r"\w+"), re.compile(rf"{LETTERS}|\S")

# The last class is that of Thai, Lao, Khmer, Burmese and their kin.
_WITHOUT_SPACES = r"[\p{Ideographic}\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=SA}]"
_ONE_CHARACTER_WORD = rf"[[\p{{L}}\p{{N}}]&&{_WITHOUT_SPACES}]"
_WORD_START = rf"[[\p{{L}}\p{{N}}_]--{_WITHOUT_SPACES}]"
_WORD_CONTINUE = rf"[{_WORD_START}\p{{M}}]"
_ZERO_WIDTH_JOINER = r"[\u200c\u200d]"  # or non-joiner; Persian and Indic scripts have them inside words
_WORD = rf"{_WORD_START}{_WORD_CONTINUE}*(?:{_ZERO_WIDTH_JOINER}{_WORD_CONTINUE}+)*|{_ONE_CHARACTER_WORD}\p{{M}}*"
_WORD_2, _TOKEN_2 = regex.compile(_WORD, regex.V1), regex.compile(rf"{_WORD}|\S\p{{M}}*", regex.V1)

_MAX_MARKS = 64  # consecutive combining marks that are normalised together; no language has half as many
_MARK = r"[^\w\s\x00-\x7f]"  # any combining mark; it also matches symbols, which is harmless
_MANY_MARKS = re.compile(rf"(?<!{_MARK}){_MARK}{{{_MAX_MARKS},}}")


def composed(text: str) -> str:
    """Normalises to NFC, in which an accented letter is one character."""
    if text.isascii():
        return text
    # Normalisation is quadratic in the length of a run of marks, so a long run is normalised in pieces.
    cuts = [cut for run in _MANY_MARKS.finditer(text) for cut in range(run.start(), run.end(), _MAX_MARKS)[1:]]
    parts = itertools.pairwise([0, *cuts, len(text)])
    return "".join(unicodedata.normalize("NFC", text[start:end]) for start, end in parts)


def words(text: str, rule: Rule = NEWEST) -> list[str]:
    if rule == 1 or text.isascii():  # the rules agree on ASCII, and rule 1 is faster
        return _WORD_1.findall(composed(text))
    # By default, regex releases the GIL for each word, and must then wait for it behind any busy thread.
    return _WORD_2.findall(composed(text), concurrent=False)


def has_word(text: str) -> bool:
    return bool(_WORD_1.search(text))


def spans(text: str, rule: Rule) -> Iterator[tuple[int, int]]:
    """Yields the offsets of each word and of every other visible character. The text is not normalised."""
    if rule == 1 or text.isascii():
        return (match.span() for match in _TOKEN_1.finditer(text))
    return (match.span() for match in _TOKEN_2.finditer(text, concurrent=False))
