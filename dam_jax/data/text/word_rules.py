"""What a word is, in each version of the sketch's format. docs/reference/formats.md states the rules."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal

import regex

Rule = Literal[1, 2]
NEWEST: Rule = 2

LETTERS = r"\w[\w\u0300-\u036f]*"  # a word in text that cannot be composed first, since its offsets matter
_WORD_1, _TOKEN_1 = re.compile(r"\w+"), re.compile(rf"{LETTERS}|\S")

# The last class is that of Thai, Lao, Khmer, Burmese and their kin.
_WITHOUT_SPACES = r"[\p{Ideographic}\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=SA}]"
_ONE_CHARACTER_WORD = rf"[[\p{{L}}\p{{N}}]&&{_WITHOUT_SPACES}]"
_WORD_START = rf"[[\p{{L}}\p{{N}}_]--{_WITHOUT_SPACES}]"
_WORD_CONTINUE = rf"[{_WORD_START}\p{{M}}]"
_ZERO_WIDTH_JOINER = r"[\u200c\u200d]"  # or non-joiner; Persian and Indic scripts have them inside words
_WORD = rf"{_WORD_START}{_WORD_CONTINUE}*(?:{_ZERO_WIDTH_JOINER}{_WORD_CONTINUE}+)*|{_ONE_CHARACTER_WORD}\p{{M}}*"
_WORD_2, _TOKEN_2 = regex.compile(_WORD, regex.V1), regex.compile(rf"{_WORD}|\S\p{{M}}*", regex.V1)

_MAX_MARKS = 64  # in a row that are put in order together; no language has half as many
_MARK = r"[^\w\s\x00-\x7f]"  # any combining mark, and symbols too, which it does no harm to cut between
_MANY_MARKS = re.compile(rf"(?<!{_MARK}){_MARK}{{{_MAX_MARKS},}}")


def composed(text: str) -> str:
    """An accented letter as one character, however it was saved."""
    if text.isascii():
        return text
    # Normalising takes time that grows with the square of a run of marks, so a long run goes in parts.
    cuts = [cut for run in _MANY_MARKS.finditer(text) for cut in range(run.start(), run.end(), _MAX_MARKS)[1:]]
    parts = itertools.pairwise([0, *cuts, len(text)])
    return "".join(unicodedata.normalize("NFC", text[start:end]) for start, end in parts)


def words(text: str, rule: Rule = NEWEST) -> list[str]:
    if rule == 1 or text.isascii():  # where the rules agree, and the first is quicker
        return _WORD_1.findall(composed(text))
    # Giving up the interpreter's lock for each word would mean waiting for it again, behind any busy thread.
    return _WORD_2.findall(composed(text), concurrent=False)


def has_word(text: str) -> bool:
    return bool(_WORD_1.search(text))


def spans(text: str, rule: Rule) -> Iterator[tuple[int, int]]:
    """Of the words and of every other visible character, in the text as it is."""
    if rule == 1 or text.isascii():
        return (match.span() for match in _TOKEN_1.finditer(text))
    return (match.span() for match in _TOKEN_2.finditer(text, concurrent=False))
