"""A run of `style` or `kyc` as a page: its loss curves, its metrics and some of its outputs."""

import difflib
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from etils import epath

from dam_jax import kyc, style
from dam_jax.data import Corpus, corpora
from dam_jax.errors import InputError
from dam_jax.kyc import clients, virtual
from dam_jax.kyc import evaluation as kyc_evaluation
from dam_jax.kyc import unseen as kyc_unseen
from dam_jax.runs import history, manifest, training_text
from dam_jax.style.scoring import evaluation, unseen
from dam_jax.tools import pages
from dam_jax.tools.pages import Cell, Piece, Table

_MAX_SAMPLES = training_text.MAX_SAMPLES

Split = Literal["dev", "test"]


class Scoring(NamedTuple):
    """What to evaluate the run on, and how."""

    data: Sequence[Corpus] = ()
    split: Split = "test"
    limit: int | None = None
    judge: str | None = None
    fluency_model: str | None = None


def page(run: epath.PathLike, scoring: Scoring | None = None, shows_training_text: bool = False) -> str:
    """The report's HTML. It shows rows of a file that the run was trained on only with `shows_training_text`."""
    scoring = scoring or Scoring()
    folder = epath.Path(run)
    record, steps = manifest.read(folder), history.read(folder)
    by_stage = {name: [entry for entry in steps if entry["stage"] == name] for name in record.stages}
    tables = [_stages(record, by_stage)]
    is_style = record.kind == style.run_folder.KIND
    if scoring.data:
        tables += (_style_scores if is_style else _kyc_scores)(folder, scoring, shows_training_text)
    elif record.finished and shows_training_text:
        tables.append((_style_samples if is_style else _kyc_samples)(folder))
    described = {"system": record.system, "model": record.model, "labels": ", ".join(record.labels)}
    settings = described | {"seed": record.seed} | record.settings
    curves = {
        name: pages.loss_curve(name, [(entry["step"], entry["loss"]) for entry in entries])
        for name, entries in by_stage.items()
        if entries
    }
    summary = f"A {record.kind} run{'' if record.finished else ' that has not finished training'}."
    return pages.render(folder.resolve().name, summary, "Loss", curves, tables, settings)


