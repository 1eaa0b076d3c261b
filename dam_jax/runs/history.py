"""`metrics.jsonl`, the training log: one line of JSON per step."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import pydantic
from etils import epath

from dam_jax.runs import storage

_FILE = "metrics.jsonl"


class _Step(pydantic.BaseModel):
    stage: str
    step: int
    loss: float
    seconds: float


def read(run: epath.Path) -> list[dict[str, Any]]:
    """Skips lines that a crash truncated, or that are not valid entries for another reason."""
    entries = []
    for line in (run / _FILE).read_bytes().splitlines() if (run / _FILE).exists() else ():
        with contextlib.suppress(ValueError):
            _Step.model_validate_json(line, strict=True)
            entries.append(json.loads(line))
    return entries


class Writer:
    """Continues the log after step `done` of `stage`. Later entries are dropped, since those steps will be repeated."""

    def __init__(self, run: epath.Path, earlier: Sequence[str], stage: str, done: int) -> None:
        kept = [e for e in read(run) if e["stage"] in earlier or (e["stage"] == stage and e["step"] <= done)]
        self._path, self._stage, self._lines = run / _FILE, stage, [json.dumps(entry) + "\n" for entry in kept]
        storage.replace(self._path, "".join(self._lines))

    def append(self, step: int, metrics: dict[str, float]) -> None:
        line = json.dumps({"stage": self._stage, "step": step, **metrics}) + "\n"
        if storage.is_local(self._path):
            with self._path.open("a") as file:
                file.write(line)
        else:  # an object in a bucket cannot be appended to
            self._lines.append(line)

    def flush(self) -> None:
        """Called before each checkpoint, so that a checkpoint is never ahead of the log."""
        if storage.is_local(self._path):
            storage.flush(self._path)
        else:
            storage.replace(self._path, "".join(self._lines))
