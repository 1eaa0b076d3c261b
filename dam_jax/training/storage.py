"""Writing to a disk or a bucket so that losing the machine leaves either the old content or the new."""

import os
from pathlib import Path

from etils import epath

DRAFT = ".draft"


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def flush(path: epath.Path | Path) -> None:
    """A file, or a folder's list of names, from the system's memory to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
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
