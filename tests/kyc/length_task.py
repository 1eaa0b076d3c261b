"""A whole KYC task in one module, as docs/contributing.md describes.

It says whether a text is short or long. The answer is in the text itself, so its rows need no labels.
"""

import numpy as np

from dam_jax.kyc.heads import Correction
from dam_jax.kyc.tasks import bert, classify
from dam_jax.kyc.tasks.interface import Adaptation, Task, has_text

LABELS = ["short", "long"]


def is_long(document):
    return len(document.text.split()) > 3


def accuracy(truth, predictions):
    return 100 * np.mean([predicted["long"] == is_long(row) for row, predicted in zip(truth, predictions)])


def mean_length(vocabulary, estimator, counts):
    return np.array([counts.sketch.words / max(counts.sketch.texts, 1) - 3])


def shift(params, features, logits, digest, word_features):
    return params["slopes"] * digest


TASK = Task(
    encoder=bert.encoder(classify.tokenize, frozen_model="bert-tiny", tuned_model="bert-tiny", pooled=True),
    defaults={"window": 32, "head_steps": 30, "head_rate": 0.02, "head_units": 8, "folds": 0, "fine_tune": False},
    is_usable=has_text,
    has_answer=lambda document: True,
    needs="text",
    reads_labels=False,
    labels=lambda documents: LABELS,
    targets=lambda labels, vocabulary, document, text: np.array([int(is_long(document))]),
    predict=lambda labels, text, scores: {"long": bool(scores[0].argmax())},
    describe=lambda text, predicted: LABELS[predicted["long"]] + " text",
    metric="accuracy",
    compute_metric=accuracy,
    adaptation=Adaptation(Correction(shift, lambda key, sizes: {"slopes": np.zeros(2, "float32")}), mean_length),
)
