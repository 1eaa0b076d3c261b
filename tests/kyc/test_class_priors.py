"""The shift of a classifier's logits, for clients whose words say more or less about their class priors."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from dam_jax.kyc.tasks import class_priors
from dam_jax.kyc.vocabulary import WordCounts

# The estimated prior of the second class is the frequency of the first word, with a standard error of 0.06.
ESTIMATOR = {
    "centre": np.array([0.5, 0.5]),
    "limit": np.ones(2),
    "slopes": np.array([[-1.0, 1.0], [0.0, 0.0]]),
    "usual": np.array([0.5, 0.5]),
    "error": np.array([0.06**2, 0, 0]),
}


def shift(percent):
    counts = WordCounts(SimpleNamespace(words=100), Counter(), np.array([0, percent, 100 - percent]))
    return class_priors.log_ratios(ESTIMATOR, counts)


@pytest.mark.parametrize("percent", [40, 47, 50, 56, 60])
def test_an_estimate_within_its_error_of_the_training_priors_shifts_nothing(percent):
    assert shift(percent).tolist() == [0, 0]


@pytest.mark.parametrize("percent", [10, 20, 80, 90])
def test_a_clear_estimate_shifts_the_priors_most_of_the_way(percent):
    priors = 0.5 * np.exp(shift(percent))
    assert priors.sum() == pytest.approx(1)
    assert 0.6 < (priors[1] - 0.5) / (percent / 100 - 0.5) < 1
