"""The default system: blank the words that carry style, and let T5 fill the blanks under the wanted style's prefix.

    style loss:  "negative: the soup was <0>."   ->  "<0> cold"      the blanks are the markers
    rec loss:    "negative: the <0> was cold."   ->  "<0> soup"      the blanks are anywhere

Both are likelihoods of real tokens, so the style cannot hide in the decoder's states.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tokenizers import Tokenizer

from dam_jax.errors import InputError
from dam_jax.style import markers, words
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.interface import Example, Losses, System, ablated
from dam_jax.style.systems.seq2seq import Pairs, Tokens
from dam_jax.style.words import Edit

_MAX_BLANKS = 3
# T5 has numbered sentinels. BART has one mask, and a few tokens that no text is ever cut into.
_SENTINELS = (
    *(f"<extra_id_{number}>" for number in range(_MAX_BLANKS + 1)),
    *("<mask>", "madeupword0000", "madeupword0001", "madeupword0002", "<|endoftext|>"),
)
_MARKER_ROWS = 20_000  # of each source domain
_CLEAREST_SHARE = 0.7  # of a large domain's sentences are trained on; the rest have no clear marker to blank
_SMALL_DOMAIN = 200
_REC_SHARE = 0.25  # the rec loss's weight, and the share of a plain batch's sentences that enter it
_WIDEN = 0.25  # how often a training blank takes a neighbour too, so that the model learns to write phrases

# A rewrite tries the words at least this strong, relative to the sentence's strongest.
_CUTS = (1.0, 0.5, 0.2)
# A candidate scores log p(wanted style), plus these weights times its fills' log-likelihood and the words it changes.
_FLUENCY, _CHANGE = 0.05, -0.05

Span = tuple[int, int]


class Batch(NamedTuple):
    rec: Pairs
    style: Pairs


class Candidate(NamedTuple):
    edits: list[Edit]
    log_probability: float


def _markers(model: StyleModel) -> markers.Markers:
    assert model.markers is not None
    return model.markers


@functools.lru_cache(maxsize=8)
def _sentinels(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    tokens = [token for name in _SENTINELS if (token := tokenizer.token_to_id(name)) is not None and token < vocab_size]
    if len(tokens) <= _MAX_BLANKS:
        raise InputError("the model's tokenizer has neither T5's <extra_id_N> tokens nor BART's spare ones")
    return tokens


def _sentinel(model: StyleModel, number: int) -> int:
    return _sentinels(model.backbone.tokenizer, model.backbone.config.vocab_size)[number]


def _target_length(length: int) -> int:
    return max(6, length // 4 + 2)


def _strengths(model: StyleModel, keys: list[str], label: int, wanted: bool) -> np.ndarray:
    """How strongly each word marks `label`; or, if `label` is `wanted`, its likeliest rival."""
    others = np.arange(len(model.labels)) != label
    rival = int(np.where(others, _markers(model).log_probabilities(keys), -np.inf).argmax())
    strengths = _markers(model).strengths(keys, *((rival, label) if wanted else (label, rival)))
    return np.where([words.is_lexical(key) for key in keys], strengths, -np.inf)


def _strongest(strengths: np.ndarray, cut: float) -> list[int]:
    order = np.argsort(-strengths, kind="stable").tolist()
    return order[:1] + [i for i in order[1:] if strengths[i] >= cut * strengths[order[0]] > 0]


def _spans(model: StyleModel, keys: list[str], positions: Sequence[int], room: int) -> list[Span]:
    """Blanks over as many of `positions`, in that order, as a target of `room` tokens can spell."""
    spans: list[Span] = []
    for count in range(1, len(positions) + 1):
        chosen = set(positions[:count])
        wider = list(
            zip(sorted(i for i in chosen if i - 1 not in chosen), sorted(i + 1 for i in chosen if i + 1 not in chosen))
        )
        if spans and (len(wider) > _MAX_BLANKS or len(_fills(model, keys, wider)) > room):
            break
        spans = wider
    return spans


def _blanked(model: StyleModel, keys: list[str], label: int, spans: Sequence[Span]) -> Tokens:
    body, position = [], 0
    for number, (first, end) in enumerate(spans):
        body += [*seq2seq.tokens(model, keys[position:first]), _sentinel(model, number)]
        position = end
    return seq2seq.source(model, label, body + seq2seq.tokens(model, keys[position:]))


def _fills(model: StyleModel, keys: list[str], spans: Sequence[Span]) -> Tokens:
    """As in T5's pretraining, one more sentinel closes the last fill."""
    fills = [[_sentinel(model, n), *seq2seq.tokens(model, keys[first:end])] for n, (first, end) in enumerate(spans)]
    return [*itertools.chain(*fills), _sentinel(model, len(spans))]


def _init(model: StyleModel, domains: Sequence[Sequence[Example]], key: jax.Array) -> StyleModel:
    _sentinel(model, _MAX_BLANKS)
    blank = model._replace(markers=markers.empty(len(model.labels)))
    samples = [examples[:: math.ceil(len(examples) / _MARKER_ROWS)] for examples in domains]
    fitted = [_markers(_meet(blank, sample)) for sample in samples]
    return model._replace(markers=markers.average(fitted)) if fitted else blank


