"""Applies edits that may move words or change punctuation, and spaces and cases the result as the text itself does."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit, Word

TITLE_CASE_SHARE = 0.8  # a text is a title if this share of its words is capitalised
_CLOSING, _OPENING = frozenset(".,!?;:)%"), frozenset("($")
_SENTENCE_ENDS = frozenset(".!?")
_SPACED_MARK = re.compile(r" [.,!?](?:\s|$)")  # as in a tokenised corpus


class _Placed(NamedTuple):
    key: str
    position: int | None  # in the original, or None for a new word
    is_all_caps: bool = False  # a new word that replaces words in capitals


def apply(text: str, old: Sequence[Word], edits: Sequence[Edit], spellings: Mapping[str, str]) -> str:
    """Applies lower-case edits. Words that stay neighbours keep their spacing, and `spellings` fills placeholders."""
    if not edits:
        return text
    placed = [_Placed(word.key, position) for position, word in enumerate(old)]
    for edit in sorted(edits, reverse=True):
        replaced = "".join(
            text[word.start : word.end] for word in old[edit.first : edit.end] if word.key not in spellings
        )
        is_all_caps = replaced.isupper() and len(replaced) > 1
        placed[edit.first : edit.end] = [_Placed(key, None, is_all_caps) for key in words.keys(edit.text)]
    return _join(text, old, placed, _Speller(text, old, spellings))


def apply_cased(text: str, old: Sequence[Word], edits: Sequence[Edit], spellings: Mapping[str, str]) -> str:
    """Applies a cased model's edits. Where an old word's capitals were normalised away, its replacement gets them."""
    if not edits:
        return text
    written = [text[word.start : word.end] for word in old]
    placed = [_Placed(word.key, position) for position, word in enumerate(old)]
    for edit in sorted(edits, reverse=True):
        replaced = [at for at in range(edit.first, edit.end) if old[at].key not in spellings]
        hid_capitals = [written[at] for at in replaced if words.keys(written[at], cased=True) != [old[at].key]]
        new = words.keys(edit.text, cased=True)
        if text.isupper() or hid_capitals:
            like = text if text.isupper() else hid_capitals[0]
            new = [key if key in spellings else words.cased_like(like, key) for key in new]
        placed[edit.first : edit.end] = [_Placed(key, None) for key in new]

    def spell(word: _Placed, _: _Placed | None) -> str:
        return spellings.get(word.key, word.key) if word.position is None else written[word.position]

    return _join(text, old, placed, spell)


def _join(text: str, old: Sequence[Word], placed: Sequence[_Placed], spell: Callable[..., str]) -> str:
    if not placed:
        return ""
    parts, spaces_marks = [text[: old[0].start]], bool(_SPACED_MARK.search(text))
    for before, word in zip([None, *placed], placed):
        if before is not None:
            parts.append(_gap(text, old, before, word, spaces_marks))
        parts.append(spell(word, before))
    return "".join(parts) + text[old[-1].end :]


def _gap(text: str, old: Sequence[Word], before: _Placed, word: _Placed, spaces_marks: bool) -> str:
    gap_after = gap_before = None  # the original's spacing after `before` and before `word`
    if before.position is not None and before.position + 1 < len(old):
        gap_after = text[old[before.position].end : old[before.position + 1].start]
    if word.position:
        gap_before = text[old[word.position - 1].end : old[word.position].start]
    if before.position is not None and word.position == before.position + 1:
        return gap_before or ""
    is_mark, follows_mark = not word.key[0].isalnum(), not before.key[0].isalnum()
    if is_mark and gap_before is not None:
        return gap_before
    if word.key in _CLOSING or before.key in _OPENING:
        return " " if spaces_marks else ""
    if follows_mark and gap_after is not None and before.key not in _CLOSING:
        return gap_after
    return gap_before or gap_after or " "


class _Speller:
    def __init__(self, text: str, old: Sequence[Word], spellings: Mapping[str, str]) -> None:
        self._fixed, self._written = spellings, [text[word.start : word.end] for word in old]
        self._is_all_caps = text.isupper()
        self._starts = {first_word(old, sentence) for sentence in words.sentences(text, old)}
        self._capitalises = any(self._written[start][0].isupper() for start in self._starts)
        has_capital = {  # only for words that could be written either way
            position: written[0].isupper()
            for position, (word, written) in enumerate(zip(old, self._written))
            if words.is_lexical(word.key) and not _is_always_capital(written)
        }
        capitals_inside = [capital for position, capital in has_capital.items() if position not in self._starts]
        self._is_title = bool(capitals_inside) and sum(capitals_inside) >= TITLE_CASE_SHARE * len(capitals_inside)
        # A word that moves keeps its spelling, unless its capital was only that of a sentence's start.
        self._moved = {word.key: self._inside_a_sentence(position) for position, word in enumerate(old)}
        # After a mark such as "..." or a quote, only the text's own next word tells whether a capital belongs there.
        self._capital_follows = {
            position: has_capital[position + 1]
            for position, word in enumerate(old)
            if not word.key[0].isalnum() and position + 1 in has_capital
        }

    def _inside_a_sentence(self, position: int) -> str:
        written = self._written[position]
        only_starts = position in self._starts and written[1:] == written[1:].lower() and not is_pronoun(written)
        return written.lower() if only_starts else written

    def __call__(self, word: _Placed, before: _Placed | None) -> str:
        if word.key in self._fixed:
            return self._fixed[word.key]
        follows_as_before = (before.position if before else -1) == (word.position or 0) - 1
        if word.position is not None and follows_as_before:
            return self._written[word.position]
        spelled = (
            self._moved.get(word.key, word.key) if word.position is None else self._inside_a_sentence(word.position)
        )
        if self._is_all_caps or word.is_all_caps:
            return spelled.upper()
        needs_capital = self._capitalises and (self._is_title or self._starts_after(before) or is_pronoun(spelled))
        return spelled[0].upper() + spelled[1:] if needs_capital else spelled

    def _starts_after(self, before: _Placed | None) -> bool:
        if before is None:
            return True
        if before.position in self._capital_follows:
            return self._capital_follows[before.position]
        return before.key in _SENTENCE_ENDS


def first_word(old: Sequence[Word], sentence: range) -> int:
    """The position of a sentence's first word, after any quote, bullet or emoji."""
    return next((position for position in sentence if old[position].key[0].isalnum()), sentence.start)


def _is_always_capital(word: str) -> bool:
    return is_pronoun(word) or (word.isupper() and len(word) > 1)


def is_pronoun(word: str) -> bool:
    return word.lower().replace("’", "'").partition("'")[0] == "i"
