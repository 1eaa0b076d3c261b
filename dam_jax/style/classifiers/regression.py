"""Logistic regression under a Gaussian prior with any mean. In scikit-learn, the mean is always zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

_FOLDS, _MIN_ROWS_TO_VALIDATE = 3, 30


def balanced(labels: Sequence[int], classes: int) -> np.ndarray:
    """One-hot rows, weighted so that every label counts equally."""
    wanted = np.eye(classes)[np.asarray(labels)]
    return wanted * (len(labels) / len(set(labels)) / (wanted @ wanted.sum(0)))[:, None]


def fit_offset(features: Any, labels: Sequence[int], centre: np.ndarray, variance: Any) -> np.ndarray:
    """The MAP weights minus the prior mean `centre`, of shape `[features, labels]`. `features` may be sparse."""
    wanted, scale = balanced(labels, centre.shape[1]), np.sqrt(variance)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        step = flat.reshape(centre.shape)
        log_p = special.log_softmax(features @ (centre + scale * step), axis=1)
        gradient = scale * (features.T @ (wanted.sum(1, keepdims=True) * np.exp(log_p) - wanted)) + step
        return (step**2).sum() / 2 - (wanted * log_p).sum(), gradient.ravel()

    best = optimize.minimize(objective, np.zeros(centre.size), jac=True, method="L-BFGS-B", options={"maxiter": 60})
    return scale * best.x.reshape(centre.shape)


def select_prior_variance(
    features: np.ndarray, labels: Sequence[int], centre: np.ndarray, variances: Sequence[float], tolerance: float
) -> float:
    """The smallest prior variance whose cross-validated accuracy is within `tolerance` of the best one's.

    Accuracy on a few rows is noisy, so the tolerance is at least its standard error (the one-standard-error rule).
    """
    wanted, fold_of = np.asarray(labels), np.random.default_rng(0).permutation(len(labels)) % _FOLDS

    def accuracy(variance: float) -> float:
        correct = 0
        for fold in np.unique(fold_of):
            is_held = fold_of == fold
            weights = centre + fit_offset(features[~is_held], wanted[~is_held].tolist(), centre, variance)
            correct += ((features[is_held] @ weights).argmax(1) == wanted[is_held]).sum()
        return correct / len(wanted)

    if len(variances) == 1 or len(labels) < _MIN_ROWS_TO_VALIDATE:
        return min(variances)
    accuracies = {variance: accuracy(variance) for variance in variances}
    best = max(accuracies.values())
    enough = best - max(tolerance, np.sqrt(best * (1 - best) / len(labels)))
    return min(variance for variance, own in accuracies.items() if own >= enough)


def normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
