"""A sentence with blanks, and their fills, as tokens. Training and rewriting must agree on both."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from dam_jax.errors import InputError
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.seq2seq import Tokens

MOST = 3  # in one sentence
# T5 has numbered sentinels. BART has one mask, and a few tokens that no text is ever cut into.
_SENTINELS = (
    *(f"<extra_id_{number}>" for number in range(MOST + 1)),
    *("<mask>", "madeupword0000", "madeupword0001", "madeupword0002", "<|endoftext|>"),
)

Span = tuple[int, int]  # the first word, and the one after the last; equal for a gap between words


def sentinels(model: StyleModel) -> Tokens:
    return _sentinels(model.backbone.tokenizer, model.backbone.config.vocab_size)


@functools.lru_cache(maxsize=8)
def _sentinels(tokenizer: Tokenizer, vocab_size: int) -> Tokens:
    tokens = [token for name in _SENTINELS if (token := tokenizer.token_to_id(name)) is not None and token < vocab_size]
    if len(tokens) <= MOST:
        raise InputError("the model's tokenizer has neither T5's <extra_id_N> tokens nor BART's spare ones")
    return tokens[: MOST + 1]


def room(length: int) -> int:
    """How many tokens the fills of a sentence of `length` tokens may take, sentinels included."""
    return max(6, length // 4 + 2)


def strongest(strengths: np.ndarray, cut: float) -> list[int]:
    """The strongest word, and in order those with at least `cut` times its strength."""
    order = np.argsort(-strengths, kind="stable").tolist()
    return order[:1] + [i for i in order[1:] if strengths[i] >= cut * strengths[order[0]] > 0]


def over(model: StyleModel, keys: list[str], positions: Sequence[int], tokens: int) -> list[Span]:
    """Blanks over as many of `positions`, in that order, as fills of so many `tokens` can spell."""
    spans: list[Span] = []
    for count in range(1, len(positions) + 1):
        chosen = set(positions[:count])
        wider = list(
            zip(sorted(i for i in chosen if i - 1 not in chosen), sorted(i + 1 for i in chosen if i + 1 not in chosen))
        )
        if spans and (len(wider) > MOST or len(fills(model, keys, wider)) > tokens):
            break
        spans = wider
    return spans


def blanked(model: StyleModel, keys: list[str], label: int, spans: Sequence[Span]) -> Tokens:
    body, position = [], 0
    for sentinel, (first, end) in zip(sentinels(model), spans):
        body += [*seq2seq.tokens(model, keys[position:first]), sentinel]
        position = end
    return seq2seq.source(model, label, body + seq2seq.tokens(model, keys[position:]))


def fills(model: StyleModel, keys: list[str], spans: Sequence[Span]) -> Tokens:
    """As in T5's pretraining, one more sentinel closes the last fill."""
    marks = sentinels(model)
    each = [[mark, *seq2seq.tokens(model, keys[first:end])] for mark, (first, end) in zip(marks, spans)]
    return [*itertools.chain(*each), marks[len(spans)]]


def read_fills(model: StyleModel, tokens: Tokens, count: int) -> list[str] | None:
    """From what follows the first sentinel. None unless it has the other blanks' sentinels, in order."""
    marks = sentinels(model)
    tokens = [marks[0], *tokens]
    places = [i for i, token in enumerate(tokens) if token in marks]
    if [tokens[i] for i in places] != marks[:count]:
        return None
    pieces = (tokens[a + 1 : b] for a, b in itertools.pairwise([*places, len(tokens)]))
    return [" ".join(model.backbone.tokenizer.decode(piece).lower().split()) for piece in pieces]
