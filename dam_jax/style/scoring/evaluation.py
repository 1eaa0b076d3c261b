"""Scores rewrites of a domain's split: a run's own, or any system's."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from dam_jax.data import corpora, domains, sampling
from dam_jax.data.corpora import Data
from dam_jax.data.domains import Pair, Row
from dam_jax.errors import InputError
from dam_jax.runs import announcements, training_text
from dam_jax.style import rewriting, run_folder
from dam_jax.style.model import StyleModel, label_number
from dam_jax.style.scoring import judges, metrics, unseen

_ENCODER_ROWS, _WORD_COUNT_ROWS = 8000, 50_000  # the maximum numbers of rows that a judge trains on


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    outputs: list[str]  # one per row, each a single line


class ScoredRows(NamedTuple):
    """The rows of a split, the label that each is rewritten to, and the rows that judges may learn from."""

    split: str
    rows: list[Row]
    wanted: list[str]
    training: list[Row]


def evaluate(
    run: epath.PathLike,
    target: Data,
    *,
    split: str = "test",
    limit: int | None = None,
    sources: Sequence[Data] = (),
    judge: str | None = None,
    fluency_model: str | None = None,
    min_score: float | None = None,
) -> Evaluation:
    """Rewrites each row of a domain to its `to`, or else to the next label, and scores the rewrites.

    No row that the run trained on is scored, unless the split is "train". Of one file that the run was trained from,
    only the held-out part is rewritten.

    Args:
        run: A finished run folder.
        target: The domain, given as for `train`. The style judge learns from its `train` split.
        split: The split to rewrite.
        limit: Only this many of its first rows are rewritten.
        sources: Source domains for the domain judge. The default is the sample that the run keeps.
        judge: A BERT's name or folder, or `"tfidf"`. The default is all-MiniLM-L6-v2.
        fluency_model: A GPT-2's name or folder, or `"none"`. The default is DistilGPT2.
        min_score: As for `transfer`.

    Returns:
        `(metrics, outputs)`: the figures that docs/reference/scoring.md describes, and a rewrite for each row.

    >>> rows = [("my pie is good", "up"), ("my pie is bad", "down")]
    >>> evaluate(style_run, {"train": rows, "test": rows}, judge="tfidf", fluency_model="none").outputs
    ['my pie is bad', 'my pie is good']
    """
    rows = unseen.rows_for(run, target, split, limit)
    return of_rows(run, rows, sources, judge, fluency_model, min_score)


def of_rows(
    run: epath.PathLike,
    rows: unseen.UnseenRows,
    sources: Sequence[Data] = (),
    judge: str | None = None,
    fluency_model: str | None = None,
    min_score: float | None = None,
) -> Evaluation:
    record, model = run_folder.describe(run)[0], run_folder.load(run)
    wanted = [wanted_label(record.labels, row) for row in rows.rewritten]
    scored = ScoredRows(rows.split, rows.scored, list(itertools.compress(wanted, rows.is_scored)), rows.training)
    fingerprint, kept = domains.fingerprint(rows.training), training_text.sources(epath.Path(run))
    kept_texts = [text for source, texts in kept.items() if source != fingerprint for text in texts]
    shots = len(unseen.learned_from(record, rows.training))
    measure = scorer(scored, _source_texts(sources) or kept_texts, judge, fluency_model, shots, record.seed)
    outputs = rewritten(model, rows.rewritten, min_score)
    figures = measure(list(itertools.compress(outputs, rows.is_scored)))
    trained_on = rows.is_scored.count(False)
    return Evaluation(figures | ({"trained_on": trained_on} if trained_on else {}), outputs)


def rewritten(model: StyleModel, rows: Sequence[Row], min_score: float | None = None) -> list[str]:
    """Each row in its wanted style, on one line. The rewriter is told the row's own label."""
    number = model.label_number
    requests = (
        rewriting.Request(" ".join(row.text.splitlines()), number(wanted_label(model.labels, row)), number(row.label))
        for row in rows
    )
    return list(rewriting.rewrite(model, requests, min_score))


