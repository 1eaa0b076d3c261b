"""Gives each text one label. A sketch tells the client's label shares, which shift the logits by Bayes' rule."""

import itertools
from collections.abc import Sequence

import numpy as np

from dam_jax.data.checking import Document
from dam_jax.data.text import word_rules
from dam_jax.kyc.heads import Correction
from dam_jax.kyc.tasks import bert, label_shares, pieces
from dam_jax.kyc.tasks.interface import Prediction, SketchReading, Task, has_text, rounded
from dam_jax.kyc.trunks import TokenizedText, Trunk, Window
from dam_jax.kyc.vocabulary import Vocabulary

_WORDS_IN_A_PIECE = 4  # more than any text has on average, even where a character is a word


def tokenize(trunk: Trunk, vocabulary: Vocabulary, text: str) -> TokenizedText:
    """A long text keeps its opening quarter and its ending: 64 and 190 pieces of 256 (Sun et al. 2019)."""
    text, enough = word_rules.composed(text), _WORDS_IN_A_PIECE * trunk.window
    spans = list(word_rules.spans(text, vocabulary.word_rule))
    del spans[enough:-enough]
    cut = pieces.cut(trunk, text, spans, vocabulary.word_rule)
    body, room = list(itertools.chain(*cut.by_word)), cut.room(trunk.window)
    if len(body) > room:
        from_start = trunk.window // 4
        from_end = room - from_start
        body = body[:from_start] + body[-from_end:]
    tokens = cut.opening + body + cut.closing
    return TokenizedText([Window(tokens or [0], unit_places=[0])], words=[], spans=[])


def _targets(labels: list[str], vocabulary: Vocabulary, document: Document, text: TokenizedText) -> np.ndarray:
    """A label that training never saw has no number, and no prediction gets it right."""
    return np.array([labels.index(document.label) if document.label in labels else -1])


def _predict(labels: list[str], text: TokenizedText, scores: np.ndarray) -> Prediction:
    (log_p,) = scores
    best, probabilities = labels[log_p.argmax()], dict(zip(labels, map(rounded, np.exp(log_p))))
    return {"label": best, "probability": probabilities[best], "probabilities": probabilities}


def _accuracy(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    right = sum(document.label == predicted["label"] for document, predicted in zip(truth, predictions, strict=True))
    return 100 * right / len(truth)


TASK = Task(
    encoder=bert.encoder(tokenize, frozen_model="intfloat/e5-small-v2", tuned_model="bert-base-uncased", pooled=True),
    defaults=bert.DEFAULTS | {"window": 256, "head_steps": 400, "head_units": 16},
    # A classifier must be well calibrated for a change of label shares to move it rightly.
    frozen_defaults={"weight_penalty": 0.4},
    frozen_rows=8000,  # encoding them is nearly the whole cost of training
    is_usable=has_text,
    has_answer=lambda document: document.label is not None,
    needs="a label for each text",
    labels=lambda documents: sorted({str(document.label) for document in documents}),
    targets=_targets,
    predict=_predict,
    describe=lambda text, predicted: f"{predicted['label']} ({predicted['probability']:.0%})",
    metric="accuracy",
    measure=_accuracy,
    sketch_reading=SketchReading(
        correction=Correction(shift=lambda params, features, logits, log_ratios, word_features: log_ratios),
        evidence=lambda vocabulary, estimator, counts: label_shares.log_ratios(estimator, counts),
        fit_estimator=label_shares.fit,
        varies_label_shares=True,
    ),
)
