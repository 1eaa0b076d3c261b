"""JSON: an object on each line, or one array of objects."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dam_jax.data.disk import files
from dam_jax.data.readers import labelling_tools
from dam_jax.data.rows import headers
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.columns import Columns
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

_OPENING = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_ARRAY, _SPREAD_OBJECT = re.compile(r"\s*\[\s*[{\]]"), re.compile(r"\s*\{[ \t]*\n")
_NAMES_OF_ROWS = "data", "rows", "items", "records", "examples"
_SPACE = re.compile(r"\s*")
_TELLING_CHARACTERS, _CHUNK = 4096, 2**20


def looks_like(opening: str) -> bool:
    return bool(_OPENING.match(opening))


def rows(path: Path, reading: Reading) -> Iterator[Cells]:
    return labelling_tools.cells(_objects(path, reading), reading, path)


def _objects(path: Path, reading: Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    opening = files.text(path, reading.encoding, _TELLING_CHARACTERS) if path.is_file() else ""
    reading.notes.format = "JSON array"
    if _ARRAY.match(opening):
        values = _numbered(_items(path, reading))
    elif _SPREAD_OBJECT.match(opening):
        values = _unwrapped([("line 1", _parsed("\n".join(files.lines(path, reading.encoding)), path, 1))], reading)
    else:
        reading.notes.format, values = "JSON Lines", _unwrapped(_lines(path, reading), reading)
    for place, fields in values:
        if not isinstance(fields, dict):
            raise InputError(f'{path}, {place}: needs an object, with a "text"')
        yield place, fields


def _numbered(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _unwrapped(values: Iterable[tuple[str, Any]], reading: Reading) -> Iterator[tuple[str, Any]]:
    for place, value in values:
        array = _array_in(value, reading.columns)
        yield from [(place, value)] if array is None else _numbered(array)


def _items(path: Path, reading: Reading) -> Iterator[Any]:
    """Of one array, which is never held whole: a row has the limit of a line, though all may stand on one."""
    chunks, decoder = files.chunks(path, reading.encoding, _CHUNK), json.JSONDecoder()
    text, at, line, has_ended = "", 0, 1, False  # `line` is the one that `text` begins on

    def read_on() -> None:
        nonlocal text, at, line, has_ended
        line, text, at = line + text.count("\n", 0, at), text[at:], 0
        if len(text) > files.MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {line}: a row has over {files.MAX_LINE_LENGTH:,} characters, the limit")
        more = "".join(itertools.islice(chunks, 1 + len(text) // _CHUNK))
        text, has_ended = text + more, not more

    def next_mark() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and not has_ended:  # type: ignore[union-attr]
            read_on()
        return text[at : at + 1]

    def next_item() -> Any:
        nonlocal at
        while True:
            try:
                item, at = decoder.raw_decode(text, at)
                return item
            except (ValueError, RecursionError) as error:
                if has_ended or (getattr(error, "pos", 0) < len(text) - _CHUNK and not _is_cut_short(error)):
                    raise _not_json(error, path, line) from None
            read_on()

    next_mark()
    while True:
        at += 1  # past the bracket or the comma
        if next_mark() != "]":
            yield next_item()
        if next_mark() != ",":
            break
    is_closed, at = next_mark() == "]", at + 1
    if not is_closed or next_mark():
        raise _not_json(json.JSONDecodeError("Expecting one closed array", text, min(at, len(text))), path, line)


def _is_cut_short(error: Exception) -> bool:
    return getattr(error, "msg", "").startswith("Unterminated string")


def _not_json(error: Exception, path: Path, first_line: int) -> InputError:
    line = first_line + getattr(error, "lineno", 1) - 1
    cause = getattr(error, "msg", "too deep, or too long a number")
    return InputError(f'{path}, line {line}: not JSON ({cause}); a row is {{"text": ...}}')


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(error, path, first_line) from None


def _lines(path: Path, reading: Reading) -> Iterable[tuple[str, Any]]:
    numbered = enumerate(files.lines(path, reading.encoding), 1)
    return ((f"line {number}", _parsed(line, path, number)) for number, line in numbered if line.strip())


def _array_in(value: Any, columns: Columns) -> list[Any] | None:
    """The rows of an object such as {"data": [...]}, which is no row itself."""
    if not isinstance(value, dict) or "annotations" in value:
        return None
    keys = [key for key, each in value.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(keys) != 1 or headers.names_the_text(list(value), columns):
        return None
    is_a_post = any(isinstance(each, str) and len(each.split(maxsplit=2)) > 2 for each in value.values())
    return None if is_a_post and keys[0] not in _NAMES_OF_ROWS else value[keys[0]]
