"""`dam attribute` and `dam select`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dam_jax.attribution import tables
from dam_jax.cli import shared
from dam_jax.data import Corpus, corpora, whole_rows
from dam_jax.data.disk import files, outputs
from dam_jax.errors import InputError

if TYPE_CHECKING:
    from dam_jax.attribution import results
    from dam_jax.attribution.settings import Settings

_PRINTED_QUERIES, _PRINTED_ROWS, _PRINTED_CHARACTERS = 4, 3, 100

Train = Annotated[str, typer.Argument(metavar="TRAIN", help="Texts, prompts with completions, or chats.")]
Queries = Annotated[str, typer.Argument(metavar="QUERIES", help="The rows whose loss is to be explained or lowered.")]
Model = Annotated[str, typer.Option(metavar="NAME", help="A Llama, Qwen or GPT-2, as a hub name or a folder.")]
AllWeights = Annotated[bool, typer.Option("--all-weights", help="Train every weight, in place of LoRA adapters.")]
Rank = Annotated[int, typer.Option(min=1, help="The rank of the LoRA adapters.")]
Epochs = Annotated[int, typer.Option(min=1, help="How many times to train on each row.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Rows in a step, on average.")]
Microbatches = Annotated[int, typer.Option(min=1, help="Microbatches per step, for gradient accumulation.")]
Shuffle = Annotated[bool, typer.Option(help="Without it, each step takes the file's next rows.")]
LearningRate = Annotated[float | None, typer.Option(help="Peak learning rate: 5e-4, or 5e-5 for all weights.")]
Schedule = Annotated[Literal["linear", "cosine", "constant"], typer.Option(help="The learning rate's decay.")]
Warmup = Annotated[float, typer.Option(help="The fraction of the steps in which the learning rate rises.")]
EpsRoot = Annotated[float | None, typer.Option(help="AdamW's eps_root. By default a short trial chooses it.")]
MaxLength = Annotated[int, typer.Option(min=2, help="The maximum number of tokens in a row.")]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut longer rows, which are otherwise refused.")]
Check = Annotated[bool, typer.Option(help="Compare the scores with two or three retrainings, and refuse noise.")]
PromptColumn = Annotated[list[str] | None, typer.Option(metavar="NAME", help="The prompt's column; not scored.")]


def attribute(
    train: Train,
    queries: Queries,
    model: Model,
    out: Annotated[str, typer.Option(metavar="FOLDER", help="For the results. An existing run there is reused.")],
    all_weights: AllWeights = False,
    rank: Rank = 8,
    epochs: Epochs = 1,
    batch_size: BatchSize = 8,
    microbatches: Microbatches = 1,
    shuffle: Shuffle = True,
    learning_rate: LearningRate = None,
    schedule: Schedule = "linear",
    warmup: Warmup = 0.1,
    weight_decay: float = 0.0,
    eps_root: EpsRoot = None,
    max_length: MaxLength = 1024,
    truncate: Truncate = False,
    seed: shared.Seed = 0,
    check: Check = True,
    retrainings: Annotated[int | None, typer.Option(min=3, help="Measure the LDS by this many retrainings.")] = None,
    queries_at_once: Annotated[
        int | None, typer.Option(min=1, help="Queries per backward sweep. By default, as many as fit.")
    ] = None,
    text_column: shared.TextColumn = None,
    prompt_column: PromptColumn = None,
    encoding: shared.Encoding = "utf-8",
    force: Annotated[
        bool, typer.Option("--force", help="Replace the folder's scores with those of new queries.")
    ] = False,
) -> None:
    """Data attribution: fine-tune a model, and find how much each row raised or lowered each query's loss."""
    settings, folder = _settings(locals()), _local_folder(out)
    given = Corpus(train, encoding=encoding), Corpus(queries, encoding=encoding)
    rows, asked = _read(given, text_column, prompt_column)
    shared.start_jax()
    from dam_jax.attribution import scoring

    table = "scores" + {"csv": ".csv", "spreadsheet": ".xlsx", "arrow": ".parquet"}.get(_format(train), ".jsonl")
    inputs = [path for corpus in given for path in corpora.files_of(corpus)]
    request = scoring.Request(folder, table, inputs, check, retrainings or 0, queries_at_once, force)
    _print(scoring.attribute(settings, rows, asked, request))
    print(f"{folder} has {scoring.SCORES}, {table} and the tuned model. `dam report` shows each token's share.")