def score(
    target: Data,
    outputs: Sequence[str],
    *,
    split: str = "test",
    limit: int | None = None,
    sources: Sequence[Data] = (),
    judge: str | None = None,
    fluency_model: str | None = None,
) -> dict[str, Any]:
    """Scores any system's rewrites of a domain's rows.

    Args:
        target: The domain, given as for `train`.
        outputs: A rewrite for each row of the split, in order.
        split: The split that was rewritten.
        limit: Only this many of its first rows are scored.
        sources: Source domains for the domain judge. Without them `d_acc` is None.
        judge: As for `evaluate`.
        fluency_model: As for `evaluate`.

    Returns:
        The figures that docs/reference/scoring.md describes, by name.

    >>> rows = [("pie is good", "up"), ("pie is bad", "down")]
    >>> score({"train": rows, "test": rows}, ["pie is bad"] * 2, judge="tfidf", fluency_model="none")["s_acc"]
    50.0
    """
    if isinstance(outputs, str | Path):
        raise TypeError("score takes the outputs themselves, as a list of lines")
    scored = read(target, split, limit)
    aligned = domains.one_per_row(outputs, len(scored.rows), "the outputs", limited=limit is not None)
    return scorer(scored, _source_texts(sources), judge, fluency_model)(aligned)


def wanted_label(labels: list[str], row: Row) -> str:
    """A pair's `to`. For any other row, the label after its own."""
    if isinstance(row, Pair):
        return labels[label_number(labels, row.to)]
    return labels[(label_number(labels, row.label) + 1) % len(labels)]


def read(target: Data, split: str, limit: int | None = None, labels: list[str] | None = None) -> ScoredRows:
    corpus = corpora.at(target)
    rows, training = unseen.read(corpus, split, limit)
    labels = labels or domains.labels_of([*rows, *training])
    if len(labels) < 2:
        raise InputError(f"{corpus} has only the label {labels[0]!r}, so there is no other to rewrite to")
    return ScoredRows(split, rows[:limit], [wanted_label(labels, row) for row in rows[:limit]], training)


def scorer(
    scored: ScoredRows,
    sources: Sequence[str],
    judge: str | None,
    fluency_model: str | None,
    shots: int = 0,
    seed: int = 0,
) -> Callable[[Sequence[str]], dict[str, Any]]:
    """Trains the judges once, on rows outside the `shots` that `seed` draws, for any number of systems.

    A row with no text has its place among the outputs, and is not scored.
    """
    has_text = [bool(row.text) for row in scored.rows]
    if not any(has_text):
        raise InputError(f"no row of the {scored.split} split has a text")
    rows, wanted = list(itertools.compress(scored.rows, has_text)), list(itertools.compress(scored.wanted, has_text))
    scored = scored._replace(rows=rows, wanted=wanted)
    encoder, inputs = judges.encoder(judge), tuple(row.text for row in scored.rows)
    announcements.announce()
    max_rows = _WORD_COUNT_ROWS if encoder.pooled is None else _ENCODER_ROWS
    drawn = [scored.training[number] for number in sampling.draw_shots(scored.training, shots + max_rows, seed)]
    training, description = drawn[shots:], "outside the shots" if shots else "of the domain"
    if domains.labels_of(training) != domains.labels_of(drawn):
        training, description = drawn[:max_rows], "that the run has seen too"
    judge_by_metric = {
        "fluency": judges.fluency(fluency_model, inputs),
        "s_acc": judges.style(encoder, domains.sides(training)[:max_rows], description, scored.wanted),
        "d_acc": judges.domain(encoder, training, tuple(sources)),
        "similarity": judges.similarity(encoder, inputs),
    }

    def measure(outputs: Sequence[str]) -> dict[str, Any]:
        outputs = list(itertools.compress(outputs, has_text))
        verdicts = {
            metric: own.verdicts(tuple(outputs)) if own.verdicts else None for metric, own in judge_by_metric.items()
        }
        names = {f"{metric}_judge": own.name for metric, own in judge_by_metric.items()}
        figures = metrics.summarise(scored.rows, outputs, verdicts)
        return {"rows": len(scored.rows), "split": scored.split} | figures | names

    return measure


def _source_texts(sources: Sequence[Data]) -> list[str]:
    rows = [domains.read_split(source, "train") for source in sources]
    return [text for texts in run_folder.sample_sources(rows).values() for text in texts]
