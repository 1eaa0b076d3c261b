"""`dam style ...`"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dam_jax.cli.shared import AsJson, Coordinator, Distributed, Processes, ProcessId, Seed, report, start_jax
from dam_jax.data import domains
from dam_jax.errors import InputError

app = typer.Typer(help="Learn to rewrite sentences from one style to another.")

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A finished run folder.")]
Target = Annotated[Path, typer.Argument(metavar="TARGET", help="A folder of train, dev and test files, or one file.")]
Out = Annotated[Path, typer.Option(help="The run folder to write, or to resume.")]
Steps = Annotated[int | None, typer.Option(min=0, help="Steps of each stage.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Further settings.")]


def _settings(defaults: Any, config: Path | None, **flags: Any) -> Any:
    from dam_jax.style import settings

    chosen = defaults if config is None else settings.from_file(config, defaults)
    return settings.changed(chosen, {name: value for name, value in flags.items() if value is not None})


@app.command()
def train(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Two or more domains.")],
    out: Out,
    model: Annotated[str, typer.Option(help="A hub name, a folder, or t5-tiny.")] = "t5-small",
    loss: Annotated[str | None, typer.Option(help="infill (the default), or paper.")] = None,
    steps: Steps = None,
    seed: Seed = 0,
    config: Config = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Train on the source domains: stage 1, then DAML."""
    start_jax(distributed, coordinator, processes, process_id)
    from dam_jax import style

    settings = _settings(style.Settings(), config, loss=loss, pretrain_steps=steps, meta_steps=steps)
    style.train(sources, out, model=model, settings=settings, seed=seed)


@app.command()
def adapt(
    run: Run,
    target: Target,
    shots: Annotated[str, typer.Option(metavar="N", help="How many sentences to learn from: a number, 0 or all.")],
    out: Out,
    steps: Steps = None,
    seed: Seed = 0,
    config: Config = None,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
) -> None:
    """Adapt a run to a new domain from a few of its sentences."""
    if shots != "all" and not shots.isdecimal():
        raise InputError(f"--shots must be a whole number or all; got {shots}")
    count: int | Literal["all"] = "all" if shots == "all" else int(shots)
    start_jax(distributed, coordinator, processes, process_id)
    from dam_jax import style

    settings = _settings(style.model.describe(run)[1], config, adapt_steps=steps)
    style.adapt(run, target, out, shots=count, settings=settings, seed=seed)


@app.command()
def transfer(
    run: Run,
    to: Annotated[str, typer.Option(metavar="LABEL", help="The style to rewrite into.")],
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="UTF-8 text; standard input by default.")
    ] = None,
) -> None:
    """Rewrite text: a line in, a line out."""
    with contextlib.nullcontext(sys.stdin.buffer) if file is None else file.open("rb") as stream:
        start_jax()
        from dam_jax import style

        style.model.label_number(style.model.describe(run)[0].labels, to)
        batch = 1 if stream.isatty() else style.rewriting.LINES_PER_BATCH
        for line in style.transfer(style.load(run), _lines(stream, file or "standard input"), to, batch=batch):
            sys.stdout.buffer.write(line.encode() + b"\n")
            sys.stdout.buffer.flush()


def _lines(stream: Iterable[bytes], name: object) -> Iterator[str]:
    for number, line in enumerate(stream, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"{name}, line {number}: not UTF-8 text") from None


@app.command()
def evaluate(
    run: Run,
    target: Target,
    as_json: AsJson = False,
    outputs: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a rewrite per row here.")] = None,
    split: Annotated[str, typer.Option(help="test, dev or train.")] = "test",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first rows.")] = None,
) -> None:
    """Rewrite a domain's rows to the other label, and score them."""
    if outputs is not None and (outputs.is_dir() or not outputs.parent.is_dir()):
        raise InputError(f"cannot write {outputs}: it must be a file in a folder that exists")
    if outputs is not None and outputs.exists() and outputs.samefile(domains.find_split(target, split) or target):
        raise InputError(f"--outputs would overwrite {outputs}, which is being evaluated")
    start_jax()
    from dam_jax import style

    result = style.evaluate(run, target, split=split, limit=limit)
    if outputs is not None:
        outputs.write_text("".join(line + "\n" for line in result.outputs), "utf-8")
    report(result.metrics, as_json)