def select(
    train: Train,
    queries: Queries,
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="For the rows to keep: jsonl, csv, xlsx, parquet, ...")],
    drop: Annotated[float, typer.Option(min=0, max=1, help="The fraction of the rows to leave out.")] = 0.2,
    rounds: Annotated[int, typer.Option(min=1, help="Each round trains once, and differentiates that run.")] = 3,
    held_out: Annotated[
        float, typer.Option(min=0, max=0.9, help="The fraction of the queries kept for evaluation.")
    ] = 0.25,
    work: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="For checkpoints, so that a repeated command resumes.")
    ] = None,
    all_weights: AllWeights = False,
    rank: Rank = 8,
    epochs: Epochs = 1,
    batch_size: BatchSize = 8,
    microbatches: Microbatches = 1,
    shuffle: Shuffle = True,
    learning_rate: LearningRate = None,
    schedule: Schedule = "linear",
    warmup: Warmup = 0.1,
    weight_decay: float = 0.0,
    eps_root: EpsRoot = None,
    max_length: MaxLength = 1024,
    truncate: Truncate = False,
    seed: shared.Seed = 0,
    check: Check = True,
    text_column: shared.TextColumn = None,
    prompt_column: PromptColumn = None,
    encoding: shared.Encoding = "utf-8",
    force: shared.Force = False,
) -> None:
    """Data selection: write the training rows that best lower the queries' loss."""
    settings, folder = _settings(locals()), None if work is None else _local_folder(work)
    if not drop > 0 or not held_out >= 0:
        raise InputError("--drop must be above 0, and --held-out 0 or more")
    given = Corpus(train, encoding=encoding), Corpus(queries, encoding=encoding)
    whole_rows.require_format(out)
    shared.require_writable(out, force, *given, model)
    rows, asked = _read(given, text_column, prompt_column)
    shared.start_jax()
    from dam_jax.attribution import selection, tuning

    request = selection.Request(drop, rounds, held_out, check, folder)
    found = selection.select(tuning.Tuning(settings, rows, asked), request)
    whole_rows.write([row.fields for row, is_kept in zip(rows, found.is_kept) if is_kept], out)
    print(f"{out} has {found.is_kept.sum():,} of the {len(rows):,} rows.")
    if found.losses is None:
        print("No query was held out, so the selection was not judged.")
    else:
        with_all, with_kept = found.losses
        print(
            f"The loss of {found.held_out} held-out queries is {with_kept:.4f} with them, and {with_all:.4f} with all."
        )


def _settings(flags: Mapping[str, Any]) -> "Settings":
    from dam_jax.attribution.settings import Settings
    from dam_jax.training import configs

    return configs.checked(Settings, {name: flags[name] for name in Settings.__dataclass_fields__})


def _local_folder(name: str) -> Path:
    if "://" in name:
        raise InputError(f"cannot write {name}: this command needs a folder on a disk")
    outputs.require_outside_runs(Path(name))
    return Path(name)


def _read(
    given: tuple[Corpus, Corpus], text_column: list[str] | None, prompt_column: list[str] | None
) -> tuple[list[tables.Row], list[tables.Row]]:
    names = tables.ColumnNames(text_column or (), prompt_column or ())
    rows, query_split = tables.read(given[0], "train", names), "dev" if corpora.find_split(given[1], "dev") else "test"
    return rows, tables.read(given[1], query_split, names)


def _format(location: str) -> str:
    return files.format_of(Path(location)) or ""


def _print(found: "results.Scoring") -> None:
    from dam_jax.attribution import results

    def excerpt(text: str) -> str:
        """Shortens a text to one line, and escapes control characters so that a terminal does not act on them."""
        line = "".join(
            character if character.isprintable() else repr(character)[1:-1] for character in " ".join(text.split())
        )
        half = _PRINTED_CHARACTERS // 2
        return line if len(line) <= _PRINTED_CHARACTERS else f"{line[:half]} ... {line[-half:]}"

    for number, query in enumerate(found.queries[:_PRINTED_QUERIES], 1):
        print(
            f"Query {number}, whose loss went from {query.loss_before:.3f} to {query.loss:.3f}: {excerpt(query.text)}"
        )
        for effect, rows in (("helped", query.helped), ("hurt", query.hurt)):
            for row in rows[:_PRINTED_ROWS]:
                print(f"  {effect:6} {row.score:+9.2e}  row {row.number:<6} {excerpt(row.text)}")
    if (others := len(found.queries) - _PRINTED_QUERIES) > 0:
        print(f"{others} more queries are not shown.")
    print(results.verdict(found.check))
