"""A few of a run's training rows, kept so that `dam report` can show the model at work without the data."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import pydantic
from etils import epath

from dam_jax.errors import InputError

MOST, LONGEST = 12, 600  # rows, and characters of each
_FILE = "samples.json"


class Sample(NamedTuple):
    text: str
    label: str | None


def write(run: epath.Path, samples: Sequence[Sample]) -> None:
    (run / _FILE).write_text(json.dumps([(text[:LONGEST], label) for text, label in samples[:MOST]]))


def read(run: epath.Path) -> list[Sample]:
    try:
        return pydantic.TypeAdapter(list[Sample]).validate_json((run / _FILE).read_bytes())
    except FileNotFoundError:
        return []
    except pydantic.ValidationError:
        raise InputError(f"{run / _FILE} is damaged; it can be deleted") from None
