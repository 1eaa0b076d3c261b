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
# In a bucket, the holder rewrites the lock file at each heartbeat. A file unchanged for the whole timeout is stale.
_HEARTBEAT_SECONDS, _TIMEOUT_SECONDS = 3.0, 20.0

_leases: dict[str, str] = {}  # for each folder, the id that this process wrote into the lock file


@contextlib.contextmanager
def held(folder: epath.Path) -> Iterator[None]:
    """Raises InputError if another process holds the folder."""
    with _on_a_disk(folder) if storage.is_local(folder) else _in_a_bucket(folder):
        yield


def require_still_held(folder: epath.Path) -> None:
    """Call before writing to a bucket: the lease of a process that was suspended may have been taken over."""
    if str(folder) in _leases and not _read(folder).startswith(_leases[str(folder)]):
        raise InputError(f"another process has taken over {folder}, so this one stops")


def is_unused(folder: epath.Path, record_file: str) -> bool:
    """Whether the folder is missing, or holds only what a command leaves before it first writes `record_file`."""
    leftovers = FILE, record_file + storage.DRAFT
    return not folder.exists() or (folder.is_dir() and all(path.name in leftovers for path in folder.iterdir()))


def _refusal(folder: epath.Path) -> InputError:
    return InputError(f"another process is writing {folder}; wait for it, or choose another --out")


@contextlib.contextmanager
def _on_a_disk(folder: epath.Path) -> Iterator[None]:
    """The operating system releases the lock when its process dies, for whatever reason."""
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


def _create_if_absent(folder: epath.Path, content: str) -> bool:
    """Creates the lock file only if it does not exist. That is atomic, so only one of two racing processes succeeds."""
    store, path = fsspec.url_to_fs(str(folder / FILE), finalize_on_close=True)
    try:
        store.pipe_file(path, content.encode(), mode="create")
    except FileExistsError:
        return False
    return True


def _is_unchanged_for(folder: epath.Path, content: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_SECONDS / 6)
        if _read(folder) not in (content, ""):
            return False
    return True


@contextlib.contextmanager
def _in_a_bucket(folder: epath.Path) -> Iterator[None]:
    """A lease. It expires when the file stops changing, so the machines' clocks need not agree."""
    name, ended = uuid.uuid4().hex, threading.Event()
    if not _create_if_absent(folder, name):
        _log.info("%s is locked; waiting %d s to see whether its writer is alive", folder, _TIMEOUT_SECONDS)
        if not _is_unchanged_for(folder, _read(folder), _TIMEOUT_SECONDS):
            raise _refusal(folder)
        (folder / FILE).write_text(name)
        if not _is_unchanged_for(
            folder, name, _HEARTBEAT_SECONDS / 2
        ):  # if two processes take it over at once, the later write wins
            raise _refusal(folder)

    def renew() -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # the next heartbeat may succeed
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
