"""A run folder's `run.json`: what was trained, from what, and whether it finished."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dam_jax.data import stored
from dam_jax.errors import InputError
from dam_jax.training import machine

FORMAT_VERSION = 2
_FILE, _DRAFT = "run.json", "run.json.draft"


@dataclasses.dataclass(frozen=True)
class Run:
    kind: str
    system: str
    model: str  # where the first weights came from; never opened again
    labels: list[str]
    seed: int
    settings: dict[str, Any]
    stages: dict[str, int]  # steps of each, in order
    data: dict[str, Any]  # fingerprints
    finished: bool = False
    version: int = FORMAT_VERSION


def exists(folder: Path) -> bool:
    return (folder / _FILE).is_file()


def read(folder: Path) -> Run:
    if not exists(folder):
        raise InputError(f"{folder} is not a run: it has no {_FILE}")
    return stored.read(
        folder / _FILE, Run, FORMAT_VERSION, "a run's record: it is damaged, or was not written by dam-jax"
    )


def read_finished(folder: Path, kind: str) -> Run:
    run = read(folder)
    if run.kind != kind:
        raise InputError(f"{folder} is a {run.kind} run, not a {kind} run")
    if not run.finished:
        raise InputError(f"{folder} has not finished training; repeat its command to resume it")
    return run


def is_finished(folder: Path, run: Run, defaults: dict[str, Any]) -> bool:
    """Whether `folder` already holds this run, complete. Refuses a folder that holds anything else.

    A setting that did not exist when the folder was written counts as its entry in `defaults`.
    """
    if not folder.exists() or (folder.is_dir() and all(path.name == _DRAFT for path in folder.iterdir())):
        return False
    if not exists(folder):
        raise InputError(f"{folder} already holds something that is not a run; choose another --out")
    found = read(folder)
    found = dataclasses.replace(found, settings=defaults | found.settings, version=FORMAT_VERSION)
    changes = list(_changes(_as_json(found), _as_json(dataclasses.replace(run, finished=found.finished))))
    if changes:
        raise InputError(f"{folder} holds another run ({'; '.join(changes[:3])}); choose another --out")
    if found.finished:
        logging.getLogger(__name__).info("%s is already trained", folder)
    return found.finished


def write(folder: Path, run: Run) -> None:
    """Atomic, and last of all for a finished run: whatever `run.json` claims is there."""
    machine.wait_for_all("before run.json")
    if machine.is_writer():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _DRAFT).write_text(json.dumps(_as_json(run), indent=2) + "\n", "utf-8")
        (folder / _DRAFT).replace(folder / _FILE)
    machine.wait_for_all("after run.json")


def fingerprint(run: Run) -> str:
    return hashlib.sha256(json.dumps(_as_json(run), sort_keys=True).encode()).hexdigest()[:16]


def _as_json(run: Run) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(run)))


def _changes(found: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _changes(found.get(key), wanted.get(key), f"{name}.{key}" if name else key)
    elif found != wanted:
        yield f"{name} was {found}, now {wanted}"
