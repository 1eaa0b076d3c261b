"""`dam kyc train`, `sketch`, `predict`, `coverage`, `evaluate` and `serve`."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from dam_jax.cli import shared

app = typer.Typer(help="Train and serve one model that adapts to each client from its word counts.")

_Clients = Annotated[
    list[str],
    typer.Argument(metavar="CLIENTS...", help="A folder of clients, or each client: a folder, a file or tfds:NAME."),
]


@app.command()
def train(
    task: Annotated[str, typer.Argument(help="ner (named entities), classify, or lm (a language model).")],
    clients: _Clients,
    out: shared.Out,
    hold_out: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave out a client; repeatable.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The backbone: a hub name or folder, lstm, lstm-large, or a finished run.")
    ] = None,
    head: Annotated[
        str | None, typer.Option(help="counts (the default), concat (the paper's), deep, decompose, moe, moe-g, none.")
    ] = None,
    steps: shared.Steps = None,
    seed: shared.Seed = 0,
    config: shared.Config = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    distributed: shared.Distributed = False,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    encoding: shared.Encoding = "utf-8",
) -> None:
    """Train one model on many clients' files, or resume its training."""
    given = list(map(shared.reader(text_column, label_column, rename_label, encoding=encoding), clients))
    shared.start_jax(distributed, coordinator, processes, process_id)
    from dam_jax import kyc
    from dam_jax.training import configs

    settings = configs.chosen(kyc.Settings, config, head=head, trunk_steps=steps, head_steps=steps)
    kyc.train(task, given, out, model=model, hold_out=hold_out or (), settings=settings, seed=seed)


@app.command()
def sketch(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Text files. Of a folder or tfds:NAME, train is read.")
    ],
    out: Annotated[Path, typer.Option(metavar="SKETCH.json")],
    min_count: Annotated[
        int, typer.Option(min=1, help="Leave out words seen fewer times. 1 also keeps words that only one text has.")
    ] = 2,
    summary: Annotated[bool, typer.Option("--summary", help="Add ten whole sentences of the text.")] = False,
    text_column: shared.TextColumn = None,
    encoding: shared.Encoding = "utf-8",
    force: shared.Force = False,
) -> None:
    """Count a client's words, without addresses and long numbers. It needs no model."""
    from dam_jax.data import corpora, counting, documents
    from dam_jax.data import summary as summaries
    from dam_jax.data.disk import outputs

    splits = [corpora.need_split(shared.reader(text_column, encoding=encoding)(file), "train") for file in files]

    def texts() -> Iterator[str]:
        return (document.text for split in splits for document in documents.stream(split))

    shared.require_writable(out, force, *(split.corpus for split in splits))
    counted = counting.sketch(texts(), min_count=min_count)
    log = logging.getLogger(__name__)
    if not counted.counts:
        log.warning("the sketch has no word, so a model will ignore it; give more texts, or pass --min-count 1")
    elif left_out := counted.words - sum(counted.counts.values()):
        log.info("left out %d of %d words: rare ones, addresses and long numbers", left_out, counted.words)
    outputs.write_text(out, (summaries.added(counted, texts()) if summary else counted).to_json() + "\n")


@app.command()
def predict(
    run: shared.Run,
    file: shared.TextFile = None,
    sketch: Annotated[Path | None, typer.Option(metavar="SKETCH.json", help="Adapt to this client.")] = None,
    out: shared.Table = None,
    text_column: shared.TextColumn = None,
    encoding: shared.Encoding = "utf-8",
    force: shared.Force = False,
) -> None:
    """Print a JSON line for each text, or write the table back with the predictions."""
    from dam_jax.data import counting, whole_rows

    counted = counting.read(sketch) if sketch else None
    if out:
        shared.require_writable(out, force, file, sketch, run)
    with shared.texts_of(file, text_column, encoding, out) as texts:
        shared.start_jax()
        from dam_jax import kyc
        from dam_jax.kyc import inference, prediction_tables

        batch = 1 if texts.is_typed else inference.TEXTS_PER_BATCH
        predictions = kyc.predict(kyc.load(run), texts.lines, counted, batch=batch)
        if out:
            return whole_rows.write(prediction_tables.joined(texts.rows, predictions, out), out)
        for prediction in predictions:
            print(json.dumps(prediction), flush=True)


@app.command()
def coverage(
    run: shared.Run, sketch: Annotated[Path, typer.Argument(metavar="SKETCH.json")], as_json: shared.AsJson = False
) -> None:
    """Say whether a run uses a sketch, and how much of it the run knows."""
    from dam_jax.data import counting

    counted = counting.read(sketch)
    shared.start_jax()
    from dam_jax import kyc

    shared.report(kyc.coverage(kyc.load(run), counted), as_json)


@app.command()
def evaluate(
    run: shared.Run,
    clients: _Clients,
    split: Literal["dev", "test"] = "test",
    limit: Annotated[int | None, typer.Option(min=1, help="Score this many rows of each client.")] = None,
    seed: shared.Seed = 0,
    as_json: shared.AsJson = False,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    encoding: shared.Encoding = "utf-8",
) -> None:
    """Score each client, with its sketch and without."""
    given = list(map(shared.reader(text_column, label_column, rename_label, encoding=encoding), clients))
    shared.start_jax()
    from dam_jax import kyc
    from dam_jax.kyc import evaluation

    result = kyc.evaluate(kyc.load(run), given, split=split, limit=limit, seed=seed)
    evaluation.require_scores(result)
    if as_json:
        print(json.dumps(result))
        return
    width = max(map(len, [result["metric"], *result["clients"], *result.get("not_scored", ())]))
    print(f"{result['metric']:{width}}  {'':6}  without sketch  with sketch")
    for name, scores in result["clients"].items():
        seen = "seen" if scores["seen"] else "unseen"
        print(f"{name:{width}}  {seen:6}  {scores['without_sketch']:14.1f}  {scores['with_sketch']:11.1f}")
    for name, reason in result.get("not_scored", {}).items():
        print(f"{name:{width}}  not scored: {reason}")


@app.command()
def serve(
    run: shared.Run,
    db: shared.Database,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs DAM_OPERATOR_KEY.")] = "127.0.0.1",
    operator_key: Annotated[
        str | None,
        typer.Option(envvar="DAM_OPERATOR_KEY", help="The bearer token for registering. The variable is safer."),
    ] = None,
) -> None:
    """Serve a run over HTTP."""
    shared.start_jax()
    from dam_jax.kyc.service import server

    server.serve(run, db, host, port, operator_key)
