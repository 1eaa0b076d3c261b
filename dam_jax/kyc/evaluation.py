"""Each client's score with its sketch and without."""

from collections.abc import Sequence
from typing import Any, Literal

from dam_jax.data import corpora
from dam_jax.data.corpora import Location
from dam_jax.errors import InputError
from dam_jax.kyc import clients, features, inference, virtual
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks import TASKS, Prediction
from dam_jax.training import machine


def evaluate(
    model: KycModel,
    folder: Location | Sequence[Location],
    *,
    split: Literal["dev", "test"] = "test",
    limit: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """On every client in `folder` that has the split. `limit` scores that many rows of each, drawn by the seed."""
    found = corpora.clients_in(folder)
    paths = {name: path for name, client in found.items() if (path := corpora.find_split(client, split))}
    if not paths:
        raise InputError(f"no client has a {split} file")
    task, scores = TASKS[model.task], {}
    data = {name: clients.for_scoring(path, model.task, seed) for name, path in paths.items()}
    machine.announce()
    for name, (sketched, every) in data.items():
        rows, client = every[:limit], inference.register(model, virtual.sketch_for(model, [d.text for d in sketched]))
        fitted: list[Prediction] = []
        plain: list[Prediction] = []
        for first in range(0, len(rows), inference.TEXTS_PER_BATCH):
            encoded = features.encode(model, [row.text for row in rows[first : first + inference.TEXTS_PER_BATCH]])
            fitted += inference.decide(model, encoded, client)
            plain += inference.decide(model, encoded, inference.ANONYMOUS)
        scores[name] = {
            "seen": name in model.clients,
            "with_sketch": task.measure(rows, fitted),
            "without_sketch": task.measure(rows, plain),
            "rows": len(rows),
        }
    return {"metric": task.metric, "clients": scores}
