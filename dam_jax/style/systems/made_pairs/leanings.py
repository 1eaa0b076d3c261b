"""How far a sentence or a word leans towards a style.

A leaning is a classifier's margin, scaled so that it means the same for any data: about 1 for a sentence that clearly
has the style, 0 for one with none, and −1 for one that clearly has another.
"""

from collections.abc import Sequence

import numpy as np

from dam_jax.data.text import words
from dam_jax.style.model import ModelSpec
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.infill import reranker, training
from dam_jax.style.systems.infill.markers import Sentence
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.made_pairs.state import MadePairSettings, MadePairState, Model

_SOURCE_ROWS, _SHOTS = 1800, 1200  # the most that the reranker reads
# It is held close to the difference of the labels' means. A freer one learns a corpus's topics too, and then finds
# style in plain facts.
_PRIOR_VARIANCE = 0.0004
_CLEAR_SHARE = 0.25  # of the training sentences count as clearly having their style
_WORD_FRAME = ("it", "is")  # the encoder was trained on sentences, and reads a bare word less well
_USUAL_WORDS = 500


def init(spec: ModelSpec[MadePairSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    backbone = seq2seq.new_backbone(spec.system_settings, name, seed)
    unfitted = reranker.new(spec.system_settings.reranker, backbone)
    state = MadePairState(backbone, training.source_markers(sources, len(spec.labels)), unfitted, clear_margin=1.0)
    sampled = [each for examples in sources for each in training.sample(examples, _SOURCE_ROWS // len(sources))]
    return _fit_reranker(spec.with_state(state), sampled, rescales=True)


def fit_shots(model: Model, shots: Sequence[Example]) -> Model:
    """Both classifiers learn from the shots, with what they knew as their prior."""
    is_untrained = not model.state.markers.weights.any()
    refitted = model.with_state(model.state._replace(markers=training.shot_markers(shots, model.state.markers)))
    return _fit_reranker(refitted, training.sample(shots, _SHOTS), rescales=is_untrained)


def _fit_reranker(model: Model, examples: Sequence[Example], rescales: bool) -> Model:
    if not examples:
        return model
    sentences, labels = [each.words for each in examples], [each.label for each in examples]
    state = model.state
    if state.reranker:
        features = reranker.encode(state.reranker, sentences, seq2seq.operand_dtype(model))
        fitted = reranker.fit_features(state.reranker, features, labels, len(model.labels), _PRIOR_VARIANCE)
        state, logits = state._replace(reranker=fitted), fitted.logits(features)
    else:
        logits = _logits(model, sentences)
    clear_margin = max(float(np.quantile(reranker.margins_of(logits, labels), 1 - _CLEAR_SHARE)), 1e-6)
    return model.with_state(state._replace(clear_margin=clear_margin) if rescales else state)


def _logits(model: Model, sentences: Sequence[Sentence]) -> np.ndarray:
    state = model.state
    if not sentences:
        return np.zeros((0, len(model.labels)))
    if state.reranker:
        return state.reranker.logits(reranker.encode(state.reranker, sentences, seq2seq.operand_dtype(model)))
    return np.array([state.markers.log_probabilities(sentence) for sentence in sentences])


def of_sentences(model: Model, examples: Sequence[Example]) -> np.ndarray:
    """Of each example's words, towards its label."""
    logits = _logits(model, [example.words for example in examples])
    return reranker.margins_of(logits, [example.label for example in examples]) / model.state.clear_margin


def _word_logits(model: Model, vocabulary: Sequence[str]) -> np.ndarray:
    frame = _WORD_FRAME if model.state.reranker else ()
    logits = _logits(model, [[*frame, word] for word in vocabulary])
    return (logits - logits.mean(1, keepdims=True)) / model.state.clear_margin


def usual_word(model: Model) -> np.ndarray:
    """What `of_words` measures from. Most of a text's words have no style, so it is their median."""
    known = [feature for feature in model.state.markers.rows if words.is_lexical(feature)][:_USUAL_WORDS]
    return np.median(_word_logits(model, known or [""]), axis=0)


def of_words(model: Model, vocabulary: Sequence[str], usual: np.ndarray) -> np.ndarray:
    """`[words, labels]`, of each word out of any context."""
    return _word_logits(model, vocabulary) - usual
