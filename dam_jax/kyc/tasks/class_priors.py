"""How common each label is in a client's text, told from its word counts alone.

A ridge regression over virtual clients gives a first guess. It trusts the words whose rates follow the labels and
vary little between real clients, so topic words count for little. The guess is then shrunk towards the usual shares
by how far it missed on real clients that it had not seen.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

from dam_jax.kyc.tasks.interface import Estimator
from dam_jax.kyc.vocabulary import WordCounts

_WORDS = 3000  # the commonest, stop words among them: "not" and "but" are the best signs
_RIDGE = 0.1
_CLIP = 3  # standard deviations; one client's favourite word must not decide
_FOLDS = 5
_CAUTION = 1.3  # a new client may be stranger than any held out
_DEGREES_OF_FREEDOM = 4  # of the error's t distribution
_UNFITTED_LEFT_OUT = 0.25  # the last term's weight, for an estimator that learned from whole sketches and lacks it
_GRID = np.linspace(0.02, 0.98, 97)  # the shares that a label may have


def _rates(counts: WordCounts) -> np.ndarray:
    return counts.by_column[1:_WORDS] / max(counts.sketch.words, 1)


def _error_terms(counts: WordCounts) -> list[float]:
    """The squared error is a floor, a part that falls with the sketch's size, and one for the words it left out."""
    size = max(counts.sketch.words, 1)
    return [1, 1 / size, max(0, 1 - counts.by_column.sum() / size) ** 2]


def _regress(rates: np.ndarray, shares: np.ndarray) -> Estimator:
    centre, spread = rates.mean(0), rates.std(0) + 1e-7
    centred_rates, centred_shares = rates - centre, shares - shares.mean(0)
    explained = centred_shares @ np.linalg.lstsq(centred_shares, centred_rates, rcond=1e-6)[0]
    noise = (centred_rates - explained).std(0) + 0.05 * spread
    word_weights = explained.std(0) / noise**2
    word_weights /= np.linalg.norm(word_weights * spread) + 1e-12

    limit = _CLIP * spread
    scaled = centred_rates.clip(-limit, limit) * word_weights
    slopes = scaled.T @ np.linalg.solve(scaled @ scaled.T + _RIDGE * np.eye(len(scaled)), centred_shares)
    return {"centre": centre, "limit": limit, "slopes": word_weights[:, None] * slopes, "usual": shares.mean(0)}


def _guess(estimator: Estimator, rates: np.ndarray) -> np.ndarray:
    limit = estimator["limit"]
    return estimator["usual"] + (rates - estimator["centre"]).clip(-limit, limit) @ estimator["slopes"]


def fit(counts: Sequence[WordCounts], shares: np.ndarray, owners: Sequence[int]) -> Estimator:
    """From virtual clients: each one's counts, its label shares, and the real client that it was drawn from."""
    rates = np.stack([_rates(each) for each in counts])
    _, real_client = np.unique(owners, return_inverse=True)
    # With a single real client, its virtual ones are held out from each other.
    fold = (real_client if real_client.any() else np.arange(len(owners))) % _FOLDS
    squared_errors = np.ones(len(fold))
    for number in np.unique(fold):
        is_held = fold == number
        if not is_held.all():
            guessed = _guess(_regress(rates[~is_held], shares[~is_held]), rates[is_held])
            squared_errors[is_held] = ((guessed - shares[is_held]) ** 2).mean(1)
    error_terms = np.array(list(map(_error_terms, counts)))
    return _regress(rates, shares) | {"error": optimize.nnls(error_terms, squared_errors)[0]}


def log_ratios(estimator: Estimator, counts: WordCounts) -> np.ndarray:
    """Of each label's expected share to its usual one: by Bayes' rule, what to add to a classifier's logits.

    Beforehand, a client is as likely to have the usual shares as to have any others.
    """
    usual = estimator["usual"].clip(1e-3, 1 - 1e-3)[:, None]
    guess = _guess(estimator, _rates(counts))[:, None].clip(0, 1)
    variance = np.append(estimator["error"], _UNFITTED_LEFT_OUT)[:3] @ _error_terms(counts)
    error_scale = _CAUTION * np.sqrt(variance + 1e-4)

    # For each label, the possible shares are its usual one and then those of the grid.
    grid_prior = stats.beta.pdf(_GRID, len(usual) * usual, len(usual) * (1 - usual))
    prior = np.hstack([np.ones_like(usual), grid_prior / grid_prior.sum(1, keepdims=True)])
    possible = np.hstack([usual, np.broadcast_to(_GRID, grid_prior.shape)])
    squared_misses = ((guess - possible) / error_scale) ** 2
    posterior = prior * (1 + squared_misses / _DEGREES_OF_FREEDOM) ** (-(_DEGREES_OF_FREEDOM + 1) / 2)
    expected = (posterior * possible).sum(1) / posterior.sum(1)
    return np.log(expected / usual[:, 0])
