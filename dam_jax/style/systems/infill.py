"""The default system: blank the words that carry style, and let T5 fill the blanks under the wanted style's prefix.

    style loss:  "negative: the soup was <0>."   ->  "<0> cold"      the blanks are the markers
    rec loss:    "negative: the <0> was cold."   ->  "<0> soup"      the blanks are anywhere

Both are likelihoods of real tokens, so the style cannot hide in the decoder's states.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dam_jax import models
from dam_jax.data import words
from dam_jax.style import markers, reranker
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import blanks, refill, seq2seq
from dam_jax.style.systems.blanks import Span
from dam_jax.style.systems.interface import Example, Losses, System, ablated
from dam_jax.style.systems.seq2seq import Pairs

_MARKER_ROWS, _SHOT_MARKER_ROWS = 20_000, 200_000  # the most of each source domain, and of the shots
_SOURCE_ROWS, _SHOT_ROWS = 2400, 6000  # the most that the reranker reads
_CLEAREST_SHARE = 0.7  # of a large domain's sentences are trained on; the rest have no clear marker to blank
_SMALL_DOMAIN = 200
_REC_SHARE = 0.25  # the rec loss's weight, and the share of a plain batch's sentences that enter it
_CUTS = (0.2, 0.8)  # words this strong, relative to the sentence's strongest, are blanked; drawn for each sentence
_WIDEN = 0.25  # how often a training blank takes a neighbour too, so that the model learns to write phrases
_GAP = 0.15  # how often one more blank hides nothing, so that the model learns when a word can simply go


class Batch(NamedTuple):
    rec: Pairs
    style: Pairs


def _markers(model: StyleModel) -> markers.Markers:
    assert model.markers is not None
    return model.markers


def _strengths(model: StyleModel, example: Example) -> np.ndarray:
    return _markers(model).word_strengths(*example, _markers(model).rival(*example))


def _init(model: StyleModel, backbone: str, domains: Sequence[Sequence[Example]], seed: int) -> StyleModel:
    model = seq2seq.with_backbone(model, backbone, seed)
    blanks.sentinels(model)  # refuses a tokenizer without them
    blank, name = markers.empty(len(model.labels)), model.settings.reranker
    fitted = [markers.fit(*_columns(_sample(examples, _MARKER_ROWS)), blank) for examples in domains]
    encoder = None
    if name != reranker.NONE and (name or model.has_subwords):
        encoder = models.load_or_warn(name, reranker.DEFAULT, "bert", "the markers alone will choose among rewrites")
    model = model._replace(
        markers=markers.agreed(fitted) if fitted else blank, reranker=encoder and reranker.Reranker(encoder, {})
    )
    return _teach_reranker(model, [each for rows in domains for each in _sample(rows, _SOURCE_ROWS // len(domains))])


def _meet(model: StyleModel, examples: Sequence[Example]) -> StyleModel:
    model = model._replace(markers=markers.fit(*_columns(_sample(examples, _SHOT_MARKER_ROWS)), _markers(model)))
    return _teach_reranker(model, _sample(examples, _SHOT_ROWS))


def _teach_reranker(model: StyleModel, examples: Sequence[Example]) -> StyleModel:
    if model.reranker is None or not examples:
        return model
    return model._replace(reranker=reranker.fit(model.reranker, *_columns(examples), len(model.labels)))


def _sample(examples: Sequence[Example], most: int) -> list[Example]:
    """At random: a stride would find one label only in a file where they alternate."""
    return [examples[i] for i in np.sort(np.random.default_rng(0).permutation(len(examples))[:most])]


def _columns(examples: Sequence[Example]) -> tuple[list[list[str]], list[int]]:
    return [example.words for example in examples], [example.label for example in examples]


def _select(model: StyleModel, examples: Sequence[Example]) -> list[Example]:
    selected = []
    for label in range(len(model.labels)):
        own = [example for example in examples if example.label == label and any(map(words.is_lexical, example.words))]
        own.sort(key=lambda example: -_strengths(model, example).max())
        selected += own[: max(_SMALL_DOMAIN, int(_CLEAREST_SHARE * len(own)))]
    return selected


def _batch(
    model: StyleModel, examples: Sequence[Example], domain: int, length: int, rng: np.random.Generator, alike: bool
) -> Batch:
    room = blanks.room(length)

    def marked(example: Example) -> list[int]:
        positions = blanks.strongest(_strengths(model, example), rng.uniform(*_CUTS))
        keys, neighbour = example.words, positions[0] + int(rng.choice((-1, 1), p=(0.7, 0.3)))
        widen = rng.random() < _WIDEN and 0 <= neighbour < len(keys) and words.is_lexical(keys[neighbour])
        return positions + [neighbour] * widen

    def anywhere(example: Example) -> list[int]:
        return rng.permutation([i for i, key in enumerate(example.words) if words.is_lexical(key)])[:2].tolist()

    def with_gap(keys: list[str], label: int, spans: list[Span]) -> list[Span]:
        at = int(rng.integers(len(keys)))
        wider = sorted([*spans, (at, at)])
        if rng.random() >= _GAP or len(wider) > blanks.MOST or any(first <= at <= end for first, end in spans):
            return spans
        fits = (
            len(blanks.blanked(model, keys, label, wider)) <= length and len(blanks.fills(model, keys, wider)) <= room
        )
        return wider if fits else spans

    def pairs(chosen: Sequence[Example], positions: Callable[[Example], list[int]]) -> Pairs:
        spans = [with_gap(*each, blanks.over(model, each.words, positions(each), room)) for each in chosen]
        sources = [blanks.blanked(model, *each, own) for each, own in zip(chosen, spans)]
        targets = [blanks.fills(model, each.words, own)[:room] for each, own in zip(chosen, spans)]  # cuts a long word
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


SYSTEM = System(_init, _meet, seq2seq.lengths, _select, _batch, _losses, refill.rewriter)
