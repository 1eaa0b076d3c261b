"""A run as one HTML page that needs no other file, no script and no network."""

import base64
import difflib
import io
import statistics
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple

import jinja2
import numpy as np
from etils import epath
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dam_jax import kyc, style
from dam_jax.data import Corpus, corpora
from dam_jax.errors import InputError
from dam_jax.kyc import clients, virtual
from dam_jax.style.scoring import evaluation
from dam_jax.training import history, runs, samples

_POINTS = 400  # the most in a curve; each is a mean of neighbouring steps

Split = Literal["dev", "test"]


class Piece(NamedTuple):
    text: str
    is_marked: bool = False
    note: str = ""


Cell = str | list[Piece]


class Table(NamedTuple):
    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def page(run: epath.PathLike, data: Sequence[Corpus] = (), split: Split = "test", limit: int | None = None) -> str:
    """With `data`, the run is evaluated on it, and the samples are its first rows."""
    folder = epath.Path(run)
    record, steps = runs.read(folder), history.read(folder)
    by_stage = {name: [entry for entry in steps if entry["stage"] == name] for name in record.stages}
    tables = [_stages(record, by_stage)]
    if record.finished or data:
        tables += (_style if record.kind == style.run_folder.KIND else _kyc)(folder, data, split, limit)
    described = {"system": record.system, "model": record.model, "labels": ", ".join(record.labels)}
    settings = described | {"seed": record.seed} | record.settings
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            name=folder.resolve().name,
            run=record,
            curves={name: _curve(entries) for name, entries in by_stage.items() if entries},
            tables=[table for table in tables if table.rows],
            settings={name: value for name, value in settings.items() if value not in (None, "")},
        )
    )


def _curve(entries: Sequence[dict[str, Any]]) -> str:
    """As an SVG in base64."""
    points = np.array([(entry["step"], entry["loss"]) for entry in entries])
    means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _POINTS))])
    figure, image = Figure((4.2, 2.6), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.plot(*means.T, color="#1f5fa8", linewidth=1.2, marker="." if len(means) < 30 else None)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return base64.b64encode(image.getvalue()).decode()


def _stages(run: runs.Run, by_stage: dict[str, list[dict[str, Any]]]) -> Table:
    def row(name: str, entries: list[dict[str, Any]]) -> list[str]:
        tenth = max(1, len(entries) // 10)
        losses = [statistics.fmean(entry["loss"] for entry in part) for part in (entries[:tenth], entries[-tenth:])]
        seconds = sum(entry["seconds"] for entry in entries)
        return [name, f"{len(entries)} of {run.stages[name]}", *(f"{loss:.3f}" for loss in losses), f"{seconds:.0f}"]

    header = ("Stage", "Steps", "Loss at first", "Loss at last", "Seconds")
    rows = [row(*pair) for pair in by_stage.items() if pair[1]]
    return Table("Training", "Each loss is the mean over a tenth of the stage.", header, rows)


def _caption(data: Sequence[Corpus], split: Split) -> str:
    return f"Rows of {split}, not picked." if data else "Rows that the run trained on. For others, pass --data."


def _style(run: epath.Path, data: Sequence[Corpus], split: Split, limit: int | None) -> Iterator[Table]:
    if len(data) > 1:
        raise InputError("a style run is evaluated on one domain; pass --data once")
    labels = style.run_folder.describe(run)[0].labels
    if data:
        figures, outputs = style.evaluate(run, data[0], split=split, limit=limit)
        rows = evaluation.read(data[0], split, limit, labels).rows
        chosen = np.unique(np.linspace(0, len(rows) - 1, samples.MOST).astype(int))  # a file may be sorted by label
        shown, outputs = [samples.Sample(*rows[i][:2]) for i in chosen], [outputs[i] for i in chosen]
        judges = {name.removesuffix("_judge"): judge for name, judge in figures.items() if name.endswith("_judge")}
        judges["bleu"] = f"against the {figures['bleu_against']}"
        measured = [
            [name, f"{figures[name]:.1f}", "{:.1f} to {:.1f}".format(*interval), judges.get(name, "")]
            for name, interval in figures["intervals"].items()
        ]
        yield Table("Metrics", f"On {len(rows)} rows of {split}.", ("Metric", "Value", "95% interval", "By"), measured)
    else:
        shown = samples.read(run)
    wanted = [(labels.index(str(each.label)) + 1) % len(labels) for each in shown]
    if not data:
        outputs = list(style.rewriting.rewrite(style.load(run), zip((each.text for each in shown), wanted)))
    pairs: list[list[Cell]] = [
        [f"{each.label} → {labels[label]}", _against(each.text, output), _against(output, each.text)]
        for each, label, output in zip(shown, wanted, outputs)
    ]
    yield Table("Rewrites", _caption(data, split), ("Style", "Before", "After"), pairs)


def _against(text: str, other: str) -> list[Piece]:
    """With the words marked that `other` lacks."""
    own = text.split()
    changes = difflib.SequenceMatcher(None, own, other.split(), autojunk=False).get_opcodes()
    parts = [Piece(" ".join(own[first:end]), kind != "equal") for kind, first, end, *_ in changes if end > first]
    return [piece for part in parts for piece in (part, Piece(" "))][:-1]


def _kyc(run: epath.Path, data: Sequence[Corpus], split: Split, limit: int | None) -> Iterator[Table]:
    model = kyc.load(run)
    if not data:
        shown = samples.read(run)
        answers = kyc.predict(model, [each.text for each in shown])
        rows = [[each.text, each.label or "", _said(model, each.text, answer)] for each, answer in zip(shown, answers)]
        yield Table("Predictions", _caption(data, split), ("Text", "Label", "Without a sketch"), rows)
        return
    result = kyc.evaluate(model, data, split=split, limit=limit)
    scores = [
        [name, "seen" if own["seen"] else "unseen", str(own["rows"])]
        + [f"{own[way]:.1f}" for way in ("without_sketch", "with_sketch")]
        for name, own in result["clients"].items()
    ]
    ways = ("Without a sketch", "With its sketch")
    yield Table("Metrics", f"{result['metric'].capitalize()} on {split}.", ("Client", "", "Rows", *ways), scores)
    rows, found = [], corpora.clients_in(data)
    for name in sorted(result["clients"], key=model.clients.__contains__)[: samples.MOST]:
        sketched, scored = clients.for_scoring(corpora.need_split(found[name], split), model.task, 0)
        scored = scored[: max(1, samples.MOST // len(result["clients"]))]
        texts = [row.text[: samples.LONGEST] for row in scored]
        sketch = virtual.sketch_for(model, [row.text for row in sketched])
        for row, text, *both in zip(scored, texts, kyc.predict(model, texts), kyc.predict(model, texts, sketch)):
            rows.append([name, text, row.label or "", *(_said(model, text, answer) for answer in both)])
    yield Table("Predictions", _caption(data, split), ("Client", "Text", "Label", *ways), rows)


def _said(model: kyc.KycModel, text: str, prediction: dict[str, Any]) -> Cell:
    described = model.task_definition.describe(text, prediction)
    if isinstance(described, str):
        return described
    return [piece for excerpt, label in described for piece in (Piece(excerpt, True, label), Piece(" "))]
