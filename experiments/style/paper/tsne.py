"""Figure 5: source sentences and the target's rewrites in the model's own encoder, as DAML goes on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.model_selection import cross_val_score

from dam_jax import style
from dam_jax.style.scoring import evaluation
from experiments import common
from experiments.style.paper import scoring, training
from experiments.style.paper.cells import CELLS
from experiments.style.paper.training import Job

_SENTENCES = 150  # of each kind
_CELL = CELLS["yelp.1pct.daml-atm"]


def _embedded(model: Any, texts: Sequence[str]) -> np.ndarray:
    """The mean of the encoder's last states."""
    encoded, length = [each.ids for each in model.state.backbone.tokenizer.encode_batch(list(texts))], model.buckets[-1]
    tokens = np.array([(ids + [0] * length)[:length] for ids in encoded])
    mask = np.arange(length) < np.array([len(ids) for ids in encoded])[:, None]
    apply = jax.jit(model.state.backbone.network().apply, static_argnames="method")
    return np.asarray(
        apply({"params": model.state.backbone.params}, tokens, mask, method="encoded").mean(1, where=mask[..., None])
    )


def _told_apart(first: np.ndarray, second: np.ndarray) -> float:
    """A linear classifier's cross-validated accuracy, in percent. A t-SNE plot alone can be read either way."""
    labels = [0] * len(first) + [1] * len(second)
    classifier = LogisticRegression(C=100, class_weight="balanced", max_iter=1000)
    scores = cross_val_score(classifier, np.vstack([first, second]), labels, cv=3, scoring="balanced_accuracy")
    return round(100 * float(scores.mean()), 1)


def measure(job: Job) -> dict[str, Any]:
    settings, rows = training.sized(job, _CELL), scoring.test_rows(job, _CELL.target, _SENTENCES).rows
    others = [source.name for source in common.sources_for(job.data, _CELL.target)]
    sources = [row.text for name in others for row in scoring.test_rows(job, name, _SENTENCES // len(others)).rows]
    panels = {}
    for steps in sorted({0, settings.meta_steps // 4, settings.meta_steps}):
        model = style.load(training.on_sources(job, _CELL, dataclasses.replace(settings, meta_steps=steps)))
        texts = (sources, evaluation.rewritten(model, rows), [row.text for row in rows])
        source, generated, inputs = (_embedded(model, each) for each in texts)
        both = np.vstack([source, generated])
        points = TSNE(perplexity=min(30, len(both) // 3), random_state=0).fit_transform(both).astype(float).round(1)
        panels[steps] = {"source": points[: len(source)].tolist(), "generated": points[len(source) :].tolist()}
        panels[steps] |= {"apart": _told_apart(source, generated), "inputs_apart": _told_apart(source, inputs)}
    return {"panels": panels, "machine": common.machine()}
