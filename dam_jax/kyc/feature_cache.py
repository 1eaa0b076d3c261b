"""Memory-maps the backbone's features from the disk.

Much of a text can be recovered from its features, so by default they are deleted when the process ends. With
DAM_FEATURE_CACHE_GB set they are cached, so that runs with other heads or seeds skip the backbone's forward pass. The
least recently used are evicted first.
"""

import contextlib
import hashlib
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dam_jax.errors import InputError
from dam_jax.training import machine

_LIMIT_NAME = "DAM_FEATURE_CACHE_GB"


def fetch(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The cached array for `key`, or else `compute()`. It stays readable if its file is later evicted."""
    limit, folder = _max_bytes(), machine.cache_folder() / "features"
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
    try:
        os.utime(path)
        features = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):  # the file is missing or truncated
        features = compute()
        with contextlib.suppress(OSError):  # the disk is only an optimisation, so a failed write is no error
            features = _cached(features, path) if 0 < features.nbytes <= limit else _in_a_temporary_file(features)
    with contextlib.suppress(OSError):
        _evict(folder, limit)
    return np.asarray(features)


def _cached(features: np.ndarray, path: Path) -> np.ndarray:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    np.save(draft := path.with_suffix(f".{os.getpid()}.npy"), features)
    return np.load(draft.replace(path), mmap_mode="r")


def _in_a_temporary_file(features: np.ndarray) -> np.ndarray:
    if not features.size:
        return features
    with tempfile.TemporaryFile() as file:
        features.tofile(file)
        file.flush()
        return np.memmap(file, features.dtype, "r", shape=features.shape)


def _max_bytes() -> float:
    stated = os.environ.get(_LIMIT_NAME) or "0"
    with contextlib.suppress(ValueError):
        if 0 <= float(stated) <= math.inf:
            return float(stated) * 1e9
    raise InputError(f"{_LIMIT_NAME} is {stated!r}; it must be a number of gigabytes, such as 10")


def _evict(folder: Path, limit: float) -> None:
    stats = {}
    for path in folder.glob("*.npy"):
        with contextlib.suppress(FileNotFoundError):  # another run has evicted it
            stats[path] = path.stat()
    total = sum(each.st_size for each in stats.values())
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
        if total <= limit:
            return
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows cannot delete a mapped file
            path.unlink()
        total -= stats[path].st_size
