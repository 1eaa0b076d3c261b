"""`dam style evaluate`, `score`, `sheet` and `ratings`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from dam_jax.cli import shared
from dam_jax.cli.shared import AsJson, Fluency, Judge, Run, Seed, Target, report, start_jax
from dam_jax.data.disk import files
from dam_jax.data.disk.outputs import write_text
from dam_jax.errors import InputError

app = typer.Typer()

Split = Annotated[str, typer.Option(help="test, dev or train.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Score only this many of the first rows.")]
Sources = Annotated[
    list[str] | None, typer.Option("--source", help="A source domain, for the domain accuracy. Repeatable.")
]


@app.command()
def evaluate(
    run: Run,
    target: Target,
    as_json: AsJson = False,
    outputs: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a rewrite per row here.")] = None,
    split: Split = "test",
    limit: Limit = None,
    sources: Sources = None,
    judge: Judge = None,
    fluency_model: Fluency = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    sentences: shared.Sentences = False,
    target_column: shared.TargetColumn = None,
    min_score: shared.MinScore = None,
    encoding: shared.Encoding = "utf-8",
    force: shared.Force = False,
) -> None:
    """Rewrite a domain's rows to the other label, and score them."""
    corpus = shared.reader(text_column, label_column, rename_label, sentences, target_column, encoding=encoding)
    domain, others = corpus(target), [corpus(each) for each in sources or ()]
    if outputs is not None:
        shared.require_writable(outputs, force, run, domain, *others, judge, fluency_model)
    start_jax()
    from dam_jax import style

    result = style.evaluate(
        run,
        domain,
        split=split,
        limit=limit,
        sources=others,
        judge=judge,
        fluency_model=fluency_model,
        min_score=min_score,
    )
    if outputs is not None:
        write_text(outputs, "".join(line + "\n" for line in result.outputs))
    report(result.metrics, as_json)


@app.command()
def score(
    target: Target,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A rewrite per row, in order.")],
    as_json: AsJson = False,
    split: Split = "test",
    limit: Limit = None,
    sources: Sources = None,
    judge: Judge = None,
    fluency_model: Fluency = None,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    sentences: shared.Sentences = False,
    target_column: shared.TargetColumn = None,
    encoding: shared.Encoding = "utf-8",
) -> None:
    """Score any system's rewrites of a domain's rows."""
    corpus = shared.reader(text_column, label_column, rename_label, sentences, target_column, encoding=encoding)
    lines, others = list(files.lines(file)), [corpus(each) for each in sources or ()]
    start_jax()
    from dam_jax import style

    result = style.score(
        corpus(target), lines, split=split, limit=limit, sources=others, judge=judge, fluency_model=fluency_model
    )
    report(result, as_json)


@app.command()
def sheet(
    target: Target,
    rewrites: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Each system's rewrites, one per row.")],
    out: Annotated[Path, typer.Option(metavar="SHEET.csv", help="For the raters. SHEET.key.json goes beside it.")],
    sentences: Annotated[int, typer.Option(min=1, help="How many rows to draw.")] = 100,
    split: Split = "test",
    seed: Seed = 0,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    encoding: shared.Encoding = "utf-8",
    force: shared.Force = False,
) -> None:
    """Write a blinded, shuffled sheet on which people rate rewrites."""
    from dam_jax.data import domains
    from dam_jax.style.scoring import evaluation, ratings

    if out.is_dir():
        raise InputError(f"--out must name a file; {out} is a folder")
    domain = shared.reader(text_column, label_column, rename_label, encoding=encoding)(target)
    chosen, key = evaluation.read(domain, split), out.with_suffix(".key.json")
    for file in (out, key):
        shared.require_writable(file, force, domain, *rewrites)
    by_stem = len({file.stem for file in rewrites}) == len(rewrites)
    outputs = {
        file.stem if by_stem else str(file): domains.one_per_row(list(files.lines(file)), len(chosen.rows), file)
        for file in rewrites
    }
    ratings.write(ratings.make([row.text for row in chosen.rows], chosen.wanted, outputs, sentences, seed), out, key)
    print(f"Give each rater a copy of {out}. Keep {key} from them.", file=sys.stderr)


@app.command("ratings")
def summarise_ratings(
    key: Annotated[Path, typer.Argument(metavar="SHEET.key.json")],
    sheets: Annotated[list[Path], typer.Argument(metavar="FILLED.csv...", help="One for each rater.")],
    as_json: AsJson = False,
) -> None:
    """Summarise filled rating sheets, with the raters' agreement."""
    from dam_jax.style.scoring import ratings

    if len({file.resolve() for file in sheets}) < len(sheets):
        raise InputError("a sheet is named twice, and would count as two raters who agree")
    items = ratings.read_key(key)
    summary = ratings.summarise(items, [ratings.read(file, items) for file in sheets])
    if as_json:
        report(summary, as_json)
        return
    for system, criteria in summary["systems"].items():
        for criterion, found in criteria.items():
            mean = "{:.2f}  ({:.2f} to {:.2f})".format(found["mean"], *found["interval"]) if found else "not rated"
            print(f"{system:24} {criterion:8} {mean}")
    for criterion, alpha in summary["agreement"].items():
        print(f"{'Krippendorff alpha':24} {criterion:8}", "undefined" if alpha is None else f"{alpha:.2f}")
