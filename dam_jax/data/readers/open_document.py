"""Streams the rows of an .ods file.

Calamine would drop each number's displayed text, and it builds a dense array, which one stray cell makes too large.
"""

import datetime
import itertools
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from dam_jax.data.readers import number_formats

_OFFICE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "table", "text")
)
_MAX_ROWS, _MAX_COLUMNS = 2**24, 2**14  # LibreOffice's limits


def rows(file: Any) -> Iterator[tuple[str, int, list[Any]]]:
    """Yields each non-empty row, with its sheet's name and its index."""
    sheet, number = "", 0
    with zipfile.ZipFile(file).open("content.xml") as content:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{_TABLE}table":
                sheet, number = element.get(f"{_TABLE}name", ""), 0
            elif event == "end" and element.tag == f"{_TABLE}table-row":
                values, copies = _values(element), min(int(element.get(f"{_TABLE}number-rows-repeated", 1)), _MAX_ROWS)
                yield from ((sheet, number + copy, values) for copy in range(copies if values else 0))
                number += copies
                element.clear()


def _values(row: ElementTree.Element) -> list[Any]:
    runs = [(_value(cell), int(cell.get(f"{_TABLE}number-columns-repeated", 1))) for cell in row]
    while runs and not str(runs[-1][0]).strip():
        runs.pop()
    return list(itertools.islice((value for value, count in runs for _ in range(count)), _MAX_COLUMNS))


def _value(cell: ElementTree.Element) -> Any:
    """The file stores both a value and its displayed text. A number with a custom format is read as that text."""
    displayed = "\n".join(map(_text, cell.iterfind(f"{_TEXT}p")))
    if date := cell.get(f"{_OFFICE}date-value"):
        return datetime.datetime.fromisoformat(date)
    if boolean := cell.get(f"{_OFFICE}boolean-value"):
        return boolean == "true"
    number = cell.get(f"{_OFFICE}value")
    return float(number) if number and displayed in ("", number_formats.render(float(number))) else displayed


def _text(element: ElementTree.Element) -> str:
    whitespace = {
        f"{_TEXT}s": " " * min(int(element.get(f"{_TEXT}c", 1)), 100),
        f"{_TEXT}tab": "\t",
        f"{_TEXT}line-break": "\n",
    }
    return whitespace.get(element.tag, element.text or "") + "".join(
        _text(child) + (child.tail or "") for child in element
    )
