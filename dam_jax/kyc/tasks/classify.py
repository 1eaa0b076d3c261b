"""Text classification. The counts head corrects label shift, by adding the class priors' log-ratio to the logits."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from dam_jax.data.rows.checking import Document
from dam_jax.data.text import word_rules
from dam_jax.kyc.backbones import Backbone, TokenizedText, Window
from dam_jax.kyc.heads import Correction
from dam_jax.kyc.tasks import bert, class_priors, subwords
from dam_jax.kyc.tasks.interface import Adaptation, Prediction, Task, has_text, rounded
from dam_jax.kyc.vocabulary import Vocabulary


def tokenize(backbone: Backbone, vocabulary: Vocabulary, text: str) -> TokenizedText:
    """A long text is cut into windows of equal length, each of which is a unit with the text's label."""
    text = word_rules.composed(text)
    aligned = subwords.align(backbone, text, list(word_rules.spans(text, vocabulary.word_rule)), vocabulary.word_rule)
    body = list(itertools.chain(*aligned.by_word))
    count = max(1, math.ceil(len(body) / aligned.capacity(backbone.window)))
    parts = (body[len(body) * index // count : len(body) * (index + 1) // count] for index in range(count))
    windows = [Window(aligned.prefix + part + aligned.suffix or [0], unit_positions=[0]) for part in parts]
    return TokenizedText(windows, words=[], spans=[], is_empty=not text.strip())


def _targets(labels: list[str], vocabulary: Vocabulary, document: Document, text: TokenizedText) -> np.ndarray:
    """A label that was not in the training data gets the class -1, which no prediction matches."""
    return np.full(text.units, labels.index(document.label) if document.label in labels else -1)


def _predict(labels: list[str], text: TokenizedText, scores: np.ndarray) -> Prediction:
    if text.is_empty:
        return {"label": None, "probability": None, "probabilities": dict.fromkeys(labels)}
    log_p = special.log_softmax(scores.mean(0, dtype=float))
    best, probabilities = labels[log_p.argmax()], dict(zip(labels, map(rounded, np.exp(log_p))))
    return {"label": best, "probability": probabilities[best], "probabilities": probabilities}


def _describe(text: str, predicted: Prediction) -> str:
    return "no label" if predicted["label"] is None else f"{predicted['label']} ({predicted['probability']:.0%})"


def _accuracy(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    right = sum(document.label == predicted["label"] for document, predicted in zip(truth, predictions, strict=True))
    return 100 * right / len(truth)


TASK = Task(
    encoder=bert.encoder(tokenize, frozen_model="intfloat/e5-small-v2", tuned_model="bert-base-uncased", pooled=True),
    defaults=bert.DEFAULTS | {"window": 256, "head_steps": 400, "head_units": 16},
    # Correcting the class priors works only on calibrated probabilities, so the output layer is regularised.
    frozen_defaults={"weight_penalty": 0.4},
    is_usable=has_text,
    has_answer=lambda document: document.label is not None,
    needs="a label for each text",
    labels=lambda documents: sorted({str(document.label) for document in documents}),
    targets=_targets,
    predict=_predict,
    describe=_describe,
    metric="accuracy",
    compute_metric=_accuracy,
    adaptation=Adaptation(
        correction=Correction(shift=lambda params, features, logits, log_ratios, word_features: log_ratios),
        client_features=lambda vocabulary, estimator, counts: class_priors.log_ratios(estimator, counts),
        fit_estimator=class_priors.fit,
        varies_class_priors=True,
    ),
)
