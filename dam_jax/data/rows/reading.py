"""What every reader is told, and what it tells back."""

from collections import Counter
from dataclasses import dataclass, field

from dam_jax.data.rows.columns import Columns


@dataclass
class Notes:
    """The choices that were made while a split was read, for `dam data inspect` and the start of training."""

    format: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # by role, such as "text"
    skipped: Counter[str] = field(default_factory=Counter)  # by what it was, in the plural


@dataclass(frozen=True)
class Reading:
    """Without `labelled`, labels and tags are neither needed nor read."""

    columns: Columns
    encoding: str
    labelled: bool
    notes: Notes
    keeps_fields: bool = False  # whether a row's other columns are wanted too
