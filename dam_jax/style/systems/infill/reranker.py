"""A second opinion on a rewrite's style: a logistic regression on a frozen sentence encoder.

Unlike the markers, it reads words in context, so it notices "not as bad" and a style left half changed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from dam_jax import models
from dam_jax.models import reading, tensor_files
from dam_jax.style.systems.infill import regression
from dam_jax.style.systems.infill.markers import Sentence

# Tuned on retrieval and entailment, on no sentiment data; and not the encoder that judges rewrites.
DEFAULT, NONE = "intfloat/e5-small-v2", "none"
_PRIOR_VARIANCE = 0.005
_HEAD = "head.safetensors"


class Reranker(NamedTuple):
    encoder: models.Pretrained
    head: dict[str, np.ndarray]  # empty until it is fitted

    def margins(self, sentences: Sequence[Sentence], labels: Sequence[int]) -> np.ndarray:
        """The log-odds of each sentence's label against its likeliest rival."""
        logits = _standardised(self.head, _encode(self, sentences)) @ self.head["weights"]
        is_own = np.eye(logits.shape[1], dtype=bool)[np.asarray(labels)]
        return logits[is_own] - np.where(is_own, -np.inf, logits).max(1)


def _encode(reranker: Reranker, sentences: Sequence[Sentence]) -> np.ndarray:
    return reading.pooled(reranker.encoder, [" ".join(sentence) for sentence in sentences]).mean


def _standardised(head: dict[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    return np.hstack([(features - head["centre"]) / head["spread"], np.ones((len(features), 1))])


def fit(reranker: Reranker, sentences: Sequence[Sentence], labels: Sequence[int], classes: int) -> Reranker:
    """What it has already learned is the prior, as for the markers."""
    features = _encode(reranker, sentences)
    head = reranker.head or {
        "centre": features.mean(0),
        "spread": features.std(0) + 1e-6,
        "weights": np.zeros((features.shape[1] + 1, classes)),
    }
    shift = regression.shift(_standardised(head, features), labels, head["weights"], _PRIOR_VARIANCE)
    return reranker._replace(head=head | {"weights": head["weights"] + shift})


def save(reranker: Reranker, folder: epath.Path) -> None:
    models.save(reranker.encoder, folder)
    tensor_files.write(reranker.head, folder / _HEAD)


def load(folder: epath.Path) -> Reranker:
    return Reranker(models.load(str(folder), kinds=["bert"]), tensor_files.read(folder / _HEAD))
