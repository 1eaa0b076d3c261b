"""How the pair system rewrites: a beam search writes whole texts, and the markers help to choose among them."""

import difflib
import functools
import itertools
import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import words
from dam_jax.data.words import Edit
from dam_jax.models import decoding
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.interface import Example, Outcome, Proposal, Proposer
from dam_jax.style.systems.pairs.state import Model

MIN_SCORE = 0.1
_STYLE_WEIGHT = 2.0  # of the markers' log-probability of the wanted label, beside the model's of the text
_LEFT_ALONE = ("So", "Pi", "Pf")  # Unicode's categories of emoji, and of opening and closing quotes
# A search writes the vocabulary's first tokens, those of the training text and those of its sources. The list is
# padded to a multiple of this many, so that its length seldom needs a new compilation.
_COMMON_TOKENS = 4096
_ROOM_TO_GROW = 4  # tokens by which a rewrite may pass its source's bucket
# Where the model prefers to copy, the markers' probability of the wanted label says why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = 0.1, 0.7


class _Written(NamedTuple):
    rank: float
    score: float
    words: list[str]


def proposer(model: Model) -> Proposer:
    return functools.partial(_propose, model)


def _propose(model: Model, examples: Sequence[Example]) -> list[Outcome]:
    readable = [_readable_positions(model, example.words) for example in examples]
    shown = [
        Example([example.words[position] for position in positions], example.label)
        for example, positions in zip(examples, readable)
    ]
    return [
        _outcome(model, example, positions, hypotheses)
        for example, positions, hypotheses in zip(shown, readable, _decode(model, shown))
    ]


def _readable_positions(model: Model, sentence: Sequence[str]) -> list[int]:
    """The model never sees an emoji, a curly quote or a word that its tokenizer cannot spell, so those stay."""
    decode = model.state.backbone.tokenizer.decode

    def is_readable(word: str) -> bool:
        return unicodedata.category(word[0]) not in _LEFT_ALONE and words.keys(
            decode(seq2seq.tokens(model, [word]))
        ) == [word]

    return [position for position, word in enumerate(sentence) if is_readable(word)]


def _shortlist(model: Model, sources: Sequence[seq2seq.Tokens]) -> decoding.Shortlist:
    backbone = model.state.backbone
    in_training = seq2seq.tokens(model, [feature for feature in model.state.markers.rows if " " not in feature])
    is_needed = np.arange(backbone.config.vocab_size) < _COMMON_TOKENS
    is_needed[[backbone.config.end_id, *in_training, *itertools.chain(*sources)]] = True
    count = math.ceil(is_needed.sum() / _COMMON_TOKENS) * _COMMON_TOKENS
    tokens = np.sort(np.argsort(~is_needed, kind="stable")[:count]).astype(np.int32)
    return decoding.shortlisted(seq2seq.network(model, training=False), backbone.params, tokens)


def _decode(model: Model, examples: Sequence[Example]) -> list[list[seq2seq.Hypothesis]]:
    """Bucket by bucket, since a search's time grows with the length that it has room for."""
    end = model.state.backbone.config.end_id
    sources = [seq2seq.source(model, each.label, seq2seq.tokens(model, each.words)) for each in examples]
    shortlist = _shortlist(model, sources)
    bucket_of = np.searchsorted(model.buckets, [len(source) for source in sources])
    has_words = [any(map(words.is_lexical, example.words)) for example in examples]
    hypotheses: list[list[seq2seq.Hypothesis]] = [[] for _ in examples]
    for bucket, length in enumerate(model.buckets):
        numbers, limit = np.flatnonzero((bucket_of == bucket) & has_words), length + _ROOM_TO_GROW
        requests = [seq2seq.Request(sources[number], end, limit) for number in numbers]
        for number, found in zip(numbers, seq2seq.decode(model, requests, limit, among=shortlist)):
            hypotheses[number] = found
    return hypotheses


def _numbers(sentence: Sequence[str]) -> list[str]:
    return sorted(word for word in sentence if any(map(str.isdigit, word)))


def _outcome(
    model: Model, example: Example, positions: Sequence[int], hypotheses: Sequence[seq2seq.Hypothesis]
) -> Outcome:
    if not any(map(words.is_lexical, example.words)):
        return Outcome("no_style")
    by_wording: dict[tuple[str, ...], _Written] = {}
    for hypothesis in hypotheses:
        written = words.keys(model.state.backbone.tokenizer.decode(hypothesis.tokens))
        if any(map(words.is_lexical, written)) and _numbers(written) == _numbers(example.words):
            log_style = model.state.markers.log_probabilities(written)[example.label]
            log_p_per_token = hypothesis.log_probability / (len(hypothesis.tokens) + 1)
            rank = hypothesis.log_probability + _STYLE_WEIGHT * log_style
            by_wording.setdefault(tuple(written), _Written(rank, math.exp(log_style + log_p_per_token), written))
    ranked = sorted(by_wording.values(), reverse=True)

    if ranked and ranked[0].words == example.words:
        chance = math.exp(model.state.markers.log_probabilities(example.words)[example.label])
        if chance > _HAS_OTHER_STYLE:
            return Outcome("already" if chance >= _HAS_WANTED_STYLE else "no_style")
    proposals = [
        Proposal(_edits(example.words, positions, each.words), each.score)
        for each in ranked
        if each.words != example.words
    ]
    return Outcome("rewritten" if proposals else "failed", proposals)


def _edits(shown: Sequence[str], positions: Sequence[int], written: Sequence[str]) -> list[Edit]:
    """From the words that the model was shown, at these `positions`, to those that it wrote. The others stay."""
    edits = []
    for kind, first, end, new_first, new_end in difflib.SequenceMatcher(None, shown, written, False).get_opcodes():
        text = " ".join(written[new_first:new_end])
        if kind == "insert":
            at = positions[first - 1] + 1 if first else positions[0]
            edits.append(Edit(at, at, text))
        elif kind != "equal":
            edits.append(Edit(positions[first], positions[first] + 1, text))
            edits += [Edit(position, position + 1, "") for position in positions[first + 1 : end]]
    return edits
