"""`dam style train`, `adapt` and `transfer`."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from dam_jax.cli import shared
from dam_jax.cli.shared import reader, require_writable, start_jax, texts_of
from dam_jax.data import whole_rows
from dam_jax.data.rows.columns import Columns
from dam_jax.errors import InputError

app = typer.Typer(help="Learn to rewrite sentences from one style to another.")

ReuseDrafts = Annotated[
    list[str] | None, typer.Option(metavar="RUN", help="Take the teacher's drafts from an earlier run. Repeatable.")
]

_FIELDS, _COLUMN_PREFIX = ("text", "status", "score", "alternatives"), "rewrite_"


def _prepare_for(sharding: str) -> None:
    from dam_jax.training import machine

    if sharding in ("fsdp", "tensor"):
        machine.spare_cpu_threads()


def _count(shots: str) -> int | Literal["all"]:
    if shots != "all" and not (shots.isdecimal() and len(shots) < 19):
        raise InputError(f"--shots must be a whole number or all; got {shots[:40]}")
    return "all" if shots == "all" else int(shots)


@app.command()
def train(
    out: shared.Out,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE...", help="A file or folder per source domain; DAML needs two."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="t5 (the default), crossalign, controlgen, dast, catgen or fgim.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="cpu (the default), or paper for the authors' sizes.")] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A T5 or BART: a hub name, a folder, t5-tiny or bart-tiny. The default follows --loss."),
    ] = None,
    strategy: Annotated[
        str | None, typer.Option(help="daml (t5's default), maml, fine-tuning, domain-shift, joint or in-domain.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="The target domain. joint and in-domain need it.")] = None,
    shots: Annotated[
        str | None, typer.Option(metavar="N", help="How many of --target's sentences to train on, or all.")
    ] = None,
    loss: Annotated[
        str | None,
        typer.Option(help="pairs, made-pairs (distillation), infill or paper. The default follows the data."),
    ] = None,
    steps: shared.Steps = None,
    seed: shared.Seed = 0,
    config: shared.Config = None,
    reuse_drafts: ReuseDrafts = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    sentences: shared.Sentences = False,
    target_column: shared.TargetColumn = None,
    distributed: shared.Distributed = False,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    encoding: shared.Encoding = "utf-8",
) -> None:
    """Train on the source domains: ordinary training, then the strategy's second stage."""
    count = None if shots is None else _count(shots)
    corpus = reader(text_column, label_column, rename_label, sentences, target_column, encoding=encoding)
    start_jax(distributed, coordinator, processes, process_id)
    from dam_jax import style
    from dam_jax.training import configs

    each_stage = {"pretrain_steps": steps, "meta_steps": steps, "adapt_steps": steps if target else None}
    settings = configs.chosen(
        style.Settings, config, {}, system=system, preset=preset, loss=loss, strategy=strategy, **each_stage
    )
    _prepare_for(settings.sharding)
    domains, new = [corpus(each) for each in sources or ()], None if target is None else corpus(target)
    reused = reuse_drafts or ()
    style.train(domains, out, model=model, settings=settings, seed=seed, target=new, shots=count, reuse_drafts=reused)


@app.command()
def adapt(
    run: shared.Run,
    target: shared.Target,
    shots: Annotated[str, typer.Option(metavar="N", help="How many target sentences to train on: 0 or more, or all.")],
    out: shared.Out,
    steps: shared.Steps = None,
    seed: shared.Seed = 0,
    config: shared.Config = None,
    reuse_drafts: ReuseDrafts = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    sentences: shared.Sentences = False,
    target_column: shared.TargetColumn = None,
    distributed: shared.Distributed = False,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    encoding: shared.Encoding = "utf-8",
) -> None:
    """Adapt a run to a new domain from a few of its sentences."""
    count = _count(shots)
    corpus = reader(text_column, label_column, rename_label, sentences, target_column, encoding=encoding)
    start_jax(distributed, coordinator, processes, process_id)
    from dam_jax import style
    from dam_jax.training import configs

    _, inherited = style.run_folder.describe(run)
    settings = configs.chosen(style.Settings, config, inherited.chosen_values(), adapt_steps=steps)
    _prepare_for(settings.sharding)
    style.adapt(run, corpus(target), out, shots=count, settings=settings, seed=seed, reuse_drafts=reuse_drafts or ())


def _own_labels(
    rows: Sequence[whole_rows.Row], columns: Columns, labels: list[str], file: Path | None
) -> list[str | None] | None:
    """Each row's present label. An unnamed column may hold anything, so it counts only if all values are labels."""
    if columns.label and not rows:
        raise InputError("--label-column needs a table; for plain lines, give their label with --from")
    found = whole_rows.labels(rows, columns, file)
    unknown = sorted({label for label in found if label} - set(labels))
    if unknown and columns.label:
        known = f"the run's are {', '.join(labels)}; --rename-label OLD=NEW makes them agree"
        raise InputError(f"{file} has the unknown label {unknown[0][:40]!r}; {known}")
    return found if any(found) and not unknown else None


@app.command()
def transfer(
    run: shared.Run,
    to: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The style to rewrite into, unless the run knows only one.")
    ] = None,
    from_label: Annotated[
        str | None, typer.Option("--from", metavar="LABEL", help="The style that every line has now, if you know it.")
    ] = None,
    file: shared.TextFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="A JSON line for each: its text, status and score.")] = False,
    alternatives: Annotated[int, typer.Option(min=0, metavar="N", help="Up to N more rewrites; implies --json.")] = 0,
    min_score: shared.MinScore = None,
    encoding: shared.Encoding = "utf-8",
    out: shared.Table = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    force: shared.Force = False,
) -> None:
    """Rewrite text: a line in, a line out. Or write a table back with its rewrites."""
    if out:
        require_writable(out, force, file, run)
    with texts_of(file, text_column, encoding, out) as texts:
        if out:
            whole_rows.require_new_columns(texts.rows, [_COLUMN_PREFIX + name for name in _FIELDS])
        start_jax()
        from dam_jax import style

        described, _ = style.run_folder.describe(run)
        columns = reader(text_column, label_column, rename_label)(file).columns
        own = from_label or _own_labels(texts.rows, columns, described.labels, file)
        for label in filter(None, (to, from_label)):
            style.model.label_number(described.labels, label)  # refuses an unknown label before the weights are read
        batch, statuses, answers = 1 if texts.is_typed else style.rewriting.LINES_PER_BATCH, Counter[str](), []
        for record in style.rewrites(
            style.load(run),
            texts.lines,
            to,
            from_label=own,
            batch=batch,
            min_score=min_score,
            alternatives=alternatives,
        ):
            statuses[record.status] += 1
            fields: dict[str, object] = dict(zip(_FIELDS, record[:3]))
            if alternatives:
                fields["alternatives"] = [each._asdict() for each in record.alternatives]
            if out:
                answers.append({_COLUMN_PREFIX + name: value for name, value in fields.items()})
                continue
            # A table's cell may have several lines.
            line = json.dumps(fields, ensure_ascii=False) if as_json or alternatives else record.text.replace("\n", " ")
            sys.stdout.buffer.write(line.encode() + b"\n")
            sys.stdout.buffer.flush()
    if out:
        whole_rows.write([row.fields | answer for row, answer in zip(texts.rows, answers, strict=True)], out)
    if statuses["failed"]:
        logging.getLogger(__name__).warning(
            "%d of %d lines had no good rewrite, and came back unchanged", statuses["failed"], statuses.total()
        )