def _meet(model: StyleModel, examples: Sequence[Example]) -> StyleModel:
    sentences, labels = zip(*examples)
    return model._replace(markers=markers.fit(sentences, labels, _markers(model)))


def _select(model: StyleModel, examples: Sequence[Example]) -> list[Example]:
    selected = []
    for label in range(len(model.labels)):
        own = [example for example in examples if example.label == label and any(map(words.is_lexical, example.words))]
        own.sort(key=lambda example: -_strengths(model, example.words, label, wanted=False).max())
        selected += own[: max(_SMALL_DOMAIN, int(_CLEAREST_SHARE * len(own)))]
    return selected


def _batch(
    model: StyleModel, examples: Sequence[Example], length: int, rng: np.random.Generator, alike: bool = False
) -> Batch:
    room = _target_length(length)

    def marked(keys: list[str], label: int) -> list[int]:
        strengths = _strengths(model, keys, label, wanted=False)
        positions = _strongest(strengths, rng.uniform(_CUTS[-1], 0.8))
        neighbour = positions[0] + int(rng.choice((-1, 1), p=(0.7, 0.3)))
        widen = rng.random() < _WIDEN and 0 <= neighbour < len(keys) and words.is_lexical(keys[neighbour])
        return positions + [neighbour] * widen

    def anywhere(keys: list[str], label: int) -> list[int]:
        return rng.permutation([i for i, key in enumerate(keys) if words.is_lexical(key)])[:2].tolist()

    def pairs(chosen: Sequence[Example], positions_in: Any) -> Pairs:
        blanks = [(keys, label, _spans(model, keys, positions_in(keys, label), room)) for keys, label in chosen]
        sources = [_blanked(model, *blank) for blank in blanks]
        targets = [_fills(model, keys, spans)[:room] for keys, _, spans in blanks]  # one long word may not fit
        return Pairs(seq2seq.pad(model, sources, length), seq2seq.pad(model, targets, room))

    reconstructed = examples if alike else examples[: math.ceil(_REC_SHARE * len(examples))]
    return Batch(pairs(reconstructed, anywhere), pairs(examples, marked))


def _losses(model: StyleModel) -> Losses:
    net = seq2seq.network(model, training=True)

    def likelihood(params: Any, pairs: Pairs, key: jax.Array) -> jax.Array:
        return seq2seq.negative_log_likelihood(net, params, seq2seq.states(net, params, pairs, key), pairs.target)

    def rec(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        return _REC_SHARE * likelihood(params, batch.rec, key)

    def style(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        return likelihood(params, batch.style, key)

    first, second = ablated(rec, style, model.settings)
    return Losses(lambda *arguments: first(*arguments) + second(*arguments), first, second)


def candidates(model: StyleModel, examples: Sequence[Example]) -> list[list[Candidate]]:
    """For each sentence: itself, and every beam's fills for a few choices of blanks."""
    room = _target_length(model.buckets[-1])
    attempts = [(i, spans) for i, example in enumerate(examples) for spans in _choices(model, example, room)]
    sources = [_blanked(model, *examples[i], spans) for i, spans in attempts]
    stops = [_sentinel(model, len(spans)) for _, spans in attempts]
    found = [[Candidate([], 0.0)] for _ in examples]
    for (i, spans), beams in zip(attempts, seq2seq.decode(model, sources, stops, room + 2, model.settings.beams)):
        for tokens, log_probability in beams:
            texts = _read_fills(model, tokens, len(spans))
            if texts is not None:
                found[i].append(Candidate([Edit(*span, text) for span, text in zip(spans, texts)], log_probability))
    return found


def _choices(model: StyleModel, example: Example, room: int) -> Iterator[list[Span]]:
    strengths = _strengths(model, example.words, example.label, wanted=True)
    if strengths.max() > 0:
        distinct = {tuple(_spans(model, example.words, _strongest(strengths, cut), room)) for cut in _CUTS}
        yield from map(list, sorted(distinct))


def _read_fills(model: StyleModel, tokens: Tokens, blanks: int) -> list[str] | None:
    """None unless the tokens are each blank's sentinel in order, each followed by plain text."""
    tokenizer = model.backbone.tokenizer
    special = {*tokenizer.get_added_tokens_decoder(), *_sentinels(tokenizer, model.backbone.config.vocab_size)}
    marks = [i for i, token in enumerate(tokens) if token in special]
    if [tokens[i] for i in marks] != [_sentinel(model, n) for n in range(blanks)] or marks[0] != 0:
        return None
    return [
        " ".join(tokenizer.decode(tokens[a + 1 : b]).lower().split())
        for a, b in itertools.pairwise([*marks, len(tokens)])
    ]


def _rewrite(model: StyleModel, examples: Sequence[Example]) -> list[list[Edit]]:
    def best(example: Example, options: list[Candidate]) -> list[Edit]:
        def score(candidate: Candidate) -> float:
            style = _markers(model).log_probabilities(words.edited(example.words, candidate.edits))[example.label]
            changed = sum(edit.end - edit.first for edit in candidate.edits)
            return style + _FLUENCY * candidate.log_probability + _CHANGE * changed

        return max(options, key=score).edits

    return list(map(best, examples, candidates(model, examples)))


SYSTEM = System(_init, _meet, _select, _batch, _losses, _rewrite)
