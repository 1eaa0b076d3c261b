"""Rewrites a split of a domain and scores the result."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import domains, sampling
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.style import model as style_model
from dam_jax.style import rewriting, words
from dam_jax.training import runs

_JUDGE_ROWS = 50_000


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    outputs: list[str]  # one per row, each a single line


def evaluate(run: str | Path, target: str | Path, *, split: str = "test", limit: int | None = None) -> Evaluation:
    """Rewrites each row to the next label (with two, the other), in file order. docs/style.md lists the metrics."""
    record, _ = style_model.describe(Path(run))
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be 1 or more; got {limit}")
    rows = domains.read_split(Path(target), split)[:limit]
    wanted = [(style_model.label_number(record.labels, row.label) + 1) % len(record.labels) for row in rows]
    judge_rows = _rows_for_judge(Path(target), split, record)
    lines = [" ".join(row.text.splitlines()) for row in rows]
    outputs = list(rewriting.rewrite(style_model.load(run), zip(lines, wanted)))

    metrics: dict[str, Any] = {"rows": len(rows), "split": split} | _bleu(rows, outputs)
    metrics |= _style_accuracy(judge_rows, outputs, [record.labels[label] for label in wanted])
    metrics["g_score"] = None if metrics["s_acc"] is None else math.sqrt(metrics["s_acc"] * metrics["bleu"])
    metrics["unchanged"] = 100 * sum(line == output for line, output in zip(lines, outputs)) / len(rows)
    return Evaluation(metrics, outputs)


def _rows_for_judge(target: Path, split: str, record: runs.Run) -> list[Row]:
    """Training rows that the run has not seen and that are not being scored."""
    if split == "train" or not target.is_dir() or domains.find_split(target, "train") is None:
        return []
    rows = domains.read_split(target, "train")
    fingerprint, adapted_to = domains.fingerprint(rows), record.data.get("target", {})
    if fingerprint in record.data["sources"]:
        return []
    shots = adapted_to["shots"] if adapted_to.get("rows") == fingerprint else 0
    return [rows[i] for i in sampling.draw_shots(rows, shots + _JUDGE_ROWS, record.seed)[shots:]]


def _style_accuracy(training: Sequence[Row], outputs: Sequence[str], wanted: Sequence[str]) -> dict[str, Any]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    if not set(wanted) <= set(domains.labels_of(training)) or len(domains.labels_of(training)) < 2:
        return {"s_acc": None, "s_acc_judge": "none: the domain has no training rows that this run has not seen"}
    features = TfidfVectorizer(tokenizer=words.keys, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True)
    judge = make_pipeline(features, LogisticRegression(C=10, class_weight="balanced", max_iter=1000))
    judge.fit([row.text for row in training], [row.label for row in training])
    name = f"TF-IDF logistic regression on {len(training)} training rows outside the shots"
    return {"s_acc": 100 * float(judge.score(outputs, wanted)), "s_acc_judge": name}


def _bleu(rows: Sequence[Row], outputs: Sequence[str]) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU

    count = min(len(row.references) for row in rows)
    against = [[row.references[i] for row in rows] for i in range(count)] or [[row.text for row in rows]]
    bleu = BLEU(lowercase=True, force=True)
    score = bleu.corpus_score(outputs, against).score
    return {
        "bleu": score,
        "bleu_against": "references" if count else "input",
        "bleu_signature": str(bleu.get_signature()),
    }
