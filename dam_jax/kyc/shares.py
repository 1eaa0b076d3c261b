"""How common each label is in a client's text, told from its word counts alone.

A ridge regression over virtual clients gives a first guess. It trusts the words whose rates follow the labels and
vary little between real clients, so topic words count for little. The guess is then shrunk towards the usual shares
by how far it missed on real clients that it had not seen.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

from dam_jax.kyc.vocabulary import Tally

_WORDS = 3000  # the commonest, stop words among them: "not" and "but" are the best signs
_RIDGE = 0.1
_CLIP = 3  # standard deviations; one client's favourite word must not decide
_FOLDS = 5
_CAUTION = 1.3  # a new client may be stranger than any held out
_TAIL = 4  # degrees of freedom of the error's t distribution
_GRID = np.linspace(0.02, 0.98, 97)

Estimator = dict[str, np.ndarray]


def _rates(tally: Tally) -> np.ndarray:
    return tally.counts[1:_WORDS] / max(tally.sketch.words, 1)


def _regress(rates: np.ndarray, shares: np.ndarray) -> Estimator:
    centre, spread, wanted = rates.mean(0), rates.std(0) + 1e-7, shares - shares.mean(0)
    explained = wanted @ np.linalg.lstsq(wanted, rates - centre, rcond=1e-6)[0]
    trust = explained.std(0) / ((rates - centre - explained).std(0) + 0.05 * spread) ** 2
    trust /= np.linalg.norm(trust * spread) + 1e-12
    scaled = (rates - centre).clip(-_CLIP * spread, _CLIP * spread) * trust
    slopes = scaled.T @ np.linalg.solve(scaled @ scaled.T + _RIDGE * np.eye(len(scaled)), wanted)
    return {"centre": centre, "limit": _CLIP * spread, "slopes": trust[:, None] * slopes, "usual": shares.mean(0)}


def _guess(estimator: Estimator, rates: np.ndarray) -> np.ndarray:
    limit = estimator["limit"]
    return estimator["usual"] + (rates - estimator["centre"]).clip(-limit, limit) @ estimator["slopes"]


def fit(tallies: Sequence[Tally], shares: np.ndarray, owners: Sequence[int]) -> Estimator:
    """From virtual clients: each one's counts, its label shares, and the real client that it was drawn from."""
    rates, real = np.stack([_rates(tally) for tally in tallies]), np.unique(owners, return_inverse=True)[1]
    fold = (real if real.any() else np.arange(len(real))) % _FOLDS
    errors = np.full(len(fold), 1.0)
    for held in (fold == number for number in np.unique(fold) if (fold != number).any()):
        errors[held] = ((_guess(_regress(rates[~held], shares[~held]), rates[held]) - shares[held]) ** 2).mean(1)
    # The squared error is a floor, plus a part that falls with the sketch's size.
    sizes = np.array([[1, 1 / max(tally.sketch.words, 1)] for tally in tallies])
    return _regress(rates, shares) | {"error": optimize.nnls(sizes, errors)[0]}


def log_ratios(estimator: Estimator, tally: Tally) -> np.ndarray:
    """Of each label's expected share to its usual one: by Bayes' rule, what to add to a classifier's logits.

    Beforehand, a client is as likely to have the usual shares as to have any others.
    """
    usual, guess = estimator["usual"].clip(1e-3, 1 - 1e-3)[:, None], _guess(estimator, _rates(tally))[:, None]
    # Where rare words were left out, their absence is no evidence, and the guess is that much less sure.
    size = max(tally.sketch.words, 1)
    variance = estimator["error"] @ [1, 1 / size] + max(0, 1 - tally.counts.sum() / size) ** 2 / 4
    scale = _CAUTION * np.sqrt(variance + 1e-4)
    others = stats.beta.pdf(_GRID, len(usual) * usual, len(usual) * (1 - usual))
    prior = np.hstack([np.ones_like(usual), others / others.sum(1, keepdims=True)])
    values = np.hstack([usual, np.broadcast_to(_GRID, others.shape)])
    posterior = prior * (1 + ((guess.clip(0, 1) - values) / scale) ** 2 / _TAIL) ** (-(_TAIL + 1) / 2)
    expected = (posterior * values).sum(1) / posterior.sum(1)
    return np.log(expected / usual[:, 0])
