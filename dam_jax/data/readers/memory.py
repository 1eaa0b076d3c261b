"""Reads rows that are already in memory: tuples, dictionaries, or a pandas table."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dam_jax.data.readers import labelling_tools
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError


def as_rows(given: Any) -> tuple[Any, ...]:
    """Copies the rows, because they are read more than once and an iterator cannot be."""
    if hasattr(given, "itertuples"):  # iterating a pandas table would give its columns' names
        return tuple(given.to_dict("records"))
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"expected a list of rows, such as (text, label) pairs; got {type(given).__name__}")
    return tuple(given)


def cells(rows: Sequence[Any], name: object, context: Reading) -> Iterator[Cells]:
    """A row is a text, `(text, label)`, `(words, tags)`, or a dictionary with a table's columns."""
    context.notes.format = "rows in memory"
    placed = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    for are_dictionaries, run in itertools.groupby(placed, lambda each: isinstance(each[1], Mapping)):
        for found in (labelling_tools.cells if are_dictionaries else _lists)(run, context, name):
            found = Cells(*map(plain, found))
            yield found if context.labelled else found._replace(label=None, to=None)


def _lists(rows: Iterable[tuple[str, Any]], context: Reading, name: object) -> Iterator[Cells]:
    return (_listed(place, row, name) for place, row in rows)


def _listed(place: str, row: Any, name: object) -> Cells:
    if isinstance(row, tuple | list) and 2 <= len(row) <= 3:
        return Cells(place, *row)._replace(to=getattr(row, "to", None))  # a `domains.Pair` has `to`
    if isinstance(row, str):
        return Cells(place, row)
    raise InputError(f"{name}, {place}: needs a text, a (text, label) pair or a dictionary")


def plain(value: Any) -> Any:
    """Converts NumPy's scalars and arrays to Python's, and tuples to lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, tuple | list) else value
