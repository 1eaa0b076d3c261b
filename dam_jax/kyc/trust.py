"""How much of the counts head's correction to apply, chosen on training clients that it did not learn from."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dam_jax.kyc import inference
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.virtual import RowPool, TrainingSet, VirtualClient

LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)
# The most that is scored: virtual clients of one real one, and the rows and units of each of those.
_MOST_CLIENTS, _MOST_ROWS, _MOST_UNITS = 8, 200, 2000


def with_level(model: KycModel, level: float) -> KycModel:
    name = model.settings.head
    return model._replace(weights=model.weights | {name: model.weights[name] | {"trust": np.array(level, np.float32)}})


def gains(model: KycModel, held_out: TrainingSet, encoded: Sequence[Sequence[Encoded]]) -> list[np.ndarray]:
    """For each real client, its virtual clients' mean gain in the task's metric at each level."""
    gains_by_pool = defaultdict[int, list[list[float]]](list)
    for client in held_out.clients:
        pool = held_out.pools[client.pool]
        if not pool.is_recased and len(gains_by_pool[client.pool]) < _MOST_CLIENTS:
            gains_by_pool[client.pool].append(_gain_by_level(model, client, pool, encoded[client.pool]))
    return [np.mean(pool_gains, 0) for pool_gains in gains_by_pool.values()]


def _gain_by_level(model: KycModel, client: VirtualClient, pool: RowPool, encoded: Sequence[Encoded]) -> list[float]:
    rows = client.rows[:_MOST_ROWS]
    units_so_far = np.cumsum([encoded[row].text.units for row in rows])
    rows = rows[: np.searchsorted(units_so_far, _MOST_UNITS) + 1]
    truth, texts = [pool.scored[row] for row in rows], [encoded[row] for row in rows]
    task, registered = model.task_definition, inference.client_of(model, client.counts)
    scores = [task.measure(truth, inference.decide(with_level(model, level), texts, registered)) for level in LEVELS]
    return [task.gain(scores[0], score) for score in scores]


def choose(gains_by_client: Sequence[np.ndarray]) -> float:
    """The level with the best mean gain less its standard error: 0, unless there is evidence for more."""
    standard_errors = np.std(gains_by_client, 0) / max(len(gains_by_client) - 1, 1) ** 0.5
    return LEVELS[int(np.argmax(np.mean(gains_by_client, 0) - standard_errors))]
