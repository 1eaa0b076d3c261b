"""JSON: an object on each line, or one array of objects."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dam_jax.data import files
from dam_jax.data.columns import Columns
from dam_jax.data.readers import headers
from dam_jax.data.readers.cells import Cells, KeyFinder
from dam_jax.data.readers.reading import Reading
from dam_jax.errors import InputError

_OPENING = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_ONE_DOCUMENT = re.compile(r"\s*(?:\[\s*[{\]]|\{[ \t]*\n)")  # an array of objects, or an object spread over lines
_TELLING_CHARACTERS = 4096


def looks_like(opening: str) -> bool:
    return bool(_OPENING.match(opening))


def rows(path: Path, reading: Reading) -> Iterator[Cells]:
    is_one_document = path.is_file() and _ONE_DOCUMENT.match(files.text(path, reading.encoding, _TELLING_CHARACTERS))
    reading.notes.format = "JSON array" if is_one_document else "JSON Lines"
    keys = KeyFinder(reading, path)
    values = (
        [("line 1", _parsed(files.text(path, reading.encoding), path, 1))] if is_one_document else _lines(path, reading)
    )
    for line, value in values:
        array = value if is_one_document and isinstance(value, list) else _array_in(value, reading.columns)
        places = [line] if array is None else (f"item {number}" for number in itertools.count(1))
        for place, fields in zip(places, [value] if array is None else array):
            if not isinstance(fields, dict):
                raise InputError(f'{path}, {place}: needs an object, with a "text"')
            yield keys.cells(place, fields)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "too deep, or too long a number")
        raise InputError(f'{path}, line {line}: not JSON ({cause}); a row is {{"text": ...}}') from None


def _lines(path: Path, reading: Reading) -> Iterable[tuple[str, Any]]:
    numbered = enumerate(files.lines(path, reading.encoding), 1)
    return ((f"line {number}", _parsed(line, path, number)) for number, line in numbered if line.strip())


def _array_in(value: Any, columns: Columns) -> list[Any] | None:
    """The rows of an object such as {"data": [...]}, which is no row itself."""
    if not isinstance(value, dict):
        return None
    arrays = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    return arrays[0] if len(arrays) == 1 and not headers.names_the_text(list(value), columns) else None
