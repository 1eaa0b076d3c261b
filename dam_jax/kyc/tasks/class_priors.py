"""Estimates a client's class priors from its word counts alone, a problem known as quantification.

A ridge regression, fitted on virtual clients, gives a point estimate. Each word is weighted by its signal-to-noise
ratio: how far its frequency follows the priors, against how much it varies otherwise, so topic words count for little.
The estimate is then shrunk towards the training priors, by its cross-validated error on held-out real clients.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

from dam_jax.kyc.tasks.interface import Estimator
from dam_jax.kyc.vocabulary import WordCounts

_WORDS = 3000  # the commonest, including stop words: "not" and "but" are the most predictive
_RIDGE = 0.1
_CLIP = 3  # standard deviations, so that one unusually frequent word cannot dominate
_FOLDS = 5
_ERROR_INFLATION = 1.3  # a new client may differ more from the training clients than any held-out one did
_DEGREES_OF_FREEDOM = 4  # of the error's t distribution
_DEFAULT_LEFT_OUT_ERROR = 0.25  # the third error term's coefficient, for stored estimators that have only two
_GRID = np.linspace(0.02, 0.98, 97)  # the values of a class prior over which the posterior is summed


def _frequencies(counts: WordCounts) -> np.ndarray:
    return counts.by_column[1:_WORDS] / max(counts.sketch.words, 1)


def _error_terms(counts: WordCounts) -> list[float]:
    """The squared error is modelled as linear in these: 1, 1 / words, and the squared fraction of words left out."""
    size = max(counts.sketch.words, 1)
    return [1, 1 / size, max(0, 1 - counts.by_column.sum() / size) ** 2]


def _regress(frequencies: np.ndarray, priors: np.ndarray) -> Estimator:
    mean, std = frequencies.mean(0), frequencies.std(0) + 1e-7
    centred_frequencies, centred_priors = frequencies - mean, priors - priors.mean(0)
    explained = centred_priors @ np.linalg.lstsq(centred_priors, centred_frequencies, rcond=1e-6)[0]
    noise = (centred_frequencies - explained).std(0) + 0.05 * std
    word_weights = explained.std(0) / noise**2
    word_weights /= np.linalg.norm(word_weights * std) + 1e-12

    limit = _CLIP * std
    scaled = centred_frequencies.clip(-limit, limit) * word_weights
    coefficients = scaled.T @ np.linalg.solve(scaled @ scaled.T + _RIDGE * np.eye(len(scaled)), centred_priors)
    return {"centre": mean, "limit": limit, "slopes": word_weights[:, None] * coefficients, "usual": priors.mean(0)}


def _point_estimate(estimator: Estimator, frequencies: np.ndarray) -> np.ndarray:
    limit = estimator["limit"]
    return estimator["usual"] + (frequencies - estimator["centre"]).clip(-limit, limit) @ estimator["slopes"]


def fit(counts: Sequence[WordCounts], priors: np.ndarray, owners: Sequence[int]) -> Estimator:
    """Fits the estimator to virtual clients' counts and class priors. `owners` has the pool of each."""
    frequencies = np.stack([_frequencies(each) for each in counts])
    _, real_client = np.unique(owners, return_inverse=True)
    # With a single real client, the folds are of its virtual clients.
    fold = (real_client if real_client.any() else np.arange(len(owners))) % _FOLDS
    squared_errors = np.ones(len(fold))
    for index in np.unique(fold):
        is_held = fold == index
        if not is_held.all():
            estimates = _point_estimate(_regress(frequencies[~is_held], priors[~is_held]), frequencies[is_held])
            squared_errors[is_held] = ((estimates - priors[is_held]) ** 2).mean(1)
    error_terms = np.array(list(map(_error_terms, counts)))
    return _regress(frequencies, priors) | {"error": optimize.nnls(error_terms, squared_errors)[0]}


def log_ratios(estimator: Estimator, counts: WordCounts) -> np.ndarray:
    """log(posterior mean of the client's class prior / training prior), which by Bayes' rule is added to the logits.

    The hyperprior is spike-and-slab: half of its mass is on the training prior, and half on a Beta distribution with
    that mean. The regression's error has a Student's t distribution. A class keeps its training prior unless the slab
    is the likelier half (the median probability model), since a slight shift only flips close calls at random.
    """
    training_priors = estimator["usual"].clip(1e-3, 1 - 1e-3)[:, None]
    estimate = _point_estimate(estimator, _frequencies(counts))[:, None].clip(0, 1)
    variance = np.append(estimator["error"], _DEFAULT_LEFT_OUT_ERROR)[:3] @ _error_terms(counts)
    error_scale = _ERROR_INFLATION * np.sqrt(variance + 1e-4)

    # For each class, the support is the training prior followed by the grid.
    slab = stats.beta.pdf(_GRID, len(training_priors) * training_priors, len(training_priors) * (1 - training_priors))
    hyperprior = np.hstack([np.ones_like(training_priors), slab / slab.sum(1, keepdims=True)])
    support = np.hstack([training_priors, np.broadcast_to(_GRID, slab.shape)])
    squared_errors = ((estimate - support) / error_scale) ** 2
    posterior = hyperprior * (1 + squared_errors / _DEGREES_OF_FREEDOM) ** (-(_DEGREES_OF_FREEDOM + 1) / 2)
    expected = (posterior * support).sum(1) / posterior.sum(1)
    has_shifted = posterior[:, 1:].sum(1) > posterior[:, 0]
    return np.where(has_shifted, np.log(expected / training_priors[:, 0]), 0.0)
