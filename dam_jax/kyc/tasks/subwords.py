"""Splits a text into an encoder's subword tokens, and aligns them with its words."""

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

_SPACES = ("▁", "Ġ")  # the token for a lone space, in SentencePiece and in GPT-2's byte-level BPE


class Subwords(NamedTuple):
    prefix: list[int]  # [CLS]
    by_word: list[list[int]]
    suffix: list[int]  # [SEP]
    words: list[str]
    spans: Sequence[Span]

    def capacity(self, window: int) -> int:
        return window - len(self.prefix) - len(self.suffix)


def align(backbone: Backbone, text: str, spans: Sequence[Span], rule: word_rules.Rule) -> Subwords:
    """`spans` are the words' character offsets. Under word rule 1, each word is tokenised on its own."""
    assert backbone.tokenizer is not None
    (prefix, suffix), longest = framing.frame_of(backbone.tokenizer), counting.MAX_WORD_LENGTH + 1
    words = [word_rules.composed(text[start:end])[:longest] for start, end in spans]
    if rule == 1:
        return Subwords(prefix, [_tokenize_word(backbone.tokenizer, word) for word in words], suffix, words, spans)
    return _tokenize_in_context(backbone.tokenizer, Subwords(prefix, [], suffix, words, spans))


@functools.lru_cache(maxsize=2**17)
def _tokenize_word(tokenizer: Tokenizer, word: str) -> list[int]:
    return tokenizer.encode(word, add_special_tokens=False).ids or [0]


def _is_symbol(word: str) -> bool:
    return unicodedata.category(word[0]) == "So"


def _spaced(words: Sequence[str], spans: Sequence[Span]) -> list[str]:
    """Puts a space before each word that had one, and around emoji, whose neighbours BERT would read as [UNK]."""
    is_apart = (
        before[1] < after[0] or _is_symbol(first) or _is_symbol(second)
        for (first, before), (second, after) in itertools.pairwise(zip(words, spans))
    )
    return [" " * apart + word for word, apart in zip(words, itertools.chain([False], is_apart))]


def _tokenize_in_context(tokenizer: Tokenizer, untokenized: Subwords) -> Subwords:
    """Tokenises the whole text, as in pretraining. Merges words that share a token, and drops those with none."""
    spaced = _spaced(untokenized.words, untokenized.spans)
    word_ends = list(itertools.accumulate(map(len, spaced)))
    (encoded,) = tokenizer.encode_batch(["".join(spaced)], add_special_tokens=False)  # it releases the GIL
    spaces = {tokenizer.token_to_id(space) for space in _SPACES}
    prefix, by_word, joined = list(untokenized.prefix), list[list[int]](), list[range]()
    for token, (start, end) in zip(encoded.ids, encoded.offsets):
        if token in spaces:  # a word is tagged at its first token, which must not be a lone space
            (by_word[-1] if by_word else prefix).append(token)
            continue
        first, last = bisect.bisect_right(word_ends, start), bisect.bisect_left(word_ends, end)
        if joined and first < joined[-1].stop:
            by_word[-1].append(token)
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, last + 1))
        else:
            by_word.append([token])
            joined.append(range(first, max(first, last) + 1))
    words = ["".join(untokenized.words[group.start : group.stop]) for group in joined]
    spans = [(untokenized.spans[group[0]][0], untokenized.spans[group[-1]][1]) for group in joined]
    return Subwords(prefix, by_word, untokenized.suffix, words, spans)
