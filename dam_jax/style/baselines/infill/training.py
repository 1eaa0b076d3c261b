"""How the infill system learns: it fits its two classifiers, and trains T5 to fill blanks.

    style loss:  "negative: the soup was <0>."   ->  "<0> cold"      the blanks are the markers
    rec loss:    "negative: the <0> was cold."   ->  "<0> soup"      the blanks are anywhere

Both are likelihoods of real tokens, so the style cannot hide in the decoder's states.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from dam_jax.data.text import words
from dam_jax.style import seq2seq
from dam_jax.style.baselines.infill import blanks
from dam_jax.style.baselines.infill.blanks import Span
from dam_jax.style.baselines.infill.state import InfillSettings, InfillState, Model
from dam_jax.style.classifiers import reranker
from dam_jax.style.classifiers.fitting import sample, shot_markers, source_markers
from dam_jax.style.losses import Losses, TokenPairs
from dam_jax.style.model import ModelSpec
from dam_jax.style.records import Example
from dam_jax.style.seq2seq import Batch

_RERANKER_SOURCE_ROWS, _RERANKER_SHOTS = 2400, 6000  # the maximum numbers of sentences that it is fitted on

_CLEAREST_SHARE = 0.7  # the share of a large domain that is trained on; the rest has no clear marker to blank
_MIN_KEPT = 200  # sentences of each label, however weak their markers
_REC_SHARE = 0.25  # the rec loss's weight, and the share of a plain batch's sentences that enter it
_REC_WORDS = 2  # the number of words that are blanked for the rec loss
_CUT_RANGE = (0.2, 0.8)  # words above this share of their sentence's greatest strength are blanked; drawn per sentence
_WIDEN_CHANCE = 0.25  # a blank also covers a neighbour, so that the model learns to write phrases
_LEFT_AND_RIGHT = (0.7, 0.3)  # the probabilities that this neighbour is on the left and on the right
_GAP_CHANCE = 0.15  # an extra blank covers nothing, so that the model learns that a fill can be empty


def init(spec: ModelSpec[InfillSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    settings = spec.system_settings
    backbone = seq2seq.new_backbone(settings, name, seed)
    blanks.sentinels(backbone)  # refuses a tokenizer without them, before the slow work
    unfitted = reranker.new(settings.reranker, reranker.SMALL, backbone)
    state = InfillState(backbone, source_markers(sources, len(spec.labels)), unfitted)
    sampled = [example for examples in sources for example in sample(examples, _RERANKER_SOURCE_ROWS // len(sources))]
    return _fit_reranker(spec.with_state(state), sampled)


def fit_shots(model: Model, shots: Sequence[Example]) -> Model:
    """Refits both classifiers on the shots, with their present weights as the prior."""
    refitted = shot_markers(shots, model.state.markers)
    return _fit_reranker(
        model.with_state(dataclasses.replace(model.state, markers=refitted)), sample(shots, _RERANKER_SHOTS)
    )


def _fit_reranker(model: Model, examples: Sequence[Example]) -> Model:
    if model.state.reranker is None or not examples:
        return model
    sentences, labels = [example.words for example in examples], [example.label for example in examples]
    fitted = reranker.fit(model.state.reranker, sentences, labels, len(model.labels))
    return model.with_state(dataclasses.replace(model.state, reranker=fitted))


def _strengths(model: Model, example: Example) -> np.ndarray:
    """Each word's contribution to the log-odds of the example's own label."""
    rival = model.state.markers.rival(example.words, example.label)
    return model.state.markers.word_strengths(example.words, example.label, against=rival)


def select(model: Model, examples: Sequence[Example]) -> list[Example]:
    """For each label, the sentences with the strongest markers."""
    selected = []
    for label in range(len(model.labels)):
        usable = [each for each in examples if each.label == label and any(map(words.is_lexical, each.words))]
        usable.sort(key=lambda example: -_strengths(model, example).max())
        selected += usable[: max(_MIN_KEPT, int(_CLEAREST_SHARE * len(usable)))]
    return selected


def _marker_positions(model: Model, example: Example, rng: np.random.Generator) -> list[int]:
    positions = blanks.strongest(_strengths(model, example), rng.uniform(*_CUT_RANGE))
    neighbour = positions[0] + int(rng.choice((-1, 1), p=_LEFT_AND_RIGHT))
    can_widen = 0 <= neighbour < len(example.words) and words.is_lexical(example.words[neighbour])
    return [*positions, neighbour] if rng.random() < _WIDEN_CHANCE and can_widen else positions


def _random_positions(model: Model, example: Example, rng: np.random.Generator) -> list[int]:
    lexical = [position for position, word in enumerate(example.words) if words.is_lexical(word)]
    return rng.permutation(lexical)[:_REC_WORDS].tolist()


def _sometimes_with_a_gap(
    model: Model, example: Example, spans: list[Span], length: int, rng: np.random.Generator
) -> list[Span]:
    at = int(rng.integers(len(example.words)))
    with_gap = sorted([*spans, (at, at)])
    touches_a_blank = any(first <= at <= end for first, end in spans)
    if rng.random() >= _GAP_CHANCE or len(with_gap) > blanks.MAX_BLANKS or touches_a_blank:
        return spans
    source_fits = len(blanks.blanked(model, example, with_gap)) <= length
    fills_fit = len(blanks.fills(model, example.words, with_gap)) <= blanks.fill_room(length)
    return with_gap if source_fits and fills_fit else spans


def _blanked_pairs(
    model: Model,
    examples: Sequence[Example],
    choose_positions: Callable[[Model, Example, np.random.Generator], list[int]],
    length: int,
    rng: np.random.Generator,
) -> TokenPairs:
    room, sources, targets = blanks.fill_room(length), [], []
    for example in examples:
        spans = blanks.spans_over(model, example.words, choose_positions(model, example, rng), room)
        spans = _sometimes_with_a_gap(model, example, spans, length, rng)
        sources.append(blanks.blanked(model, example, spans))
        targets.append(blanks.fills(model, example.words, spans)[:room])  # a single long word may need cutting
    return TokenPairs(seq2seq.pad(model, sources, length), seq2seq.pad(model, targets, room))


def batch(
    model: Model, examples: Sequence[Example], domain: int, length: int, rng: np.random.Generator, same_shapes: bool
) -> Batch:
    reconstructed = examples if same_shapes else examples[: math.ceil(_REC_SHARE * len(examples))]
    return Batch(
        rec=_blanked_pairs(model, reconstructed, _random_positions, length, rng),
        style=_blanked_pairs(model, examples, _marker_positions, length, rng),
    )


def losses(model: Model) -> Losses:
    return seq2seq.likelihood_losses(model, rec_weight=_REC_SHARE)
