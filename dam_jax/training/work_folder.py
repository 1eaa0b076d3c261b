"""The folder of one call of `train` or `attribute`. Its record keeps another call from taking the work for its own."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from dam_jax.data.disk import outputs
from dam_jax.errors import InputError
from dam_jax.training import host_arrays, hosts, locks, storage

FILE, VERSION = "training.json", 1
_SAVED = "checkpoints"
_TOLERANCE = 1e-4  # for measured numbers, since a run may resume on another kind of device


def describe_start(weights: Any, frozen: Any, key: jax.Array) -> dict[str, Any]:
    arrays = {"starting weights": weights, "frozen weights": frozen, "key": key}
    shapes = host_arrays.checksum([np.array(np.shape(leaf), np.int64) for leaf in jax.tree.leaves(weights)])
    return {"shapes of the trained weights": shapes} | {name: host_arrays.checksum(own) for name, own in arrays.items()}


def _is_close(stored: Any, measured: Any) -> bool:
    is_alike = np.shape(stored) == np.shape(measured)
    return is_alike and np.allclose(stored, measured, rtol=_TOLERANCE, atol=0, equal_nan=True)


@contextlib.contextmanager
def held(folder: epath.Path, kind: str, made_from: Mapping[str, Any]) -> Iterator[None]:
    """`made_from` has whole numbers, which must be equal, and lists of measured ones, which must be close."""

    def take() -> None:
        _require_empty_or_ours(folder)
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locks.held(folder))
        if (folder / _SAVED).exists():
            _require_same(folder, kind, made_from)
        else:
            record = {"version": VERSION, "kind": kind, "made_from": made_from}
            storage.replace(folder / FILE, json.dumps(record, indent=2) + "\n")

    with contextlib.ExitStack() as stack:
        hosts.on_the_writer(take, f"use {folder}")
        yield


def _require_empty_or_ours(folder: epath.Path) -> None:
    outputs.require_outside_runs(folder)
    if not folder.exists() or ((folder / FILE).exists() and _record(folder)):
        return
    if not folder.is_dir() or any(path.name not in (locks.FILE, FILE + storage.DRAFT) for path in folder.iterdir()):
        raise InputError(f"{folder} already holds something else; choose a new or empty folder")


def _record(folder: epath.Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / FILE).read_bytes())
        version, _, _ = int(record["version"]), record["kind"], dict(record["made_from"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / FILE} is damaged, or is not ours; choose another folder") from error
    if version > VERSION:
        raise InputError(f"{folder} has format {version}, and this dam-jax reads up to {VERSION}; upgrade dam-jax")
    return dict(record)


def _require_same(folder: epath.Path, kind: str, made_from: Mapping[str, Any]) -> None:
    record = _record(folder)
    if record["kind"] != kind:
        raise InputError(f"{folder} holds the work of {record['kind']}, not of {kind}; choose another folder")
    for name, value in made_from.items():
        stored = record["made_from"].get(name)
        if not (_is_close(stored, value) if isinstance(value, list) else stored == value):
            raise InputError(f"{folder} holds another run (it differs in its {name}); choose another folder")
