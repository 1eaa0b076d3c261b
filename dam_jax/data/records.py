"""JSON: an object on each line, or one array of objects."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dam_jax.data import files
from dam_jax.data.cells import Cells, KeyFinder
from dam_jax.data.reading import Reading
from dam_jax.errors import InputError

_OPENING = re.compile(r'\s*(?:\[\s*)?\{\s*"')
# An array of objects, an object that is spread over lines, or one whose first value is an array of objects.
_ONE_DOCUMENT = re.compile(r'\s*(?:\[\s*[{\]]|\{[ \t]*\n|\{\s*"(?:data|rows|items|records|examples)"\s*:\s*\[\s*\{)')
_TELLING_CHARACTERS = 4096


def looks_like(opening: str) -> bool:
    return bool(_OPENING.match(opening))


def rows(path: Path, reading: Reading) -> Iterator[Cells]:
    is_one_document = path.is_file() and _ONE_DOCUMENT.match(files.text(path, reading.encoding, _TELLING_CHARACTERS))
    reading.notes.format = "JSON array" if is_one_document else "JSON Lines"
    keys = KeyFinder(reading, path)
    for place, fields in (_items if is_one_document else _lines)(path, reading):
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


def _items(path: Path, reading: Reading) -> Iterable[tuple[str, Any]]:
    whole = _parsed(files.text(path, reading.encoding), path, 1)
    if isinstance(whole, dict):
        arrays = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        is_a_row = bool(reading.columns.matches("text", list(whole)))
        whole = arrays[0] if len(arrays) == 1 and not is_a_row else [whole]
    return zip((f"item {number}" for number in itertools.count(1)), whole)
