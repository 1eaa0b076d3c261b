"""Atomic, durable writes to a disk or a bucket. A crash leaves either the old content or the new."""

import contextlib
import os
from pathlib import Path

import fsspec
from etils import epath

DRAFT = ".draft"


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def forget_listings(path: epath.Path) -> None:
    """Clears fsspec's cache of a bucket's listings, since TensorStore and other machines write there too."""
    if not is_local(path):
        fsspec.url_to_fs(str(path), finalize_on_close=True)[0].invalidate_cache()


def flush(path: epath.Path | Path) -> None:
    """Calls fsync on a file or a directory."""
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows and some mounted file systems cannot sync a directory
            _sync(path, os.O_RDONLY)
    else:
        with contextlib.suppress(PermissionError):  # we did not write a read-only file
            _sync(path, os.O_RDWR)  # Windows syncs only what is open for writing


def _sync(path: epath.Path | Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_all(folder: epath.Path) -> None:
    for path in Path(folder).rglob("*") if is_local(folder) else ():
        flush(path)


def replace(path: epath.Path, text: str) -> None:
    if not is_local(path):  # writes to a bucket are atomic already
        path.write_text(text)
        return
    draft = path.with_name(path.name + DRAFT)
    draft.write_text(text)
    flush(draft)
    draft.replace(path)
    flush(path.parent)
