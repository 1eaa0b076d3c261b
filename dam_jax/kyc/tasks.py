"""The three tasks as one table: what the labels are, how scores become a prediction, and how predictions are judged."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dam_jax.data import conll
from dam_jax.data.documents import Document
from dam_jax.kyc import windows
from dam_jax.kyc.trunks import Trunk
from dam_jax.kyc.vocabulary import Vocabulary
from dam_jax.kyc.windows import Cut

Prediction = dict[str, Any]


class Task(NamedTuple):
    metric: str
    cut: Callable[[Trunk, Vocabulary, str], Cut]
    has_answers: Callable[[Document], bool]
    labels: Callable[[Sequence[Document]], list[str]]  # a language model's are the vocabulary, and not listed
    targets: Callable[[list[str], Vocabulary, Document, Cut], np.ndarray]  # a class for each unit
    # From each unit's log-probabilities: of every label, or for a language model of the unit's own word.
    predict: Callable[[list[str], Cut, np.ndarray], Prediction]
    measure: Callable[[Sequence[Document], Sequence[Prediction]], float]
    gain: Callable[[float, float], float] = lambda before, after: after - before


def _rounded(value: Any) -> float:
    return round(float(value), 5)


def _tags(found: Sequence[Document]) -> list[str]:
    kinds = sorted({entity.label for document in found for entity in document.entities or ()})
    return ["O", *(f"{place}-{kind}" for kind in kinds for place in "BI")]


def _tag_numbers(tags: list[str], vocabulary: Vocabulary, document: Document, cut: Cut) -> np.ndarray:
    numbers, starts = np.zeros(len(cut.spans), np.int32), [start for start, _ in cut.spans]
    for start, end, kind in document.entities or ():
        first, after = np.searchsorted(starts, (start, end))
        if f"B-{kind}" in tags and after > first:
            numbers[first], numbers[first + 1 : after] = tags.index(f"B-{kind}"), tags.index(f"I-{kind}")
    return numbers


def best_tags(tags: Sequence[str], scores: np.ndarray) -> list[int]:
    """The likeliest sequence in which every I- continues an entity of its kind (Viterbi)."""
    barred = np.array([[0 if b[0] != "I" or a[2:] == b[2:] else -np.inf for b in tags] for a in tags])
    totals, parents = np.where(np.arange(len(tags)) == 0, 0, -np.inf), []
    for row in scores:
        steps = totals[:, None] + barred
        parents.append(steps.argmax(0))
        totals = steps.max(0) + row
    path = [int(totals.argmax())]
    for parent in reversed(parents):
        path.append(int(parent[path[-1]]))
    return path[-2::-1]


def _entities(tags: list[str], cut: Cut, scores: np.ndarray) -> Prediction:
    path = best_tags(tags, scores)
    chances = np.exp(scores[np.arange(len(path)), path])
    return {
        "entities": [
            {
                "start": cut.spans[a][0],
                "end": cut.spans[b][1],
                "label": kind,
                "score": _rounded(chances[a : b + 1].mean()),
            }
            for a, b, kind in conll.chunks([tags[number] for number in path])
        ]
    }


def _f1(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    right = found = wanted = 0
    for document, prediction in zip(truth, predictions, strict=True):
        spans, true = {(e["start"], e["end"], e["label"]) for e in prediction["entities"]}, set(document.entities or ())
        right, found, wanted = right + len(spans & true), found + len(spans), wanted + len(true)
    return 200 * right / (found + wanted) if found + wanted else 100.0


def _label(labels: list[str], cut: Cut, scores: np.ndarray) -> Prediction:
    return {"label": labels[scores[0].argmax()], "probability": _rounded(np.exp(scores[0].max()))}


def _accuracy(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    return 100 * sum(a.label == b["label"] for a, b in zip(truth, predictions, strict=True)) / len(truth)


def _perplexity(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    words = sum(each["words"] for each in predictions)
    return math.exp(-sum(each["log_probability"] for each in predictions) / max(words, 1))


TASKS = {
    "ner": Task(
        "f1", windows.for_tagger, lambda document: document.entities is not None, _tags, _tag_numbers, _entities, _f1
    ),
    "classify": Task(
        "accuracy",
        windows.for_classifier,
        has_answers=lambda document: document.label is not None,
        labels=lambda found: sorted({str(document.label) for document in found}),
        # A label that training never saw has no number, and no prediction gets it right.
        targets=lambda labels, _, each, cut: np.array([labels.index(each.label) if each.label in labels else -1]),
        predict=_label,
        measure=_accuracy,
    ),
    "lm": Task(
        "perplexity",
        windows.for_language_model,
        has_answers=lambda document: True,
        labels=lambda found: [],
        targets=lambda labels, vocabulary, document, cut: vocabulary.look_up(cut.words),
        predict=lambda labels, cut, scores: {
            "log_probability": _rounded(scores.sum(dtype=float)),
            "words": len(scores),
        },
        measure=_perplexity,
        gain=lambda before, after: 100 * (1 - after / before),
    ),
}
