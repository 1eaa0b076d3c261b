"""Cuts a text into an encoder's pieces, and says which of them belong to which word."""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from dam_jax.data import counting
from dam_jax.data.text import word_rules
from dam_jax.kyc.backbones import Backbone
from dam_jax.models.frozen import framing

Span = tuple[int, int]

_SPACES = ("▁", "Ġ")  # the piece for a space that joins no letter, in SentencePiece and in GPT-2's bytes


class Pieces(NamedTuple):
    opening: list[int]  # [CLS]
    by_word: list[list[int]]
    closing: list[int]  # [SEP]
    words: list[str]
    spans: Sequence[Span]

    def room(self, window: int) -> int:
        return window - len(self.opening) - len(self.closing)


def cut(backbone: Backbone, text: str, spans: Sequence[Span], rule: word_rules.Rule) -> Pieces:
    """`spans` are those of the words to read."""
    assert backbone.tokenizer is not None
    (opening, closing), longest = framing.frame_of(backbone.tokenizer), counting.MAX_WORD_LENGTH + 1
    words = [word_rules.composed(text[start:end])[:longest] for start, end in spans]
    if rule == 1:
        return Pieces(opening, [_alone(backbone.tokenizer, word) for word in words], closing, words, spans)
    return _in_context(backbone.tokenizer, Pieces(opening, [], closing, words, spans))


@functools.lru_cache(maxsize=2**17)
def _alone(tokenizer: Tokenizer, word: str) -> list[int]:
    return tokenizer.encode(word, add_special_tokens=False).ids or [0]


def _is_a_picture(word: str) -> bool:
    return unicodedata.category(word[0]) == "So"


def _spaced(words: Sequence[str], spans: Sequence[Span]) -> list[str]:
    """With a space before each word that had any. An emoji stands apart, or BERT would not know its neighbour."""
    is_apart = (
        before[1] < after[0] or _is_a_picture(first) or _is_a_picture(second)
        for (first, before), (second, after) in itertools.pairwise(zip(words, spans))
    )
    return [" " * apart + word for word, apart in zip(words, itertools.chain([False], is_apart))]


def _in_context(tokenizer: Tokenizer, uncut: Pieces) -> Pieces:
    """As the encoder saw text in its training. Words that share a piece become one, and a word with none is dropped."""
    spaced = _spaced(uncut.words, uncut.spans)
    word_ends = list(itertools.accumulate(map(len, spaced)))
    (encoded,) = tokenizer.encode_batch(["".join(spaced)], add_special_tokens=False)  # lets other threads run
    spaces = {tokenizer.token_to_id(space) for space in _SPACES}
    opening, by_word, joined = list(uncut.opening), list[list[int]](), list[range]()
    for piece, (start, end) in zip(encoded.ids, encoded.offsets):
        if piece in spaces:  # it says nothing of the word after it, for which its first piece must stand
            (by_word[-1] if by_word else opening).append(piece)
            continue
        first, last = bisect.bisect_right(word_ends, start), bisect.bisect_left(word_ends, end)
        if joined and first < joined[-1].stop:
            by_word[-1].append(piece)
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, last + 1))
        else:
            by_word.append([piece])
            joined.append(range(first, max(first, last) + 1))
    words = ["".join(uncut.words[own.start : own.stop]) for own in joined]
    spans = [(uncut.spans[own[0]][0], uncut.spans[own[-1]][1]) for own in joined]
    return Pieces(opening, by_word, uncut.closing, words, spans)
