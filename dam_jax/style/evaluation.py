"""Scores rewrites of a domain's split: a run's own, or any system's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from dam_jax.data import corpora, domains, sampling
from dam_jax.data.corpora import Location
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.style import judges, metrics, rewriting
from dam_jax.style import model as style_model
from dam_jax.training import machine, runs

_ENCODER_ROWS, _WORD_COUNT_ROWS = 8000, 50_000  # the most that a judge learns from


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    outputs: list[str]  # one per row, each a single line


class Split(NamedTuple):
    """The rows to rewrite, each to the label after its own, and the domain's other rows."""

    name: str
    rows: list[Row]
    wanted: list[str]
    training: list[Row]


def evaluate(
    run: epath.PathLike,
    target: Location,
    *,
    split: str = "test",
    limit: int | None = None,
    sources: Sequence[Location] = (),
    judge: str | None = None,
    fluency_model: str | None = None,
) -> Evaluation:
    """Rewrites each row to the next label (with two, the other), in file order. docs/evaluation.md has the metrics."""
    record, _ = style_model.describe(run)
    chosen = read(target, split, limit, record.labels)
    model, own = style_model.load(run), domains.fingerprint(chosen.training)
    kept = [text for source, texts in model.source_texts.items() if source != own for text in texts]
    shots = _shots_seen(record, own, len(chosen.training))
    measure = scorer(chosen, _source_texts(sources) or kept, judge, fluency_model, shots, record.seed)
    lines = (" ".join(row.text.splitlines()) for row in chosen.rows)
    outputs = list(rewriting.rewrite(model, zip(lines, map(model.label_number, chosen.wanted))))
    return Evaluation(measure(outputs), outputs)


def score(
    target: Location,
    outputs: Sequence[str],
    *,
    split: str = "test",
    limit: int | None = None,
    sources: Sequence[Location] = (),
    judge: str | None = None,
    fluency_model: str | None = None,
) -> dict[str, Any]:
    """The metrics of `evaluate` for any system's `outputs`: one per row, in file order."""
    if isinstance(outputs, str | Path):
        raise TypeError("score takes the outputs themselves, as a list of lines")
    chosen = read(target, split, limit)
    aligned = domains.one_per_row(outputs, len(chosen.rows), "the outputs", limited=limit is not None)
    return scorer(chosen, _source_texts(sources), judge, fluency_model)(aligned)


def read(target: Location, split: str, limit: int | None = None, labels: list[str] | None = None) -> Split:
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be 1 or more; got {limit}")
    rows = domains.read_split(target, split)
    apart = split != "train" and not corpora.at(target).is_one_file and corpora.find_split(target, "train")
    training = domains.read_split(target, "train") if apart else []
    labels = labels or domains.labels_of([*rows, *training])
    if len(labels) < 2:
        raise InputError(f"{target} has only the label {labels[0]!r}, so there is no other to rewrite to")
    wanted = [labels[(style_model.label_number(labels, row.label) + 1) % len(labels)] for row in rows[:limit]]
    return Split(split, rows[:limit], wanted, training)


def scorer(
    split: Split, sources: Sequence[str], judge: str | None, fluency_model: str | None, shots: int = 0, seed: int = 0
) -> Callable[[Sequence[str]], dict[str, Any]]:
    """Trains the judges once, on rows outside the `shots` that `seed` draws, for any number of systems."""
    encoder, inputs = judges.encoder(judge), tuple(row.text for row in split.rows)
    machine.announce()
    most = _WORD_COUNT_ROWS if encoder.pooled is None else _ENCODER_ROWS
    order = [split.training[i] for i in sampling.draw_shots(split.training, shots + most, seed)]
    training, which = order[shots:], "outside the shots" if shots else "of the domain"
    if domains.labels_of(training) != domains.labels_of(order):
        training, which = order[:most], "that the run has seen too"
    panel = {
        "fluency": judges.fluency(fluency_model, inputs),
        "s_acc": judges.style(encoder, training, which, split.wanted),
        "d_acc": judges.domain(encoder, training, tuple(sources)),
        "similarity": judges.similarity(encoder, inputs),
    }

    def measure(outputs: Sequence[str]) -> dict[str, Any]:
        verdicts = {name: each.verdicts(tuple(outputs)) if each.verdicts else None for name, each in panel.items()}
        figures = metrics.summarise(split.rows, outputs, verdicts)
        names = {f"{name}_judge": each.name for name, each in panel.items()}
        return {"rows": len(split.rows), "split": split.name} | figures | names

    return measure


def _shots_seen(record: runs.Run, fingerprint: str, rows: int) -> int:
    if fingerprint in record.data["sources"]:
        return rows
    target = record.data.get("target", {})
    return target["shots"] if target.get("rows") == fingerprint else 0


def _source_texts(sources: Sequence[Location]) -> list[str]:
    rows = [domains.read_split(source, "train") for source in sources]
    return [text for texts in style_model.sample_sources(rows).values() for text in texts]
