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

LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)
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


def with_level(model: KycModel, level: float, when_recased: float | None = None) -> KycModel:
    levels = {"trust": level, "recased_trust": level if when_recased is None else when_recased}
    stored = {name: np.array(value, np.float32) for name, value in levels.items()}
    return with_correction(model, model.weights[model.settings.head] | stored)


def gains(model: KycModel, held_out: TrainingSet, encoded: Sequence[Sequence[Encoded]]) -> Gains:
    gains_by_pool = defaultdict[int, list[list[float]]](list)
    for client in held_out.clients:
        if len(gains_by_pool[client.pool]) < _MAX_CLIENTS:
            pool = held_out.pools[client.pool]
            gains_by_pool[client.pool].append(_gain_by_level(model, client, pool, encoded[client.pool]))
    found = Gains([], [])
    for number, own in gains_by_pool.items():
        (found.recased if held_out.pools[number].is_recased else found.as_written).append(np.mean(own, 0))
    return found


def _gain_by_level(model: KycModel, client: VirtualClient, pool: RowPool, encoded: Sequence[Encoded]) -> list[float]:
    most = min(_MAX_UNITS, _MAX_LOGITS // model.backbone.config.vocab_size) if model.predicts_words else _MAX_UNITS
    rows = client.rows[:_MAX_ROWS]
    # A language model can be scored on a row's first windows, so one long row need not use up all the units.
    texts = [_opening(encoded[row]) if model.predicts_words else encoded[row] for row in rows]
    count = np.searchsorted(np.cumsum([each.text.units for each in texts]), most) + 1
    truth, texts = [pool.scored[row] for row in rows[:count]], texts[:count]
    task, registered = model.task_definition, inference.client_of(model, client.counts)
    scores = [task.measure(truth, inference.decide(with_level(model, level), texts, registered)) for level in LEVELS]
    return [task.gain(scores[0], score) for score in scores]


def _opening(row: Encoded) -> Encoded:
    text = row.text.part(0, 2)
    return Encoded(text, row.features[: text.units])


class Choice(NamedTuple):
    correction: str
    level: float
    when_recased: float


def choose(gains_by_correction: Mapping[str, Gains], novelty: float = 1.0) -> Choice:
    """The best for a new client, among those that surely help the held-out ones. Without evidence the levels are 0.

    A gain rises with the level as fast as the sketch has something to tell, and then bends down as the correction
    overshoots. For a new client the rise is taken to be `novelty` times as steep, and the bend to be the same.
    """

    def merits(own: Sequence[np.ndarray]) -> np.ndarray:
        if len(own) < MIN_CLIENTS:
            return np.zeros(len(LEVELS))
        means = np.mean(own, 0)
        margins = stats.t.ppf(_CONFIDENCE, len(own) - 1) * stats.sem(own, 0)
        rise = max(means[1], 0) / LEVELS[1] * np.array(LEVELS)
        return np.where(means > margins, means + (novelty - 1) * rise, 0)

    name, best = max(gains_by_correction.items(), key=lambda each: merits(each[1].as_written).max())
    return Choice(name, *(LEVELS[merits(own).argmax()] for own in best))
