"""Checkpoint stores: lists of arrays by name, in the host's memory or in a folder."""

import logging
import math
import shutil
import zipfile
from typing import Protocol

import numpy as np
from etils import epath

from dam_jax.runs import hosts, locks, storage
from dam_jax.training import machine

_log = logging.getLogger(__name__)

Arrays = list[np.ndarray]
_SUFFIX = ".npz"


class Store(Protocol):
    def names(self) -> list[str]: ...
    def get(self, name: str) -> Arrays | None: ...
    def put(self, name: str, arrays: Arrays) -> None: ...
    def drop(self, name: str) -> None: ...
    def capacity(self) -> float:
        """The number of bytes that the store may use by default."""


class InMemory:
    def __init__(self) -> None:
        self._kept: dict[str, Arrays] = {}

    def names(self) -> list[str]:
        return list(self._kept)

    def get(self, name: str) -> Arrays | None:
        return self._kept.get(name)

    def put(self, name: str, arrays: Arrays) -> None:
        self._kept[name] = arrays

    def drop(self, name: str) -> None:
        del self._kept[name]

    def capacity(self) -> float:
        return machine.host_memory() / 3


class InFolder:
    """Each list is an .npz file, which has checksums. A damaged file counts as missing, and is computed again.

    All processes of a run make the same calls. The first writes, and all read.
    """

    def __init__(self, run: epath.Path) -> None:
        self._run, self._folder = run, run / "checkpoints"

    def _path(self, name: str) -> epath.Path:
        return self._folder / (name + _SUFFIX)

    def names(self) -> list[str]:
        storage.forget_listings(self._folder)
        paths = self._folder.iterdir() if self._folder.exists() else ()
        found = sorted(path.name.removesuffix(_SUFFIX) for path in paths if path.name.endswith(_SUFFIX))
        hosts.require_same({"view of the folder": found})
        return found

    def get(self, name: str, count: int | None = None) -> Arrays | None:
        """With `count`, reads only the first `count` arrays."""
        found = None
        try:
            with self._path(name).open("rb") as file, np.load(file) as stored:
                found = [stored[f"arr_{number}"] for number in range(count or len(stored))]
        except FileNotFoundError:
            pass
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            _log.warning("%s cannot be read (%s), so it is computed again", self._path(name), error)
        return None if hosts.highest(found is None)[0] else found

    def put(self, name: str, arrays: Arrays) -> None:
        def write() -> None:
            locks.require_still_held(self._run)
            self._folder.mkdir(exist_ok=True)
            # Writes to a bucket are atomic already, so only a local file needs a temporary name.
            draft = self._folder / storage.DRAFT if storage.is_local(self._run) else self._path(name)
            with draft.open("wb") as file:
                np.savez(file, *arrays)
            if storage.is_local(self._run):
                draft.replace(self._path(name))

        hosts.on_the_writer(write, f"write {self._path(name)}")

    def drop(self, name: str) -> None:
        hosts.on_the_writer(lambda: self._path(name).unlink(missing_ok=True), f"delete {self._path(name)}")

    def capacity(self) -> float:
        return shutil.disk_usage(self._run).free / 2 if storage.is_local(self._run) else math.inf
