"""One run's scores on each client, and the further measurements that the figures and controls need."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dam_jax import kyc
from dam_jax.data import corpora
from dam_jax.data.rows.checking import Document
from dam_jax.data.text import word_rules
from dam_jax.kyc import clients, features, inference, virtual
from dam_jax.kyc.unseen import trained_keys

SIZES = (500, 5000)  # words in a smaller sketch
OPENING_WORDS = 20
SHARES = (0.1, 0.8, 0.9)  # class priors of a classifier's last label, which for sentiment is "positive"


class Case(NamedTuple):
    sketched: list[Document]
    scored: list[Document]


def cases(
    model: kyc.KycModel, folder: Path, split: str, seen_rows: int | None, unseen_rows: int | None = None
) -> dict[str, Case]:
    """Each client's rows as `dam kyc evaluate` divides them. Sketched rows keep their labels, for resampling."""
    given, found = corpora.clients_in(folder), {}
    trained = trained_keys(model, given) if split == "test" else set()  # only the heads train on dev
    for name, client in given.items():
        if path := corpora.find_split(client, split):
            sketched, scored, _ = clients.for_scoring(path, model.task, 0, labelled=True, trained=trained)
            row_limit = seen_rows if name in model.clients else unseen_rows
            found[name] = Case(clients.shuffled(sketched), scored[:row_limit])
    return {name: case for name, case in found.items() if case.scored}


def _label_counts(predictions: Sequence[dict[str, Any]]) -> dict[str, int]:
    return Counter(row["label"] for each in predictions for row in each.get("entities", [each]) if "label" in row)


def scores(model: kyc.KycModel, given: dict[str, Case], thorough: bool) -> dict[str, Any]:
    """For unseen clients, `thorough` adds controls: smaller sketches, another client's sketch, and lower-cased text."""
    encoded = features.encode_cached(model, [[row.text for row in case.scored] for case in given.values()])
    unseen, found = [name for name in given if name not in model.clients], {}
    for (name, case), texts in zip(given.items(), encoded):
        adapted, plain = _predict(model, texts, case.sketched), _predict(model, texts, [])
        true = [e.label for row in case.scored for e in row.entities or ()] or [r.label for r in case.scored if r.label]
        found[name] = {
            "seen": name not in unseen,
            "rows": len(case.scored),
            "with_sketch": _measure(model, case.scored, adapted),
            "without_sketch": _measure(model, case.scored, plain),
            "labels": {
                "true": Counter(true),
                "with_sketch": _label_counts(adapted),
                "without_sketch": _label_counts(plain),
            },
            "mean_words": round(np.mean([len(word_rules.words(row.text)) for row in case.scored]), 1),
        }
        if name in unseen and model.task_definition.adaptation.varies_class_priors:
            found[name]["shares"] = {str(share): _at_share(model, case, texts, plain, share) for share in SHARES}
        if thorough and model.predicts_words:
            found[name]["openings"] = _on_openings(model, case)
        if name in unseen and thorough:
            others = unseen if len(unseen) > 1 else list(given)
            found[name] |= _controls(model, case, texts, given[others[others.index(name) - 1]])
    return found


def _predict(model: kyc.KycModel, texts: Sequence[features.Encoded], sketched: Sequence[Document]) -> list[Any]:
    counts = sketched and model.vocabulary.count(virtual.sketch_for(model, [row.text for row in sketched]))
    client = inference.embed_client(model, counts) if counts else inference.ANONYMOUS
    return inference.predict_encoded(model, texts, client)


def _measure(model: kyc.KycModel, rows: Sequence[Document], predictions: Sequence[Any]) -> float:
    return round(model.task_definition.compute_metric(rows, predictions), 3)


def first_words(rows: Sequence[Document], count: int) -> list[Document]:
    return list(rows[: np.searchsorted(np.cumsum([len(word_rules.words(row.text)) for row in rows]), count) + 1])


def _on_openings(model: kyc.KycModel, case: Case) -> dict[str, float]:
    """Scores each text's first words, where the mixture with the plain head has little evidence for its weights."""
    rows = [row._replace(text=" ".join(row.text.split()[:OPENING_WORDS])) for row in case.scored]
    (texts,) = features.encode_cached(model, [[row.text for row in rows]])
    return _with_and_without(model, Case(case.sketched, rows), texts)


def _with_and_without(model: kyc.KycModel, case: Case, texts: Sequence[features.Encoded]) -> dict[str, float]:
    sides = {"with_sketch": case.sketched, "without_sketch": []}
    return {side: _measure(model, case.scored, _predict(model, texts, rows)) for side, rows in sides.items()}


def _controls(model: kyc.KycModel, case: Case, texts: Sequence[features.Encoded], other: Case) -> dict[str, Any]:
    sketches = {str(size): first_words(case.sketched, size) for size in SIZES} | {"another's": other.sketched}
    found: dict[str, Any] = {
        "sketches": {
            name: _measure(model, case.scored, _predict(model, texts, rows)) for name, rows in sketches.items()
        }
    }
    if model.task_definition.adaptation.varies_case:
        sketched, scored = (virtual.recased(rows, str.lower) for rows in (case.sketched, case.scored[:150]))
        (lower,) = features.encode_cached(model, [[row.text for row in scored]])
        found["lower_case"] = _with_and_without(model, Case(sketched, scored), lower)
    return found


def _at_share(
    model: kyc.KycModel, case: Case, texts: Sequence[features.Encoded], plain: Sequence[Any], share: float
) -> dict[str, float]:
    """Accuracy when the last label's prior is `share`: the sketch is subsampled to it, and the accuracy reweighted."""
    last = model.labels[-1]
    yes, no = ([row for row in case.sketched if (row.label == last) == side] for side in (True, False))
    size = min(len(yes) / share, len(no) / (1 - share))
    sketched = clients.shuffled(yes[: round(size * share)] + no[: round(size * (1 - share))])
    is_last = np.array([row.label == last for row in case.scored])
    weights = np.where(is_last, share / max(is_last.sum(), 1), (1 - share) / max((~is_last).sum(), 1))

    def accuracy(predictions: Sequence[Any]) -> float:
        return round(100 * weights @ [row.label == each["label"] for row, each in zip(case.scored, predictions)], 3)

    sketches = {"with_sketch": sketched} | {str(words): first_words(sketched, words) for words in SIZES}
    return {"without_sketch": accuracy(plain)} | {k: accuracy(_predict(model, texts, v)) for k, v in sketches.items()}
