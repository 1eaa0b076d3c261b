"""`training_text/`: every file of a run that holds training text, or reveals whether a text was trained on.

A run rewrites and predicts the same without it, so it can be deleted before the run is shared.
"""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic
from etils import epath

from dam_jax.errors import InputError
from dam_jax.runs import storage, upgrade

FOLDER = "training_text"
SAMPLES, SOURCES, PAIRS, DRAFTS, _ROW_KEYS = "samples.json", "sources.json", "pairs", "drafts", "row_keys.bin"
MAX_SAMPLES, MAX_SAMPLE_LENGTH = 12, 600  # rows, and characters of each
_KEY_TYPE = "<u8"


class Sample(NamedTuple):
    text: str
    label: str | None


def folder(run: epath.Path) -> epath.Path:
    """Returns the folder for writing. On a disk it is created with access for its owner only."""
    if storage.is_local(run):
        Path(run / FOLDER).mkdir(0o700, exist_ok=True)
    return run / FOLDER


def _read(run: epath.Path, name: str, shape: Any) -> Any:
    """Returns None if the file was deleted."""
    path = upgrade.text_file(run / FOLDER, name)
    try:
        return path and pydantic.TypeAdapter(shape).validate_json(path.read_bytes())
    except pydantic.ValidationError:
        raise InputError(f"{path} is damaged; it can be deleted") from None


def write_samples(run: epath.Path, samples: Sequence[Sample]) -> None:
    shortened = [(text[:MAX_SAMPLE_LENGTH], label) for text, label in samples[:MAX_SAMPLES]]
    (folder(run) / SAMPLES).write_text(json.dumps(shortened))


def samples(run: epath.Path) -> list[Sample]:
    return _read(run, SAMPLES, list[Sample]) or []


def write_sources(run: epath.Path, texts: dict[str, list[str]]) -> None:
    if texts:
        (folder(run) / SOURCES).write_text(json.dumps(texts))


def sources(run: epath.Path) -> dict[str, list[str]]:
    """A sample of each source domain for the domain judge, keyed by the domain's fingerprint."""
    return _read(run, SOURCES, dict[str, list[str]]) or {}


def write_row_keys(run: epath.Path, keys: Collection[int]) -> None:
    (folder(run) / _ROW_KEYS).write_bytes(np.array(sorted(keys), _KEY_TYPE).tobytes())


def row_keys(run: epath.Path) -> set[int] | None:
    """The `held_out.key` of every text that the run trained on, or None if the run does not have them."""
    if not (path := run / FOLDER / _ROW_KEYS).exists():
        return None
    if len(stored := path.read_bytes()) % np.dtype(_KEY_TYPE).itemsize:
        raise InputError(f"{path} is damaged; it can be deleted")
    return set(np.frombuffer(stored, _KEY_TYPE).tolist())
