"""Rows of cells under a header, and the CSV and TSV files that hold them."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dam_jax.data.disk import files
from dam_jax.data.readers import labelling_tools, quoting
from dam_jax.data.rows import cells, headers
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ONE_COLUMN = "\0"  # a separator that no line has
_TELLING_ROWS = 10_000  # in which the first row's label must come again, if that row is no header

Rows = Iterator[tuple[str, list[str]]]  # each with its place


class Untyped(str):
    """A cell of a file that does not tell numbers from text."""


def under_the_header(
    name: object, top: tuple[str, list[str]], below: Rows, is_named: bool, reading: Reading, advice: str = ""
) -> Iterator[Cells]:
    """`top` is the header if it `is_named`, and may be one otherwise."""
    place, first = top[0], _stripped(top[1])
    head = [top, *itertools.islice(below, _TELLING_ROWS)]
    filled = [own for _, row in head if any(own := _stripped(row))]
    if not filled:
        raise InputError(f"{name} has no rows")
    if reading.labelled and labelling_tools.is_export(first):
        body = _body(name, itertools.chain(head[1:], below), first, True, reading, advice)
        as_dicts = ((at, labelling_tools.from_table(first, row, reading.columns)) for at, row in body if any(row))
        yield from labelling_tools.cells(as_dicts, reading, name)
        return
    layout = cells.layout_of(first, reading, f"{name}, {place}")
    is_header = is_named or headers.opens_with_a_header(filled, reading.columns, reading.labelled, f"{name}, {place}")
    if layout.field_names and not is_header:
        layout = layout._replace(field_names=cells.distinct_names([""] * len(first)))
    if not is_named:
        roles = {"text": layout.text, "label": layout.label, "references": next(iter(layout.references), None)}
        reading.notes.columns = {role: f"column {column + 1}" for role, column in roles.items() if column is not None}
    for place, row in _body(name, itertools.chain(head[is_header:], below), first, is_header, reading, advice):
        if reading.keeps_fields and (row or len(first) == 1):  # then each row needs its answer, even an empty one
            yield layout.cells(place, row)
        else:
            yield layout.cells(place, _stripped(row)) if any(map(str.strip, row)) else Cells(place, None)


def _stripped(row: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in row]


def _body(name: object, rows: Rows, first: list[str], is_header: bool, reading: Reading, advice: str) -> Rows:
    """In a single column, a row that reads like the header is more likely a text."""
    drops_headers = is_header and len(first) > 1 and not reading.keeps_fields
    for place, row in rows:
        stripped = _stripped(row)
        if drops_headers and any(stripped) and stripped + [""] * (len(first) - len(row)) == first:
            reading.notes.skipped["repeated headers"] += 1
        elif any(stripped[len(first) :]):
            raise InputError(f"{name}, {place}: {len(row)} cells for {len(first)} columns{advice}")
        else:
            yield place, row


def delimited(path: Path, reading: Reading) -> Iterator[Cells]:
    """The header tells the separator, so neither the file's suffix nor its saver's country matters."""
    head = list(itertools.islice(files.lines(path, reading.encoding), headers.TITLE_LINES))
    if not any(map(str.strip, head)):
        raise InputError(f"{path} has no rows")
    separator, skipped, is_named = _find_header(head, reading)
    reading.notes.format = f"a table with {_SEPARATORS[separator]}" if separator in _SEPARATORS else "one column"
    reading.notes.skipped["lines above the header"] += sum(bool(line.strip()) for line in head[:skipped])
    lines = itertools.islice(files.lines(path, reading.encoding), skipped, None)
    is_quoted = separator in ",;" or quoting.is_quoted(lines, separator)
    rows = _rows(path, reading.encoding, separator, skipped, is_quoted)
    if reading.keeps_fields:
        rows = ((place, list(map(Untyped, row))) for place, row in rows)
    advice = f"; a text with {separator!r} in it needs double quotes around it"
    yield from under_the_header(path, next(rows), rows, is_named, reading, advice)


def _reader(lines: Iterable[str], separator: str, is_quoted: bool = True, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_LENGTH))
    rule: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, quoting=rule, skipinitialspace=is_quoted, strict=strict)


def _rows(path: Path, encoding: str, separator: str, skipped: int, is_quoted: bool) -> Rows:
    """Each with the line that it starts on."""
    lines = itertools.islice(files.lines(path, encoding), skipped, None)
    reader, number = _reader(lines, separator, is_quoted), skipped + 1
    try:
        for row in reader:
            yield f"line {number}", row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is not closed, or not doubled in a cell ({error})") from None


def _cut(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(_reader([line], separator, strict=False))]


def names_text_and_label(line: str, reading: Reading) -> bool:
    return any(headers.naming(_cut(line, separator), reading.columns) > 2 for separator in _SEPARATORS)


def _find_header(head: Sequence[str], reading: Reading) -> tuple[str, int, bool]:
    """The separator, the lines to skip, and whether the next one names a known column."""
    grids = {separator: [_cut(line, separator) for line in head] for separator in _SEPARATORS}
    found = {
        separator: (headers.naming(grid[number], reading.columns), -number, len(grid[number]))
        for separator, grid in grids.items()
        if (number := headers.named_header(grid, reading.columns)) is not None
    }
    if found:
        separator = max(found, key=found.__getitem__)
        _, minus_number, width = found[separator]
        return separator if width > 1 else _ONE_COLUMN, -minus_number, True
    # With no known name, the separator is the one that cuts every line most alike.
    widths = {each: [len(row) for row, line in zip(grids[each], head) if line.strip()] for each in ("\t", *grids)}
    separator = max(widths, key=lambda each: widths[each].count(widths[each][0]) * (widths[each][0] > 1))
    return separator, next(number for number, line in enumerate(head) if line.strip()), False
