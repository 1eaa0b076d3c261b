"""Which correction the counts head applies, and how much of it: chosen on clients that it did not learn from."""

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
MIN_CLIENTS = 3  # that must have been held out, to tell whether a correction carries over
_CONFIDENCE = 0.84  # that a gain is real; with many clients, that is one standard error above zero
# The most that is scored: virtual clients of one real one, and the rows, units and logits of each of those.
_MAX_CLIENTS, _MAX_ROWS, _MAX_UNITS, _MAX_LOGITS = 8, 200, 2000, 10**7


class Gains(NamedTuple):
    """For each held-out client, its virtual clients' mean gain in the task's metric at each level."""

    as_written: list[np.ndarray]
    recased: list[np.ndarray]  # where the client's text has lost its case


def with_correction(model: KycModel, params: Params) -> KycModel:
    return model._replace(weights=model.weights | {model.settings.head: params})


def with_factor(model: KycModel, factor: float, recased_factor: float | None = None) -> KycModel:
    factors = {"trust": factor, "recased_trust": factor if recased_factor is None else recased_factor}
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
    """The best for a new client, among those that surely help the held-out ones. Without evidence the levels are 0.

    A gain rises with the level as fast as the sketch has something to tell, and then bends down as the correction
    overshoots. For a new client the rise is taken to be `slope_ratio` times as steep, and the bend to be the same.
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
