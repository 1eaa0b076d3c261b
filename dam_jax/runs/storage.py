"""Writing to a disk or a bucket so that losing the machine leaves either the old content or the new."""

import contextlib
import os
from pathlib import Path

import fsspec
from etils import epath

DRAFT = ".draft"


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def forget_listings(path: epath.Path) -> None:
    """A bucket's client remembers what it has listed, but TensorStore and other machines write there too."""
    if not is_local(path):
        fsspec.url_to_fs(str(path), finalize_on_close=True)[0].invalidate_cache()


def flush(path: epath.Path | Path) -> None:
    """A file, or a folder's list of names, from the system's memory to the disk."""
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows opens no folder, and some mounted file systems sync none
            _sync(path, os.O_RDONLY)
    else:
        with contextlib.suppress(PermissionError):  # a read-only file is none of ours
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
    if not is_local(path):  # a bucket shows an object only once it is whole
        path.write_text(text)
        return
    draft = path.with_name(path.name + DRAFT)
    draft.write_text(text)
    flush(draft)
    draft.replace(path)
    flush(path.parent)
