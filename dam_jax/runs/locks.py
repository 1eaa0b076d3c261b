"""Keeps a second command from writing a run folder, on a disk or in a bucket."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
import fsspec
from etils import epath

from dam_jax.errors import InputError
from dam_jax.runs import storage

_log = logging.getLogger(__name__)

FILE = "run.lock"
# In a bucket the holder rewrites the file this often. One that stays the same for the longer time has no holder.
_BEAT_SECONDS, _PATIENCE_SECONDS = 3.0, 20.0

_leases: dict[str, str] = {}  # by folder, this process's name in the file


@contextlib.contextmanager
def held(folder: epath.Path) -> Iterator[None]:
    """Raises InputError if another process holds the folder."""
    with _on_a_disk(folder) if storage.is_local(folder) else _in_a_bucket(folder):
        yield


def require_still_held(folder: epath.Path) -> None:
    """Before writing to a bucket. A process that was suspended for long may have been taken for dead."""
    if str(folder) in _leases and not _read(folder).startswith(_leases[str(folder)]):
        raise InputError(f"another process has taken over {folder}, so this one stops")


def _refusal(folder: epath.Path) -> InputError:
    return InputError(f"another process is writing {folder}; wait for it, or choose another --out")


@contextlib.contextmanager
def _on_a_disk(folder: epath.Path) -> Iterator[None]:
    """The system drops the lock when its process dies, however that happens."""
    try:
        lock = filelock.FileLock(str(folder / FILE)).acquire(timeout=0.5)
    except filelock.Timeout:
        raise _refusal(folder) from None
    with lock:
        yield


def _read(folder: epath.Path) -> str:
    storage.forget_listings(folder)
    try:
        return (folder / FILE).read_text()
    except FileNotFoundError:
        return ""


def _created(folder: epath.Path, content: str) -> bool:
    """The store creates an object only if there is none, so of two processes that come together one succeeds."""
    store, path = fsspec.url_to_fs(str(folder / FILE), finalize_on_close=True)
    try:
        store.pipe_file(path, content.encode(), mode="create")
    except FileExistsError:
        return False
    return True


def _stays(folder: epath.Path, content: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 6)
        if _read(folder) not in (content, ""):
            return False
    return True


@contextlib.contextmanager
def _in_a_bucket(folder: epath.Path) -> Iterator[None]:
    """A lease. It is watched, not dated, so the machines' clocks need not agree."""
    name, ended = uuid.uuid4().hex, threading.Event()
    if not _created(folder, name):
        _log.info("%s is locked; watching for %d s whether its writer still lives", folder, _PATIENCE_SECONDS)
        if not _stays(folder, _read(folder), _PATIENCE_SECONDS):
            raise _refusal(folder)
        (folder / FILE).write_text(name)
        if not _stays(folder, name, _BEAT_SECONDS / 2):  # of two that took it over together, the later write wins
            raise _refusal(folder)

    def renew() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # the next beat may get through
                if not _read(folder).startswith(name):
                    return
                (folder / FILE).write_text(f"{name} {uuid.uuid4().hex}")

    renewer, _leases[str(folder)] = threading.Thread(target=renew, daemon=True), name
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()
        del _leases[str(folder)]
        with contextlib.suppress(OSError):  # a lease that is left behind only makes the next command wait
            if _read(folder).startswith(name):
                (folder / FILE).unlink()