def _stages(run: manifest.Run, by_stage: dict[str, list[dict[str, Any]]]) -> Table:
    def row(name: str, entries: list[dict[str, Any]]) -> list[str]:
        tenth = max(1, len(entries) // 10)
        losses = [statistics.fmean(entry["loss"] for entry in part) for part in (entries[:tenth], entries[-tenth:])]
        seconds = sum(entry["seconds"] for entry in entries)
        return [name, f"{len(entries)} of {run.stages[name]}", *(f"{loss:.3f}" for loss in losses), f"{seconds:.0f}"]

    header = ("Stage", "Steps", "Loss at first", "Loss at last", "Seconds")
    rows = [row(*pair) for pair in by_stage.items() if pair[1]]
    return Table("Training", "Each loss is the mean over a tenth of the stage.", header, rows)


_TRAINED_ON = "Rows that the run trained on. For others, pass --data."


def _rewrites(caption: str, rows: Iterable[tuple[str, str, str, str]]) -> Table:
    """Each row is a text, its label, the target label and its rewrite."""
    cells: list[list[Cell]] = [
        [f"{label} → {wanted}", _diff(text, output), _diff(output, text)] for text, label, wanted, output in rows
    ]
    return Table("Rewrites", caption, ("Style", "Before", "After"), cells)


def _style_samples(run: epath.Path) -> Table:
    model, shown = style.load(run), training_text.samples(run)
    if any(each.label not in model.labels for each in shown):
        raise InputError(f"the {training_text.SAMPLES} of {run} is damaged: it has an unknown label; it can be deleted")
    writable = model.writable_labels
    wanted = [next((label for label in writable if model.labels[label] != each.label), writable[0]) for each in shown]
    source_labels = [model.label_number(str(each.label)) for each in shown]
    requests = map(style.rewriting.Request, (each.text for each in shown), wanted, source_labels)
    outputs = style.rewriting.rewrite(model, requests)
    rows = zip(shown, wanted, outputs)
    return _rewrites(_TRAINED_ON, ((each.text, str(each.label), model.labels[to], text) for each, to, text in rows))


def _style_scores(run: epath.Path, scoring: Scoring, shows_training_text: bool) -> Iterator[Table]:
    if len(scoring.data) > 1:
        raise InputError("a style run is evaluated on one domain; pass --data once")
    labels, split = style.run_folder.describe(run)[0].labels, scoring.split
    rows = unseen.rows_for(run, scoring.data[0], split, scoring.limit)
    figures, outputs = evaluation.of_rows(run, rows, judge=scoring.judge, fluency_model=scoring.fluency_model)
    judges = {name.removesuffix("_judge"): judge for name, judge in figures.items() if name.endswith("_judge")}
    judges["bleu"] = f"against the {figures['bleu_against']}"
    measured = [
        [name, f"{figures[name]:.1f}", "{:.1f} to {:.1f}".format(*interval), judges.get(name, "")]
        for name, interval in figures["intervals"].items()
    ]
    caption = f"On {figures['rows']} rows of {split}."
    yield Table("Metrics", caption, ("Metric", "Value", "95% interval", "By"), measured)
    if shows_training_text or not rows.is_held_out:
        scored = list(itertools.compress(zip(rows.rewritten, outputs), rows.is_scored))
        # Evenly spaced, since a file may be sorted by label.
        chosen = [scored[at] for at in np.unique(np.linspace(0, len(scored) - 1, _MAX_SAMPLES).astype(int))]
        shown = ((row.text, row.label, evaluation.wanted_label(labels, row), output) for row, output in chosen)
        yield _rewrites(f"Rows of {split}, not cherry-picked.", shown)


def _diff(text: str, other: str) -> list[Piece]:
    """`text`, with the words that `other` lacks highlighted."""
    words = text.split()
    changes = difflib.SequenceMatcher(None, words, other.split(), autojunk=False).get_opcodes()
    parts = [Piece(" ".join(words[first:end]), kind != "equal") for kind, first, end, *_ in changes if end > first]
    return [piece for part in parts for piece in (part, Piece(" "))][:-1]


def _kyc_samples(run: epath.Path) -> Table:
    model, shown = kyc.load(run), training_text.samples(run)
    answers = kyc.predict(model, [each.text for each in shown])
    rows = [[each.text, each.label or "", _as_cell(model, each.text, answer)] for each, answer in zip(shown, answers)]
    return Table("Predictions", _TRAINED_ON, ("Text", "Label", "Without a sketch"), rows)


def _kyc_scores(run: epath.Path, scoring: Scoring, shows_training_text: bool) -> Iterator[Table]:
    model, (data, split, limit, *_) = kyc.load(run), scoring
    result = kyc.evaluate(model, data, split=split, limit=limit)
    kyc_evaluation.require_scores(result)
    scores = [
        [name, "seen" if client["seen"] else "unseen", str(client["rows"])]
        + [f"{client[key]:.1f}" for key in ("without_sketch", "with_sketch")]
        for name, client in result["clients"].items()
    ]
    columns = ("Without a sketch", "With its sketch")
    missing = "".join(f" {name} has no score: {why}." for name, why in result.get("not_scored", {}).items())
    caption = f"{result['metric'].capitalize()} on {split}.{missing}"
    yield Table("Metrics", caption, ("Client", "", "Rows", *columns), scores)
    rows, found = [], corpora.clients_in(data)
    trained = kyc_unseen.trained_keys(model, found)
    for name in sorted(result["clients"], key=model.clients.__contains__)[:_MAX_SAMPLES]:
        path = corpora.need_split(found[name], split)
        sketched, scored, trained_on = clients.for_scoring(path, model.task, 0, trained=trained)
        is_a_training_file = found[name].is_one_file and (name in model.clients or trained_on >= len(scored))
        if is_a_training_file and not shows_training_text:
            continue
        scored = scored[: max(1, _MAX_SAMPLES // len(result["clients"]))]
        texts = [row.text[: training_text.MAX_SAMPLE_LENGTH] for row in scored]
        sketch = virtual.sketch_for(model, [row.text for row in sketched])
        for row, text, *both in zip(scored, texts, kyc.predict(model, texts), kyc.predict(model, texts, sketch)):
            rows.append([name, text, row.label or "", *(_as_cell(model, text, answer) for answer in both)])
    yield Table("Predictions", f"Rows of {split}, not cherry-picked.", ("Client", "Text", "Label", *columns), rows)


def _as_cell(model: kyc.KycModel, text: str, prediction: dict[str, Any]) -> Cell:
    described = model.task_definition.describe(text, prediction)
    if isinstance(described, str):
        return described
    return [piece for excerpt, label in described for piece in (Piece(excerpt, True, label), Piece(" "))]
