"""How much of the counts head's correction to apply, chosen on training clients that it did not learn from."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dam_jax.kyc import heads, inference
from dam_jax.kyc.features import Encoded
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.stages import Lessons
from dam_jax.kyc.tasks import TASKS

LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)
_CLIENTS, _ROWS, _UNITS = 8, 200, 2000  # the most that is scored: virtual clients of a real one, and of each of those


def with_level(model: KycModel, level: float) -> KycModel:
    counts = model.weights[heads.COUNTS] | {"trust": np.array(level, np.float32)}
    return model._replace(weights=model.weights | {heads.COUNTS: counts})


def gains(model: KycModel, held_out: Lessons, encoded: Sequence[Sequence[Encoded]]) -> list[np.ndarray]:
    """For each real client, its virtual clients' mean gain in the task's metric at each level."""
    task, found = TASKS[model.task], defaultdict[int, list[list[float]]](list)
    for number, tally, rows, _ in held_out.clients:
        corpus = held_out.corpora[number]
        if corpus.recased or len(found[number]) == _CLIENTS:
            continue
        units = np.cumsum([encoded[number][row].cut.units for row in rows[:_ROWS]])
        kept, client = rows[:_ROWS][: np.searchsorted(units, _UNITS) + 1], inference.client_of(model, tally)
        truth, texts = [corpus.scored[row] for row in kept], [encoded[number][row] for row in kept]
        scores = [task.measure(truth, inference.decide(with_level(model, level), texts, client)) for level in LEVELS]
        found[number].append([task.gain(scores[0], score) for score in scores])
    return [np.mean(each, 0) for each in found.values()]


def choose(by_client: Sequence[np.ndarray]) -> float:
    """The level with the best mean gain less its standard error: 0, unless there is evidence for more."""
    return LEVELS[int(np.argmax(np.mean(by_client, 0) - np.std(by_client, 0) / max(len(by_client) - 1, 1) ** 0.5))]
