"""Rows that a program already holds, in the shapes that Python's data libraries give them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dam_jax.data.readers.cells import Cells, KeyFinder
from dam_jax.data.readers.reading import Reading
from dam_jax.errors import InputError


def as_rows(given: Any) -> tuple[Any, ...]:
    """A copy, since the rows are read more than once and an iterator would not allow that."""
    if hasattr(given, "itertuples"):  # iterating a pandas table would give its columns' names
        return tuple(given.to_dict("records"))
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"expected a list of rows, such as (text, label) pairs; got {type(given).__name__}")
    return tuple(given)


def cells(rows: Sequence[Any], name: object, reading: Reading) -> Iterator[Cells]:
    """A row is a text, `(text, label)`, `(words, tags)`, or a dictionary with a table's columns."""
    keys, reading.notes.format = KeyFinder(reading, name), "rows in memory"
    for number, row in enumerate(rows, 1):
        place = f"row {number}"
        if isinstance(row, Mapping):
            found = keys.cells(place, row)
        elif isinstance(row, tuple | list) and 2 <= len(row) <= 3:
            found = Cells(place, *row)._replace(to=getattr(row, "to", None))  # as `domains.read_split` gives pairs
        elif isinstance(row, str):
            found = Cells(place, row)
        else:
            raise InputError(f"{name}, {place}: needs a text, a (text, label) pair or a dictionary")
        found = Cells(*map(plain, found))
        yield found if reading.labelled else found._replace(label=None, to=None)


def plain(value: Any) -> Any:
    """NumPy's scalars and arrays as Python's, and a tuple as a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, tuple | list) else value
