"""Options and output that several commands share."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from dam_jax.data import Columns, Corpus, corpora, whole_rows
from dam_jax.data.disk import files, outputs
from dam_jax.errors import InputError

# Runs and corpora stay strings, because Path would turn gs:// into gs:/.
Run = Annotated[str, typer.Argument(metavar="RUN", help="A finished run folder.")]
Target = Annotated[str, typer.Argument(metavar="TARGET", help="A folder of splits, one file, or tfds:NAME.")]
TextColumn = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="The text's column, by name or by number from 1. Repeatable.")
]
LabelColumn = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="The label's column, by name or by number from 1. Repeatable.")
]
TargetColumn = Annotated[list[str] | None, typer.Option(metavar="NAME", help="For pairs: the column of the rewrites.")]
RenameLabel = Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a label. Repeatable.")]
Sentences = Annotated[bool, typer.Option("--sentences", help="Split each row's text into sentences.")]
Encoding = Annotated[str, typer.Option(metavar="NAME", help="The text files' encoding, such as cp1252 or utf-16.")]
TextFile = Annotated[
    Path | None, typer.Argument(metavar="[FILE]", help="A table, or a text on each line; standard input by default.")
]
Table = Annotated[Path | None, typer.Option(metavar="TABLE", help="Write the rows with their outputs: csv, xlsx, ...")]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that exists, unless it is an input or in a run.")]
Judge = Annotated[
    str | None,
    typer.Option(help="The style classifier to score with: a BERT's hub name or folder, or tfidf. MiniLM by default."),
]
Fluency = Annotated[
    str | None,
    typer.Option(help="The model for perplexity: a GPT-2's hub name or folder, or none. DistilGPT2 by default."),
]
Database = Annotated[Path, typer.Option(metavar="FILE", help="The service's SQLite file.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed.")]
Out = Annotated[str, typer.Option(metavar="RUN", help="The run folder to write, or to resume.")]
Steps = Annotated[int | None, typer.Option(min=0, help="Training steps in each stage.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.toml", help="A file of further settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MinScore = Annotated[
    float | None, typer.Option(min=0, max=1, help="Keep the input where its rewrite scores less; 0 turns this off.")
]
Distributed = Annotated[
    bool, typer.Option("--distributed", help="Join the other processes of a Slurm, MPI or TPU job.")
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join a job by hand: the address of process 0.")
]
Processes = Annotated[int | None, typer.Option(min=1, help="With --coordinator: the number of processes.")]
ProcessId = Annotated[int | None, typer.Option(min=0, help="With --coordinator: this process's index, from 0.")]


def start_jax(
    distributed: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    keep_freed_memory: bool = True,
) -> None:
    """Makes the process-wide settings that suit a command, but that a library must leave to its caller."""
    by_hand = (coordinator, processes, process_id)
    if by_hand.count(None) not in (0, 3):
        raise InputError("--coordinator, --processes and --process-id go together")
    if processes is not None and process_id is not None and process_id >= processes:
        raise InputError(f"--process-id must be below --processes, which is {processes}")
    if coordinator is not None and not _is_an_address(coordinator):
        raise InputError(f"--coordinator takes HOST:PORT, such as 10.0.0.2:8476; got {coordinator}")

    from dam_jax.cli import devices
    from dam_jax.runs import announcements
    from dam_jax.training import machine

    announcements.ANNOUNCERS.add(devices.announce)
    if keep_freed_memory:
        machine.keep_freed_memory()
    if distributed or coordinator:
        _join(coordinator, processes, process_id)
    machine.cache_compilations()


def _is_an_address(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return bool(host) and "/" not in host and port.isascii() and port.isdecimal() and 0 < int(port[:6]) < 2**16


def _join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    import jax

    # JAX's preemption service catches SIGTERM and only records it, so a job preempted while loading would not stop.
    jax.config.update("jax_enable_preemption_service", False)
    visible = {name: jax.config.values[name] for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices")}
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot run while `initialize` blocks
    try:
        jax.distributed.initialize(coordinator, processes, process_id)
    except ValueError as error:
        raise InputError(f"found no job to join ({error}); pass --coordinator, --processes and --process-id") from None
    finally:
        signal.signal(signal.SIGINT, handler)
    # Under Slurm and Open MPI, JAX assumes a process for each GPU, and hides the others.
    if _is_alone_on_its_host() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        for name, devices in visible.items():
            jax.config.update(name, devices)


def _is_alone_on_its_host() -> bool:
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return os.environ.get("SLURM_NTASKS") == os.environ.get("SLURM_STEP_NUM_NODES")


def reader(
    text: list[str] | None,
    label: list[str] | None = None,
    renamed: list[str] | None = None,
    sentences: bool = False,
    target: list[str] | None = None,
    encoding: str = files.UTF8,
) -> Callable[[object], Corpus]:
    """Returns a function that turns a location into a `Corpus` with these flags."""
    pairs = {old: new for old, _, new in (pair.partition("=") for pair in renamed or ())}
    if not all(old and new for old, new in pairs.items()):
        raise InputError("--rename-label takes OLD=NEW")
    columns = Columns(text or (), label or (), pairs, target or ())
    return lambda location: Corpus(str(location), columns, sentences, encoding)


def require_writable(file: Path, force: bool, *inputs: Corpus | str | Path | None) -> None:
    """Checks an output path before the work starts. A `Corpus` among the inputs protects all its splits' files."""
    paths = (path for each in inputs for path in (corpora.files_of(each) if isinstance(each, Corpus) else [each]))
    outputs.require_writable(file, paths, force)


class Texts(NamedTuple):
    lines: Iterable[str]
    is_typed: bool = False  # typed at a terminal, so each line must be answered at once
    rows: Sequence[whole_rows.Row] = ()  # filled if the input is a table, or if one is to be written


@contextlib.contextmanager
def texts_of(file: Path | None, text_column: list[str] | None, encoding: str, out: Path | None) -> Iterator[Texts]:
    """Opens the input of a command that processes each line or row, and that may write the rows back to `out`."""
    if out:
        whole_rows.require_format(out)
    if file and (text_column or files.format_of(file)):
        table = reader(text_column, encoding=encoding)(file)
        if out:
            whole_rows.require_one_table(table)
        rows = whole_rows.read(corpora.need_split(table, "test"))
        yield Texts([row.text for row in rows], rows=rows)
        return
    if text_column:
        raise InputError("--text-column needs a FILE; standard input has a text on each line")
    with contextlib.nullcontext(sys.stdin.buffer) if file is None else files.opened(file) as stream:
        lines = files.lines_in(stream, file or "standard input", encoding)
        rows = [whole_rows.Row(line, {"text": line}) for line in lines] if out else []
        yield Texts([row.text for row in rows], rows=rows) if out else Texts(lines, stream.isatty())


def report(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    intervals = result.get("intervals", {})
    for name, value in result.items():
        if name != "intervals":
            within = "  ({:.1f} to {:.1f})".format(*intervals[name]) if name in intervals else ""
            print(f"{name:18}{value:.5g}{within}" if isinstance(value, float) else f"{name:18}{value}")
