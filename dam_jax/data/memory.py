"""Rows that a program already holds, in the shapes that Python's data libraries give them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dam_jax.data import conll, tables
from dam_jax.data.columns import Columns
from dam_jax.data.tables import Cells
from dam_jax.errors import InputError

_WORDS_KEY, _TAG_KEYS = "tokens", ("ner_tags", "tags", "ner")


def as_rows(given: Any) -> tuple[Any, ...]:
    """A copy, since the rows are read more than once and an iterator would not allow that."""
    if hasattr(given, "itertuples"):  # iterating a pandas table would give its columns' names
        return tuple(given.to_dict("records"))
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"expected a list of rows, such as (text, label) pairs; got {type(given).__name__}")
    return tuple(given)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def is_tagged(rows: Sequence[Any]) -> bool:
    """Whether the rows are words with a tag each: `(words, tags)`, or `{"tokens": ..., "ner_tags": ...}`."""
    first = rows[0] if rows else None
    if isinstance(first, Mapping):
        return _WORDS_KEY in first
    return isinstance(first, tuple | list) and bool(first) and _is_list(first[0])


def sentences(rows: Sequence[Any], name: object, tagged: bool) -> Iterator[tuple[list[str], list[str]]]:
    """As `conll.sentences`."""
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping):
            row = row.get(_WORDS_KEY), next((row[key] for key in _TAG_KEYS if key in row), ())
        is_pair = isinstance(row, tuple | list) and len(row) == 2 and all(map(_is_list, row))
        words, tags = (list(row[0]), list(row[1])) if is_pair else ([None], [])
        has_tags = len(tags) == len(words) and all(isinstance(tag, str) and conll.is_tag(tag) for tag in tags)
        if not all(isinstance(word, str) for word in words) or (tagged and not has_tags):
            raise InputError(f"{name}, row {number}: needs a list of words, and for each a tag such as O or B-PER")
        yield words, tags if tagged else []


def cells(rows: Sequence[Any], name: object, columns: Columns, labelled: bool) -> Iterator[Cells]:
    """A row is a text, a `(text, label)` pair, or a dictionary whose keys are read as a table's columns are."""
    keys = tables.KeyFinder(columns, labelled)
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping):
            values = keys.cells(row, f"{name}, row {number}")
        elif isinstance(row, tuple | list) and 2 <= len(row) <= 3:
            values = [*row, row.to] if hasattr(row, "to") else list(row)  # as `domains.read_split` gives pairs
        elif isinstance(row, str):
            values = [row]
        else:
            raise InputError(f"{name}, row {number}: needs a text, a (text, label) pair or a dictionary")
        found = Cells(f"row {number}", *map(_plain, values))
        yield found if labelled else found._replace(label=None, to=None)


def _plain(value: Any) -> Any:
    """NumPy's scalars and arrays as Python's, and a tuple as a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
