"""A run folder's `run.json`: what was trained, from what, and whether it finished."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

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


def read(folder: Path) -> Run:
    path = folder / _FILE
    if not path.is_file():
        raise InputError(f"{folder} is not a run: it has no {_FILE}")
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] <= FORMAT_VERSION:
            return pydantic.TypeAdapter(Run).validate_python(stored)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by dam-jax") from None
    raise InputError(f"{folder} has format version {stored['version']}; upgrade dam-jax to open it")


def is_finished(folder: Path, run: Run, defaults: dict[str, Any]) -> bool:
    """Whether `folder` already holds this run, complete. Refuses a folder that holds anything else.

    A setting that did not exist when the folder was written counts as its entry in `defaults`.
    """
    if not folder.exists() or (folder.is_dir() and all(path.name == _DRAFT for path in folder.iterdir())):
        return False
    if not (folder / _FILE).is_file():
        raise InputError(f"{folder} already holds something that is not a run; choose another --out")
    stored = read(folder)
    stored = dataclasses.replace(stored, settings=defaults | stored.settings, version=FORMAT_VERSION)
    changes = list(_changes(_as_json(stored), _as_json(dataclasses.replace(run, finished=stored.finished))))
    if changes:
        raise InputError(f"{folder} holds another run ({'; '.join(changes[:3])}); choose another --out")
    return stored.finished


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


def _changes(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for key in stored | wanted:
            yield from _changes(stored.get(key), wanted.get(key), f"{name}.{key}" if name else key)
    elif stored != wanted:
        yield f"{name} was {stored}, now {wanted}"
