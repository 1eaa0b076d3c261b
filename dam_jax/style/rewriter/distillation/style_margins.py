"""Fits the style classifier, and measures how strongly a sentence has a style.

A margin is the log-odds of a label against its likeliest rival, under the reranker or, without one, the markers. It is
normalised to mean the same for any data: about 1 for a sentence that clearly has the style, 0 for one with none, and −1
for one that clearly has another.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.text import words
from dam_jax.errors import InputError
from dam_jax.style import casing, seq2seq
from dam_jax.style.classifiers import fitting, reranker
from dam_jax.style.classifiers.markers import Sentence
from dam_jax.style.model import ModelSpec
from dam_jax.style.records import Example
from dam_jax.style.rewriter.distillation.state import DistillationSettings, DistillationState, Model

CLEAR_WORD = 0.8  # a word with more of `against` than this clearly carries another style
_SOURCE_ROWS, _SHOTS = 1800, 1200  # the maximum numbers of sentences that the reranker is fitted on
# The reranker is regularised as strongly as its accuracy allows, which keeps it near the difference of the labels'
# means. With a weaker prior it learns the corpus's topics too, then sees style in plain facts and misses implied style.
_PRIOR_VARIANCES = (1e-5, 1e-4, 1e-3, 1e-2)
_CLEAR_SHARE = 0.25  # the share of the training sentences that count as clearly having their style
_SHOTS_TO_RESCALE = 200


def init(spec: ModelSpec[DistillationSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    _require_known_styles(spec)
    sources = [_sentences(examples) for examples in sources]
    backbone = seq2seq.new_backbone(spec.system_settings, name, seed)
    unfitted = reranker.new(spec.system_settings.reranker, reranker.BASE, backbone)
    sampled = [each for examples in sources for each in fitting.sample(examples, _SOURCE_ROWS // len(sources))]
    learned_casing = casing.learned([(each.text, each.label) for each in sampled], casing.Casing())
    markers = fitting.source_markers(sources, len(spec.labels))
    state = DistillationState(backbone, markers, unfitted, clear_margin=1.0, casing=learned_casing)
    return _fit_reranker(spec.with_state(state), sampled, rescales=True)


def fit_shots(model: Model, shots: Sequence[Example]) -> Model:
    """Refits both classifiers on the shots, with their present weights as the prior."""
    _require_known_styles(model)
    shots, state = _sentences(shots), model.state
    rescales = len(shots) >= _SHOTS_TO_RESCALE or not state.markers.weights.any()
    learned_casing = state.casing and casing.learned([(each.text, each.label) for each in shots], state.casing)
    markers = fitting.shot_markers(shots, state.markers)
    refitted = model.with_state(dataclasses.replace(state, markers=markers, casing=learned_casing))
    return _fit_reranker(refitted, fitting.sample(shots, _SHOTS), rescales)


def _require_known_styles(spec: ModelSpec[DistillationSettings]) -> None:
    if unknown := [label for label, _ in spec.system_settings.styles if label not in spec.labels]:
        raise InputError(f"styles describes {unknown[0]!r}, but the labels are {', '.join(spec.labels)}")


def _sentences(examples: Sequence[Example]) -> list[Example]:
    """Leaves out the user's pairs, since both sides of each are among the examples as sentences."""
    return [example for example in examples if not example.target]


def _fit_reranker(model: Model, examples: Sequence[Example], rescales: bool) -> Model:
    if not examples:
        return model
    sentences, labels = [each.words for each in examples], [each.label for each in examples]
    state = model.state
    if state.reranker:
        features = reranker.encode(state.reranker, sentences, seq2seq.operand_dtype(model))
        fitted = reranker.fit_features(state.reranker, features, labels, len(model.labels), _PRIOR_VARIANCES)
        if rescales and len(set(labels)) == len(model.labels):
            fitted = fitted.with_biases_added(_centring_biases(fitted.logits(features), labels))
        state, logits = dataclasses.replace(state, reranker=fitted), fitted.logits(features)
    else:
        logits = _logits(model, sentences)
    clear_margin = max(float(np.quantile(reranker.margins_of(logits, labels), 1 - _CLEAR_SHARE)), 1e-6)
    return model.with_state(dataclasses.replace(state, clear_margin=clear_margin) if rescales else state)


def _centring_biases(logits: np.ndarray, labels: Sequence[int]) -> np.ndarray:
    """Biases that put the decision boundary halfway between the labels' clear sentences.

    A logistic regression puts it among the mild sentences of whichever label has more of them. Complaints, for
    instance, have more plain narrative than praise has, so plain facts would be classified as complaints.
    """
    margins, own = reranker.margins_of(logits, labels), np.asarray(labels)
    clear = np.array([np.quantile(margins[own == label], 1 - _CLEAR_SHARE) for label in range(logits.shape[1])])
    return (clear.mean() - clear) / 2


class Assessment(NamedTuple):
    """The classifier's results for some sentences."""

    margin: np.ndarray  # each sentence's normalised margin for its label
    content: np.ndarray  # `[sentences, width]`: unit embeddings with style projected out; width 0 without a reranker


def _logits(model: Model, sentences: Sequence[Sentence]) -> np.ndarray:
    return np.array([model.state.markers.log_probabilities(sentence) for sentence in sentences])


def assess(model: Model, examples: Sequence[Example]) -> Assessment:
    sentences, fitted = [words.lowered(example.words) for example in examples], model.state.reranker
    content = np.zeros((len(examples), 0))
    if not examples:
        return Assessment(np.zeros(0), content)
    if fitted:
        features = reranker.encode(fitted, sentences, seq2seq.operand_dtype(model))
        logits, content = fitted.logits(features), fitted.without_style(features)
    else:
        logits = _logits(model, sentences)
    margins = reranker.margins_of(logits, [example.label for example in examples])
    return Assessment(margins / model.state.clear_margin, content)


def of_sentences(model: Model, examples: Sequence[Example]) -> np.ndarray:
    return assess(model, examples).margin


def against(model: Model, example: Example) -> np.ndarray:
    """Each word's contribution to the markers' log-odds against the example's label."""
    return model.state.markers.strengths_against(words.lowered(example.words), example.label)
