"""The reranker: a style classifier that is a logistic regression on a frozen sentence encoder.

Unlike the markers, it reads words in context, so it notices "not as bad" and a style that is only half changed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from dam_jax import models
from dam_jax.models.frozen import framing
from dam_jax.models.pretrained import load_helper
from dam_jax.models.weights import tensor_files
from dam_jax.style.classifiers import regression
from dam_jax.style.classifiers.embeddings import Encoder
from dam_jax.style.classifiers.markers import Sentence

# Both were tuned on retrieval and entailment, without sentiment data. Neither is the encoder that scores rewrites.
SMALL, BASE, NONE = "intfloat/e5-small-v2", "intfloat/e5-base-v2", "none"
_PRIOR_VARIANCE = 0.005
_ACCURACY_TOLERANCE = 0.025
_FOLDER, _HEAD = "reranker", "head.safetensors"


class Reranker(NamedTuple):
    encoder: Encoder
    head: dict[str, np.ndarray]  # empty until it is fitted

    def logits(self, features: np.ndarray) -> np.ndarray:
        return _standardised(self.head, features) @ self.head["weights"]

    def without_style(self, features: np.ndarray) -> np.ndarray:
        """Content embeddings: unit vectors with the directions that separate the labels projected out."""
        centred, weights = _standardised(self.head, features)[:, :-1], self.head["weights"][:-1]
        styles = np.linalg.qr(weights[:, 1:] - weights[:, :1])[0]
        return regression.normalised(centred - centred @ styles @ styles.T)

    def with_biases_added(self, biases: np.ndarray) -> "Reranker":
        weights = self.head["weights"]
        return self._replace(head=self.head | {"weights": np.vstack([weights[:-1], weights[-1] + biases])})

    def margins(self, sentences: Sequence[Sentence], labels: Sequence[int]) -> np.ndarray:
        return margins_of(self.logits(encode(self, sentences)), labels)


def new(name: str | None, default: str, backbone: models.Pretrained) -> Reranker | None:
    """The unfitted reranker that the setting `reranker` names. A byte-level model gets none unless one is named."""
    if name == NONE or not (name or backbone.has_subwords):
        return None
    encoder = load_helper(name, default, "bert", f'to train without a reranker, set reranker = "{NONE}"')
    return Reranker(Encoder(framing.with_its_prefix(encoder, name or default)), head={})


def margins_of(logits: np.ndarray, labels: Sequence[int]) -> np.ndarray:
    """The log-odds of each row's label against its likeliest rival."""
    is_own = np.eye(logits.shape[1], dtype=bool)[np.asarray(labels, int)]
    return logits[is_own] - np.where(is_own, -np.inf, logits).max(1)


def encode(reranker: Reranker, sentences: Sequence[Sentence], dtype: Any = None) -> np.ndarray:
    return reranker.encoder.embed([" ".join(sentence) for sentence in sentences], dtype)


def _standardised(head: dict[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    return np.hstack([(features - head["centre"]) / head["spread"], np.ones((len(features), 1))])


def fit(reranker: Reranker, sentences: Sequence[Sentence], labels: Sequence[int], classes: int) -> Reranker:
    return fit_features(reranker, encode(reranker, sentences), labels, classes, [_PRIOR_VARIANCE])


def fit_features(
    reranker: Reranker, features: np.ndarray, labels: Sequence[int], classes: int, variances: Sequence[float]
) -> Reranker:
    """Fits the head, with its present weights as the prior mean. Cross-validation picks one of the `variances`."""
    head = reranker.head or {
        "centre": features.mean(0),
        "spread": features.std(0) + 1e-6,
        "weights": np.zeros((features.shape[1] + 1, classes)),
    }
    inputs, prior = _standardised(head, features), head["weights"]
    variance = regression.select_prior_variance(inputs, labels, prior, variances, _ACCURACY_TOLERANCE)
    return reranker._replace(head=head | {"weights": prior + regression.fit_offset(inputs, labels, prior, variance)})


def save_in_run(reranker: Reranker | None, run: epath.Path) -> None:
    if reranker and reranker.head:
        models.save(reranker.encoder.model, run / _FOLDER)
        tensor_files.write(reranker.head, run / _FOLDER / _HEAD)


def load_from_run(run: epath.Path) -> Reranker | None:
    if not (run / _FOLDER).exists():
        return None
    encoder = Encoder(models.load(str(run / _FOLDER), kinds=["bert"]))
    return Reranker(encoder, tensor_files.read(run / _FOLDER / _HEAD))
