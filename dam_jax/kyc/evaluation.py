"""Each client's score with its sketch and without."""

from typing import Any, Literal

from dam_jax.data import corpora
from dam_jax.data.corpora import Clients
from dam_jax.errors import InputError
from dam_jax.kyc import clients, features, inference, labels, unseen, virtual
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks.interface import Prediction
from dam_jax.runs import announcements


def evaluate(
    model: KycModel,
    folder: Clients,
    *,
    split: Literal["dev", "test"] = "test",
    limit: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Scores each client with its own sketch and without one.

    A client's `train` split is sketched. Without one, half of the rows are sketched and the rest are scored. No row
    that the run trained on is scored, so of a file that it was trained from, only the held-out part is.

    Args:
        model: What `load` returned.
        folder: The clients, given as for `train`.
        split: The split to score.
        limit: Only this many rows of each client are scored.
        seed: Chooses those rows, and the halves.

    Returns:
        The name of the `metric`, and under `clients` each one's `with_sketch`, `without_sketch`, `rows`, and whether
        it was `seen` in training. A client with labels that the model lacks also has `unknown_labels`, and one with
        rows that the run trained on has their number, `trained_on`. `not_scored` says why any other has no score.

    >>> rows = [("bax is joy", "up"), ("bax is woe", "down")]
    >>> evaluate(kyc.load(kyc_run), {"new": {"train": rows, "test": rows}})["clients"]["new"]["without_sketch"]
    100.0
    """
    found = corpora.clients_in(folder)
    paths = {name: path for name, client in found.items() if (path := corpora.find_split(client, split))}
    if not paths:
        raise InputError(f"no client has a {split} file")
    task, scores = model.task_definition, dict[str, dict[str, Any]]()
    trained = unseen.trained_keys(model, found)
    data = {name: clients.for_scoring(path, model.task, seed, trained=trained) for name, path in paths.items()}
    not_scored = {name: f"it has no {split} file" for name in found if name not in paths}
    not_scored |= {name: "the run trained on all its rows" for name, rows in data.items() if not rows.scored}
    unlabelled = (name for name, rows in data.items() if rows.scored and labels.are_missing(task, rows.scored[:limit]))
    not_scored |= dict.fromkeys(unlabelled, "its rows have no entity")
    for name, (sketched, scored, trained_on) in data.items():
        if name in not_scored:
            continue
        announcements.announce()
        rows = scored[:limit]
        client = inference.register(model, virtual.sketch_for(model, [row.text for row in sketched]))
        adapted: list[Prediction] = []
        plain: list[Prediction] = []
        for first in range(0, len(rows), inference.TEXTS_PER_BATCH):
            encoded = features.encode(model, [row.text for row in rows[first : first + inference.TEXTS_PER_BATCH]])
            adapted += inference.predict_encoded(model, encoded, client)
            plain += inference.predict_encoded(model, encoded, inference.ANONYMOUS)
        scores[name] = {
            "seen": name in model.clients,
            "with_sketch": task.compute_metric(rows, adapted),
            "without_sketch": task.compute_metric(rows, plain),
            "rows": len(rows),
        }
        if unknown := labels.unknown(task, model.labels, name, rows):
            scores[name]["unknown_labels"] = unknown
        if trained_on:
            scores[name]["trained_on"] = trained_on
    return {"metric": task.metric, "clients": scores} | ({"not_scored": not_scored} if not_scored else {})


def require_scores(result: dict[str, Any]) -> None:
    if not result["clients"]:
        name, reason = list(result["not_scored"].items())[-1]
        raise InputError(f"no client has rows to score; for {name}, {reason}. Give rows that the run has not seen")
