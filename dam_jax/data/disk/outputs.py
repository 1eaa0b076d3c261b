"""Safe writing: a command never overwrites its input or writes into a run, and replaces a file only with --force."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dam_jax.errors import InputError

RECORD = "run.json"
_RUN_CONTENTS = ("run.lock", "model", "checkpoints", "metrics.jsonl")

# Each checked path's `force`. It is kept from the check until the write, so that no command can forget to pass it on.
_may_replace: dict[str, bool] = {}


def is_a_run(folder: Any) -> bool:
    """Whether a local or bucket folder is a run. A damaged run counts, and another program's run.json does not."""
    return (folder / RECORD).is_file() and (
        any((folder / name).exists() for name in _RUN_CONTENTS) or b'"stages"' in (folder / RECORD).read_bytes()
    )


def require_outside_runs(path: Any) -> None:
    """Refuses a path inside a run folder, after resolving symbolic links and `..`."""
    is_local = "://" not in str(path)
    for parent in Path(os.path.realpath(path)).parents if is_local else list(path.parents)[:-2]:
        with contextlib.suppress(PermissionError):
            if is_a_run(parent):
                raise InputError(f"cannot write {path}: it is inside the run {parent}; choose a place outside it")


def require_writable(file: Path, inputs: Iterable[str | os.PathLike[str] | None] = (), force: bool = False) -> None:
    """Checks an output path. Call it before the work starts. A folder among the `inputs` protects all its files."""
    if file.is_dir() or not (file.parent.is_dir() and Path(os.path.realpath(file)).parent.is_dir()):
        raise InputError(f"cannot write {file}: it must be a file in a folder that exists")
    existing = file.stat() if file.is_file() else None  # None if it is new, or a pipe or a terminal
    if existing and any(os.path.samestat(existing, other) for other in _statuses(inputs)):
        raise InputError(f"this would overwrite {file}, which is an input")
    require_outside_runs(file)
    if existing and not (force or _is_standard_output(existing)):
        raise InputError(f"{file} exists; pass --force to replace it")
    _may_replace[os.path.realpath(file)] = force


def _statuses(inputs: Iterable[str | os.PathLike[str] | None]) -> Iterator[os.stat_result]:
    """Yields the `stat` of every input file, including standard input."""
    with contextlib.suppress(OSError):
        yield os.fstat(0)
    for given in map(Path, filter(None, inputs)):
        for path in given.rglob("*") if given.is_dir() else [given]:
            with contextlib.suppress(OSError):  # such as a model's name on the hub
                yield path.stat()


def _is_standard_output(status: os.stat_result) -> bool:
    """True for /dev/stdout when the shell has redirected it to a regular file."""
    with contextlib.suppress(OSError):
        return os.path.samestat(status, os.fstat(1))
    return False


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path to write, and then moves it to `file` atomically, keeping the file's permissions.

    If `require_writable` had no `force`, a `file` that another command has created since is left alone. The result is
    then saved under another name, which the error gives.
    """
    if file.exists() and (not file.is_file() or _is_standard_output(file.stat())):
        yield file
        return
    target = Path(os.path.realpath(file))
    with tempfile.TemporaryDirectory(prefix=".dam-", dir=target.parent) as folder:
        yield (temporary := Path(folder, file.name))
        if not _may_replace.pop(str(target), True):
            _claim(target, temporary)
        elif target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)


def _claim(target: Path, temporary: Path) -> None:
    """Creates `target` exclusively, so that only one of two concurrent commands gets it."""
    try:
        target.touch(exist_ok=False)
    except FileExistsError:
        kept = temporary.replace(target.with_stem(target.stem + temporary.parent.name))
        raise InputError(f"{target} has been written meanwhile, so this result is in {kept}") from None


def write_text(file: Path, text: str) -> None:
    with replacing(file) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace")
