"""`dam demo`, `bench`, `export` and `report`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from dam_jax.cli import shared
from dam_jax.cli.shared import AsJson, Seed, start_jax
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError


def demo(
    model: Annotated[str, typer.Option(help="A hub name, a folder, or t5-tiny.")] = "t5-small",
    steps: Annotated[int | None, typer.Option(min=0, help="Steps of each stage.")] = None,
    seed: Seed = 0,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="Keep the run here, for `dam style transfer`.")] = None,
) -> None:
    """Train DAML-ATM on a small bundled sample, with bundled teacher drafts, and show 20 rewrites."""
    start_jax(keep_freed_memory=False)  # it would raise the peak by 2 GB, and the demo must fit a laptop
    from dam_jax.tools import demo

    # The workflows' own lines are row counts and temporary paths, which say nothing to someone who is trying it out.
    workflows_log = logging.getLogger("dam_jax.style")
    workflows_log.setLevel(logging.WARNING)
    try:
        rewrites = demo.run(model, steps, seed, out)
    finally:
        workflows_log.setLevel(logging.NOTSET)
    for rewrite in rewrites:
        print(f"{rewrite.label:>11}  {rewrite.before}\n{'-> ' + rewrite.wanted:>11}  {rewrite.after}\n")


def bench(
    model: Annotated[
        str, typer.Option(help="t5-tiny, t5-small, t5-base, controlgen, conv4, conv4-84 or stream; random weights.")
    ] = "t5-small",
    tasks: Annotated[int, typer.Option(min=1)] = 4,
    sentences: Annotated[
        int, typer.Option(min=1, help="In each task's support and query; for conv4, images a class.")
    ] = 4,
    tokens: Annotated[
        int, typer.Option(min=1, help="Per sentence, in encoder and decoder; for stream, per step.")
    ] = 16,
    inner_steps: Annotated[int, typer.Option(min=1)] = 1,
    inner_lr: float = 1e-4,
    method: Annotated[str, typer.Option(help="auto, factored, autodiff or first_order.")] = "auto",
    dtype: Annotated[str, typer.Option(help="Of the matmuls' operands: float32 or bfloat16.")] = "float32",
    tasks_per_pass: Annotated[
        int | None, typer.Option(min=1, help="Tasks in a microbatch. By default, as many as fit.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed steps.")] = 5,
    seed: Seed = 0,
    as_json: AsJson = False,
    precision: Annotated[str, typer.Option(help="Of float32 on an accelerator: highest, high or default.")] = "high",
    compare: Annotated[bool, typer.Option("--compare", help="Time every method.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the result: .png, .svg or .pdf.")] = None,
    force: shared.Force = False,
) -> None:
    """Time one meta-gradient."""
    if plot is not None:
        shared.require_writable(plot, force)
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"cannot draw {plot}: its name must end in .png, .svg or .pdf")
    start_jax()
    from dam_jax.style import Settings
    from dam_jax.tools import bench
    from dam_jax.training import configs

    shape = {"tasks": tasks, "support_sentences": sentences, "query_sentences": sentences, "inner_steps": inner_steps}
    way = {"inner_lr": inner_lr, "method": method, "dtype": dtype, "tasks_per_pass": tasks_per_pass}
    job = model, configs.checked(Settings, shape | way | {"precision": precision}, "bench"), tokens, repeats, seed
    results = bench.compare(*job) if compare else {method: bench.run(*job)}
    if compare and not as_json:
        print(f"{'method':12}" + "".join(f"{title:>20}" for title, _ in bench.COMPARED.values()))
        for name, result in results.items():
            print(
                f"{name:12}" + "".join(f"{result[field] / unit:20.4g}" for field, (_, unit) in bench.COMPARED.items())
            )
    else:
        shared.report(results if compare else results[method], as_json)
    if plot is not None:
        bench.plot(results, plot)


def export(run: shared.Run, folder: Annotated[str, typer.Argument(metavar="FOLDER", help="New, or empty.")]) -> None:
    """Write a run's model so that transformers loads it."""
    start_jax()
    from dam_jax.tools import export

    export.write(run, folder)


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or that of `dam attribute`.")],
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("report.html"),
    data: Annotated[
        list[str] | None, typer.Option(metavar="CORPUS", help="Also evaluate on this domain, or on these clients.")
    ] = None,
    split: Literal["dev", "test"] = "test",
    limit: Annotated[int | None, typer.Option(min=1, help="Evaluate on so many rows.")] = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    sentences: shared.Sentences = False,
    encoding: shared.Encoding = "utf-8",
    judge: shared.Judge = None,
    fluency_model: shared.Fluency = None,
    training_text: Annotated[bool, typer.Option("--training-text", help="Show rows of the training files.")] = False,
    force: shared.Force = False,
) -> None:
    """Write loss curves and metrics, or attributions, as one HTML page."""
    given = list(map(shared.reader(text_column, label_column, rename_label, sentences, encoding=encoding), data or ()))
    shared.require_writable(out, force, run, *given, judge, fluency_model)
    start_jax()
    from dam_jax.attribution import results
    from dam_jax.tools import attribution_report, report

    if results.are_in(Path(run)):
        if given:
            raise InputError(f"{run} is a folder of `dam attribute`, which is not evaluated on --data")
        outputs.write_text(out, attribution_report.page(Path(run)))
        return
    scoring = report.Scoring(given, split, limit, judge, fluency_model)
    outputs.write_text(out, report.page(run, scoring, training_text))
