"""Reads tables with a header, and sniffs the dialect of CSV and TSV files."""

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
_SNIFF_ROWS = 10_000  # the first row counts as data if its label recurs within this many rows

Rows = Iterator[tuple[str, list[str]]]  # each row with its place, such as "line 7"


class Untyped(str):
    """A cell of a format that does not distinguish numbers from text."""


def table_rows(
    name: object, top: tuple[str, list[str]], below: Rows, is_named: bool, context: Reading, advice: str = ""
) -> Iterator[Cells]:
    """Yields a table's rows. `top` is the header if `is_named`; otherwise the rows below it decide whether it is."""
    place, first = top[0], _stripped(top[1])
    head = [top, *itertools.islice(below, _SNIFF_ROWS)]
    filled = [stripped for _, row in head if any(stripped := _stripped(row))]
    if not filled:
        raise InputError(f"{name} has no rows")
    if context.labelled and labelling_tools.is_export(first):
        body = _body(name, itertools.chain(head[1:], below), first, True, context, advice)
        as_dicts = ((at, labelling_tools.from_table(first, row, context.columns)) for at, row in body if any(row))
        yield from labelling_tools.cells(as_dicts, context, name)
        return
    layout = cells.layout_of(first, context, f"{name}, {place}")
    is_header = is_named or headers.first_row_is_header(filled, context.columns, context.labelled, f"{name}, {place}")
    if layout.field_names and not is_header:
        layout = layout._replace(field_names=cells.distinct_names([""] * len(first)))
    if not is_named:
        roles = {"text": layout.text, "label": layout.label, "references": next(iter(layout.references), None)}
        context.notes.columns = {role: f"column {column + 1}" for role, column in roles.items() if column is not None}
    for place, row in _body(name, itertools.chain(head[is_header:], below), first, is_header, context, advice):
        if context.keeps_fields and (row or len(first) == 1):  # an empty row is written back too
            yield layout.cells(place, row)
        else:
            yield layout.cells(place, _stripped(row)) if any(map(str.strip, row)) else Cells(place, None)


def _stripped(row: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in row]


def _body(name: object, rows: Rows, first: list[str], is_header: bool, context: Reading, advice: str) -> Rows:
    """Checks each row's width, and skips repeats of the header. In a one-column table, a repeat is kept as a text."""
    drops_headers = is_header and len(first) > 1 and not context.keeps_fields
    for place, row in rows:
        stripped = _stripped(row)
        if drops_headers and any(stripped) and stripped + [""] * (len(first) - len(row)) == first:
            context.notes.skipped["repeated headers"] += 1
        elif any(stripped[len(first) :]):
            raise InputError(f"{name}, {place}: {len(row)} cells for {len(first)} columns{advice}")
        else:
            yield place, row


def delimited(path: Path, context: Reading) -> Iterator[Cells]:
    """Reads CSV or TSV. The separator is sniffed from the header, since it varies with the locale, not the suffix."""
    head = list(itertools.islice(files.lines(path, context.encoding), headers.MAX_TITLE_LINES))
    if not any(map(str.strip, head)):
        raise InputError(f"{path} has no rows")
    separator, skipped, is_named = _sniff_dialect(head, context)
    context.notes.format = f"a table with {_SEPARATORS[separator]}" if separator in _SEPARATORS else "one column"
    context.notes.skipped["lines above the header"] += sum(bool(line.strip()) for line in head[:skipped])
    lines = itertools.islice(files.lines(path, context.encoding), skipped, None)
    is_quoted = separator in ",;" or quoting.is_quoted(lines, separator)
    rows = _rows(path, context.encoding, separator, skipped, is_quoted)
    if context.keeps_fields:
        rows = ((place, list(map(Untyped, row))) for place, row in rows)
    advice = f"; a text with {separator!r} in it needs double quotes around it"
    yield from table_rows(path, next(rows), rows, is_named, context, advice)


def _reader(lines: Iterable[str], separator: str, is_quoted: bool = True, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_LENGTH))
    rule: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, quoting=rule, skipinitialspace=is_quoted, strict=strict)


def _rows(path: Path, encoding: str, separator: str, skipped: int, is_quoted: bool) -> Rows:
    """Yields each row with the line that it starts on."""
    lines = itertools.islice(files.lines(path, encoding), skipped, None)
    reader, number = _reader(lines, separator, is_quoted), skipped + 1
    try:
        for row in reader:
            yield f"line {number}", row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is not closed, or not doubled in a cell ({error})") from None


def _split_line(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(_reader([line], separator, strict=False))]


def is_header_line(line: str, context: Reading) -> bool:
    return any(headers.header_score(_split_line(line, separator), context.columns) > 2 for separator in _SEPARATORS)


def _sniff_dialect(head: Sequence[str], context: Reading) -> tuple[str, int, bool]:
    """Returns the separator, the number of title lines to skip, and whether the header names a known column."""
    parsed = {separator: [_split_line(line, separator) for line in head] for separator in _SEPARATORS}
    found = {
        separator: (headers.header_score(rows[number], context.columns), -number, len(rows[number]))
        for separator, rows in parsed.items()
        if (number := headers.find_header(rows, context.columns)) is not None
    }
    if found:
        separator = max(found, key=found.__getitem__)
        _, minus_number, width = found[separator]
        return separator if width > 1 else _ONE_COLUMN, -minus_number, True
    # With no known column name, choose the separator that gives the most lines the same number of cells.
    widths = {each: [len(row) for row, line in zip(parsed[each], head) if line.strip()] for each in ("\t", *parsed)}
    separator = max(widths, key=lambda each: widths[each].count(widths[each][0]) * (widths[each][0] > 1))
    return separator, next(number for number, line in enumerate(head) if line.strip()), False
