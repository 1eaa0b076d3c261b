"""Reads JSON Lines, or one JSON array of objects.

pyarrow's JSON reader cannot do this: it takes no top-level array, and no list of mixed types, such as doccano's spans.
"""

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

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_ARRAY, _MULTILINE_OBJECT = re.compile(r"\s*\[\s*[{\]]"), re.compile(r"\s*\{[ \t]*\n")
_WRAPPER_KEYS = "data", "rows", "items", "records", "examples"
_SPACE = re.compile(r"\s*")
_SNIFF_LENGTH, _CHUNK = 4096, 2**20


def sniff(head: str) -> bool:
    return bool(_JSON_START.match(head))


def rows(path: Path, context: Reading) -> Iterator[Cells]:
    return labelling_tools.cells(_objects(path, context), context, path)


def _objects(path: Path, context: Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    head = files.text(path, context.encoding, _SNIFF_LENGTH) if path.is_file() else ""
    context.notes.format = "JSON array"
    if _ARRAY.match(head):
        values = _numbered(_items(path, context))
    elif _MULTILINE_OBJECT.match(head):
        values = _unwrapped([("line 1", _parsed("\n".join(files.lines(path, context.encoding)), path, 1))], context)
    else:
        context.notes.format, values = "JSON Lines", _unwrapped(_lines(path, context), context)
    for place, fields in values:
        if not isinstance(fields, dict):
            raise InputError(f'{path}, {place}: needs an object, with a "text"')
        yield place, fields


def _numbered(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _unwrapped(values: Iterable[tuple[str, Any]], context: Reading) -> Iterator[tuple[str, Any]]:
    for place, value in values:
        array = _array_in(value, context.columns)
        yield from [(place, value)] if array is None else _numbered(array)


def _items(path: Path, context: Reading) -> Iterator[Any]:
    """Streams the items of one array. It may all be on one line, so the limit on a line applies to each item."""
    chunks, decoder = files.chunks(path, context.encoding, _CHUNK), json.JSONDecoder()
    text, at, line, has_ended = "", 0, 1, False  # `text` is the buffer, and begins on line `line`

    def refill() -> None:
        nonlocal text, at, line, has_ended
        line, text, at = line + text.count("\n", 0, at), text[at:], 0
        if len(text) > files.MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {line}: a row has over {files.MAX_LINE_LENGTH:,} characters, the limit")
        more = "".join(itertools.islice(chunks, 1 + len(text) // _CHUNK))
        text, has_ended = text + more, not more

    def peek() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and not has_ended:  # type: ignore[union-attr]
            refill()
        return text[at : at + 1]

    def next_item() -> Any:
        nonlocal at
        while True:
            try:
                item, at = decoder.raw_decode(text, at)
                return item
            except (ValueError, RecursionError) as error:
                if has_ended or (getattr(error, "pos", 0) < len(text) - _CHUNK and not _is_truncated(error)):
                    raise _not_json(error, path, line) from None
            refill()

    peek()
    while True:
        at += 1  # past the bracket or the comma
        if peek() != "]":
            yield next_item()
        if peek() != ",":
            break
    is_closed, at = peek() == "]", at + 1
    if not is_closed or peek():
        raise _not_json(json.JSONDecodeError("Expecting one closed array", text, min(at, len(text))), path, line)


def _is_truncated(error: Exception) -> bool:
    return getattr(error, "msg", "").startswith("Unterminated string")


def _not_json(error: Exception, path: Path, first_line: int) -> InputError:
    line = first_line + getattr(error, "lineno", 1) - 1
    cause = getattr(error, "msg", "nested too deeply, or a number is too long")
    return InputError(f'{path}, line {line}: not JSON ({cause}); a row is {{"text": ...}}')


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(error, path, first_line) from None


def _lines(path: Path, context: Reading) -> Iterable[tuple[str, Any]]:
    numbered = enumerate(files.lines(path, context.encoding), 1)
    return ((f"line {number}", _parsed(line, path, number)) for number, line in numbered if line.strip())


def _array_in(value: Any, columns: Columns) -> list[Any] | None:
    """Returns the rows inside a wrapper such as {"data": [...]}, or None if the object is a row itself."""
    if not isinstance(value, dict) or "annotations" in value:
        return None
    keys = [key for key, each in value.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(keys) != 1 or headers.has_text_column(list(value), columns):
        return None
    has_prose = any(isinstance(each, str) and len(each.split(maxsplit=2)) > 2 for each in value.values())
    return None if has_prose and keys[0] not in _WRAPPER_KEYS else value[keys[0]]
