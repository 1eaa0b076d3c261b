"""Cuts a text into the windows that a trunk reads. Only the classifier leaves any of it out."""

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from dam_jax.data import counting
from dam_jax.kyc.trunks import Trunk, Window
from dam_jax.kyc.vocabulary import UNKNOWN, Vocabulary

_TOKEN = re.compile(rf"{counting.LETTERS}|\S")  # a sketch's words, and every other visible character


class Cut(NamedTuple):
    """The windows' units, in order, are the text's."""

    windows: list[Window]
    words: list[str]  # one for each unit; the classifier has none
    spans: list[tuple[int, int]]

    @property
    def units(self) -> int:
        return sum(len(window.at) for window in self.windows)


@functools.lru_cache(maxsize=2**17)
def _pieces(tokenizer: Tokenizer, word: str) -> list[int]:
    # Word by word, so that text which spells a special token stays text.
    return tokenizer.encode(word, add_special_tokens=False).ids or [0]


def _framed(trunk: Trunk, words: Sequence[str]) -> tuple[list[int], list[list[int]], list[int]]:
    assert trunk.tokenizer is not None
    frame = trunk.tokenizer.encode("").ids
    return frame[:1], [_pieces(trunk.tokenizer, word[: counting.LONGEST_WORD + 1]) for word in words], frame[1:]


def for_classifier(trunk: Trunk, vocabulary: Vocabulary, text: str) -> Cut:
    """A long text keeps its opening quarter and its ending: 64 and 190 pieces of 256 (Sun et al. 2019)."""
    opening, pieces, closing = _framed(trunk, _TOKEN.findall(counting.composed(text)))
    body, room, head = [*itertools.chain(*pieces)], trunk.window - len(opening + closing), trunk.window // 4
    kept = body if len(body) <= room else body[:head] + body[head - room :]
    return Cut([Window(opening + kept + closing or [0], [0])], [], [])


def for_tagger(trunk: Trunk, vocabulary: Vocabulary, text: str) -> Cut:
    """A word's first piece stands for it. Windows overlap, so that a word near an edge is read with its context."""
    matches = list(_TOKEN.finditer(text))
    words = [counting.composed(match[0]) for match in matches]
    opening, pieces, closing = _framed(trunk, words)
    room, context = trunk.window - len(opening + closing), trunk.window // 8
    pieces = [each[: room // 4] for each in pieces]
    body, starts = [*itertools.chain(*pieces)], [*itertools.accumulate(map(len, pieces), initial=0)]
    windows, first = [], 0
    while first < len(pieces):
        left = max(0, starts[first] - context)
        end = len(pieces) if len(body) - left <= room else bisect.bisect_right(starts, left + room - context) - 1
        at = [len(opening) + start - left for start in starts[first:end]]
        windows.append(Window(opening + body[left : left + room] + closing, at))
        first = end
    return Cut(windows, words, [match.span() for match in matches])


def for_language_model(trunk: Trunk, vocabulary: Vocabulary, text: str) -> Cut:
    """Each word is predicted from those before it. A later window first reads the end of the one before."""
    words = counting.words(text)
    fed, context = [UNKNOWN, *vocabulary.look_up(words[:-1]).tolist()], trunk.window // 5
    windows, first = [], 0
    while first < len(words):
        left = max(0, first - context)
        end = min(len(words), left + trunk.window)
        windows.append(Window(fed[left:end], list(range(first - left, end - left))))
        first = end
    return Cut(windows, words, [])
