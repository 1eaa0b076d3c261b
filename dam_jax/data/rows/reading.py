"""The options that every reader is given, and the report that it fills in."""

from collections import Counter
from dataclasses import dataclass, field

from dam_jax.data.rows.columns import Columns


@dataclass
class Notes:
    """How a split was read, for `dam data inspect` and the first line of a training log."""

    format: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # by role, such as "text"
    skipped: Counter[str] = field(default_factory=Counter)  # counts by description, such as "empty rows"


@dataclass(frozen=True)
class Reading:
    """The options for reading one split. Without `labelled`, labels and tags are neither required nor read."""

    columns: Columns
    encoding: str
    labelled: bool
    notes: Notes
    keeps_fields: bool = False  # whether to keep all of a row's columns, to write them back
