"""Cross-validated shrinkage of the counts head's correction.

The correction is multiplied by a shrinkage factor from 0 (sketches are ignored) to 1 (it is applied in full). The
factor is chosen by the gain on clients that were held out while the correction was trained.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from dam_jax.kyc import inference
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.virtual import RowPool, TrainingSet, VirtualClient

FACTORS = (0.0, 0.25, 0.5, 0.75, 1.0)
MIN_CLIENTS = 3  # held-out clients; fewer cannot show that a correction generalises
_CONFIDENCE = 0.84  # of the one-sided t-test for a gain; with many clients, that is one standard error
# Limits on the cost of validation: virtual clients per real one, and rows, units and logits per virtual client.
_MAX_CLIENTS, _MAX_ROWS, _MAX_UNITS, _MAX_LOGITS = 8, 200, 2000, 10**7


class Gains(NamedTuple):
    """For each held-out client, its virtual clients' mean gain in the task's metric at each of `FACTORS`."""

    as_written: list[np.ndarray]
    recased: list[np.ndarray]  # for the copies in lower, upper or title case


def with_correction(model: KycModel, params: Params) -> KycModel:
    return model._replace(weights=model.weights | {model.settings.head: params})


def with_factor(model: KycModel, factor: float, recased_factor: float | None = None) -> KycModel:
    factors = {"trust": factor, "recased_trust": factor if recased_factor is None else recased_factor}  # stored keys
    stored = {name: np.array(value, np.float32) for name, value in factors.items()}
    return with_correction(model, model.weights[model.settings.head] | stored)


def gains(model: KycModel, held_out: TrainingSet, encoded: Sequence[Sequence[Encoded]]) -> Gains:
    gains_by_pool = defaultdict[int, list[list[float]]](list)
    for client in held_out.clients:
        if len(gains_by_pool[client.pool]) < _MAX_CLIENTS:
            pool = held_out.pools[client.pool]
            gains_by_pool[client.pool].append(_gain_by_factor(model, client, pool, encoded[client.pool]))
    result = Gains([], [])
    for index, pool_gains in gains_by_pool.items():
        (result.recased if held_out.pools[index].is_recased else result.as_written).append(np.mean(pool_gains, 0))
    return result


def _gain_by_factor(model: KycModel, client: VirtualClient, pool: RowPool, encoded: Sequence[Encoded]) -> list[float]:
    max_units = min(_MAX_UNITS, _MAX_LOGITS // model.backbone.config.vocab_size) if model.predicts_words else _MAX_UNITS
    rows = client.rows[:_MAX_ROWS]
    # A language model can be scored on a row's first windows, so one long row need not use up all the units.
    texts = [_first_windows(encoded[row]) if model.predicts_words else encoded[row] for row in rows]
    count = np.searchsorted(np.cumsum([each.text.units for each in texts]), max_units) + 1
    truth, texts = [pool.scored[row] for row in rows[:count]], texts[:count]
    task, registered = model.task_definition, inference.embed_client(model, client.counts)
    scores = [
        task.compute_metric(truth, inference.predict_encoded(with_factor(model, factor), texts, registered))
        for factor in FACTORS
    ]
    return [task.gain(scores[0], score) for score in scores]


def _first_windows(row: Encoded) -> Encoded:
    text = row.text.part(0, 2)
    return Encoded(text, row.features[: text.units])


class Choice(NamedTuple):
    correction: str
    factor: float
    recased_factor: float


def choose(gains_by_correction: Mapping[str, Gains], slope_ratio: float = 1.0) -> Choice:
    """The correction and factors with the largest expected gain.

    A factor must have a significant gain on the held-out clients; if none has, it is 0. As a function of the factor,
    the gain is a linear term, for the information in the sketch, minus a loss from overshooting. For a new client the
    linear term is taken to be `slope_ratio` times the held-out clients'.
    """

    def expected_gains(by_client: Sequence[np.ndarray]) -> np.ndarray:
        if len(by_client) < MIN_CLIENTS:
            return np.zeros(len(FACTORS))
        means = np.mean(by_client, 0)
        margins = stats.t.ppf(_CONFIDENCE, len(by_client) - 1) * stats.sem(by_client, 0)
        linear_term = max(means[1], 0) / FACTORS[1] * np.array(FACTORS)
        return np.where(means > margins, means + (slope_ratio - 1) * linear_term, 0)

    name, best = max(gains_by_correction.items(), key=lambda each: expected_gains(each[1].as_written).max())
    return Choice(name, *(FACTORS[expected_gains(by_client).argmax()] for by_client in best))
