"""A sentence with blanks, and their fills, as tokens. Training and rewriting must agree on both."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.style import seq2seq
from dam_jax.style.records import Example
from dam_jax.style.seq2seq import Model, Tokens

MAX_BLANKS = 3  # blanks in one sentence
# A sentinel is the token that stands for a blank. T5 has numbered ones. BART has one mask token, and a few spare tokens
# that its tokenizer never produces.
_SENTINEL_NAMES = (
    *(f"<extra_id_{number}>" for number in range(MAX_BLANKS + 1)),
    *("<mask>", "madeupword0000", "madeupword0001", "madeupword0002", "<|endoftext|>"),
)

Span = tuple[int, int]  # the first word, and the one after the last; equal for a gap between words


def sentinels(backbone: models.Pretrained) -> Tokens:
    return _sentinels(backbone.tokenizer, backbone.config.vocab_size)


@functools.lru_cache(maxsize=8)
def _sentinels(tokenizer: Tokenizer, vocab_size: int) -> Tokens:
    tokens = [
        token for token in map(tokenizer.token_to_id, _SENTINEL_NAMES) if token is not None and token < vocab_size
    ]
    if len(tokens) <= MAX_BLANKS:
        raise InputError(
            "the model's tokenizer has neither T5's <extra_id_N> tokens nor BART's spare ones; set --model"
        )
    return tokens[: MAX_BLANKS + 1]


def fill_room(length: int) -> int:
    """The token limit on the fills of a sentence of `length` tokens, sentinels included."""
    return max(6, length // 4 + 2)


def strongest(strengths: np.ndarray, cut: float) -> list[int]:
    """The position of the strongest word, and in order those with at least `cut` times its strength."""
    best, *others = np.argsort(-strengths, kind="stable").tolist()
    threshold = cut * strengths[best]
    return [best, *(position for position in others if strengths[position] >= threshold > 0)]


def runs(positions: Sequence[int]) -> list[Span]:
    """Merges neighbouring positions into spans."""
    firsts = sorted(position for position in set(positions) if position - 1 not in positions)
    ends = sorted(position + 1 for position in set(positions) if position + 1 not in positions)
    return list(zip(firsts, ends))


def spans_over(model: Model, words: list[str], positions: Sequence[int], room: int) -> list[Span]:
    """Blanks as many of `positions`, in order, as keep the fills within `room` tokens. The first is always blanked."""
    spans: list[Span] = []
    for count in range(1, len(positions) + 1):
        wider = runs(positions[:count])
        if spans and (len(wider) > MAX_BLANKS or len(fills(model, words, wider)) > room):
            break
        spans = wider
    return spans


def blanked(model: Model, example: Example, spans: Sequence[Span]) -> Tokens:
    """The encoder's input: the sentence with a sentinel in place of each span."""
    body, position = [], 0
    for sentinel, (first, end) in zip(sentinels(model.state.backbone), spans):
        body += [*seq2seq.tokens(model, example.words[position:first]), sentinel]
        position = end
    body += seq2seq.tokens(model, example.words[position:])
    return seq2seq.source(model, example.label, body)


def fills(model: Model, words: list[str], spans: Sequence[Span]) -> Tokens:
    """The decoder's target. As in T5's pretraining, one more sentinel closes the last fill."""
    all_sentinels, tokens = sentinels(model.state.backbone), []
    for sentinel, (first, end) in zip(all_sentinels, spans):
        tokens += [sentinel, *seq2seq.tokens(model, words[first:end])]
    return [*tokens, all_sentinels[len(spans)]]


def read_fills(model: Model, tokens: Tokens, count: int) -> list[str] | None:
    """Parses the tokens after the first sentinel into `count` fills. None if a sentinel is missing or misplaced."""
    backbone = model.state.backbone
    all_sentinels = sentinels(backbone)
    tokens = [all_sentinels[0], *tokens]
    places = [place for place, token in enumerate(tokens) if token in all_sentinels]
    if [tokens[place] for place in places] != all_sentinels[:count]:
        return None
    pieces = (tokens[start + 1 : end] for start, end in itertools.pairwise([*places, len(tokens)]))
    return [" ".join(backbone.tokenizer.decode(piece).lower().split()) for piece in pieces]
