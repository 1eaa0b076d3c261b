"""`dam data inspect`. It needs no JAX."""

import json
from typing import Annotated

import typer

from dam_jax.cli import shared

app = typer.Typer(help="See how your files are read.")


@app.command()
def inspect(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, a folder of splits or of clients, or tfds:NAME.")
    ],
    as_json: shared.AsJson = False,
    text_column: shared.TextColumn = None,
    label_column: shared.LabelColumn = None,
    rename_label: shared.RenameLabel = None,
    sentences: shared.Sentences = False,
    target_column: shared.TargetColumn = None,
    encoding: shared.Encoding = "utf-8",
) -> None:
    """Show the format, the columns, the rows by split and label, the first rows, and what was skipped."""
    from dam_jax.data import inspection

    found = inspection.inspect(
        shared.reader(text_column, label_column, rename_label, sentences, target_column, encoding)(path)
    )
    if as_json:
        by_corpus = {
            name: {split: inspection.as_json(split_summary) for split, split_summary in each.items()}
            for name, each in found.items()
        }
        print(json.dumps(by_corpus))
        return
    for name, splits in found.items():
        print(name)
        for split, summary in splits.items():
            print(*inspection.long_form(split, summary), sep="\n")
