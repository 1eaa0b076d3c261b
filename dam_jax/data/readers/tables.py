"""CSV, TSV and spreadsheets: rows of cells under a header."""

import contextlib
import csv
import functools
import itertools
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dam_jax.data import files
from dam_jax.data.readers import cells, headers
from dam_jax.data.readers.cells import Cells
from dam_jax.data.readers.reading import Reading
from dam_jax.errors import InputError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ONE_COLUMN = "\0"  # a separator that no line has
_TELLING_ROWS = 10_000  # in which the first row's label must come again, if that row is no header

Rows = Iterator[tuple[str, list[str]]]  # each with its place


def _under_the_header(name: object, rows: Rows, is_named: bool, reading: Reading, advice: str = "") -> Iterator[Cells]:
    """The first of `rows` is the header if it `is_named`, and may be one otherwise."""
    head = list(itertools.islice(rows, _TELLING_ROWS))
    place, first = head[0]
    layout = cells.layout_of(first, reading, f"{name}, {place}")
    filled = [row for _, row in head if any(row)]
    is_header = is_named or headers.opens_with_a_header(filled, reading.columns, reading.labelled, f"{name}, {place}")
    if layout.field_names and not is_header:
        layout = layout._replace(field_names=cells.distinct_names([""] * len(first)))
    if not is_named:
        roles = {"text": layout.text, "label": layout.label, "references": next(iter(layout.references), None)}
        reading.notes.columns = {role: f"column {column + 1}" for role, column in roles.items() if column is not None}
    for place, row in itertools.chain(head[is_header:], rows):
        if is_header and row == first:
            reading.notes.skipped["repeated headers"] += 1
        elif any(row[len(first) :]):
            raise InputError(f"{name}, {place}: {len(row)} cells for {len(first)} columns{advice}")
        else:
            yield layout.cells(place, row) if any(row) else Cells(place, None)


def delimited(path: Path, reading: Reading) -> Iterator[Cells]:
    """The header tells the separator, so neither the file's suffix nor its saver's country matters."""
    head = list(itertools.islice(files.lines(path, reading.encoding), headers.TITLE_LINES))
    if not any(map(str.strip, head)):
        raise InputError(f"{path} has no rows")
    separator, skipped, is_named = _find_header(head, reading)
    reading.notes.format = f"a table with {_SEPARATORS[separator]}" if separator in _SEPARATORS else "one column"
    reading.notes.skipped["lines above the header"] += sum(bool(line.strip()) for line in head[:skipped])
    read = functools.partial(_rows, path, reading.encoding, separator, skipped)
    # Spreadsheets quote in tab-separated files, but most corpora do not, and then a quote is only a character.
    is_quoted = separator in ",;" or _is_well_formed(read(True))
    advice = f"; a text with {separator!r} in it needs double quotes around it"
    yield from _under_the_header(path, read(is_quoted), is_named, reading, advice)


def _reader(lines: Iterable[str], separator: str, is_quoted: bool = True, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_LINE))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


class _BadQuotes(InputError):
    pass


def _rows(path: Path, encoding: str, separator: str, skipped: int, is_quoted: bool) -> Rows:
    """Each with the line that it starts on."""
    lines = itertools.islice(files.lines(path, encoding), skipped, None)
    reader, number = _reader(lines, separator, is_quoted), skipped + 1
    try:
        for row in reader:
            yield f"line {number}", [cell.strip() for cell in row]
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _BadQuotes(f"{path}, line {number}: a quote is not closed, or not doubled in a cell ({error})") from None


def _is_well_formed(rows: Iterable[Any]) -> bool:
    with contextlib.suppress(_BadQuotes):
        return all(rows)
    return False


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


def spreadsheet(path: Path, reading: Reading, is_wanted: Callable[[str], bool]) -> Iterator[Cells]:
    """Of several sheets it reads the one whose name `is_wanted`, or else the only one with a header."""
    sheets = {name: grid for name, grid in _sheets(path).items() if any(map(any, grid))}
    starts = {name: headers.named_header(grid[: headers.TITLE_LINES], reading.columns) for name, grid in sheets.items()}
    names = list(filter(is_wanted, sheets)) or [name for name in sheets if starts[name] is not None] or list(sheets)
    if len(names) > 1:
        raise InputError(
            f"{path}: both the sheets {names[0]!r} and {names[1]!r} could hold the rows; "
            "name the one to read train, dev or test"
        )
    if not names:
        raise InputError(f"{path} has no rows")
    grid, start = sheets[names[0]], starts[names[0]]
    skipped = next(number for number, row in enumerate(grid) if any(row)) if start is None else start
    reading.notes.format = f"the sheet {names[0]!r} of a spreadsheet"
    reading.notes.skipped["other sheets"] += len(sheets) - 1
    reading.notes.skipped["lines above the header"] += sum(map(any, grid[:skipped]))
    rows = ((f"row {number}", row) for number, row in enumerate(grid[skipped:], skipped + 1))
    yield from _under_the_header(path, rows, start is not None, reading)


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    import python_calamine

    with files.opened(path) as file:
        try:
            if zipfile.is_zipfile(file):
                files.require_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), path)
            file.seek(0)
            book = python_calamine.CalamineWorkbook.from_filelike(file)
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
        except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read {path} as a spreadsheet: {error}") from None
    return {name: [list(map(_as_shown, row)) for row in grid] for name, grid in sheets.items()}


def _as_shown(cell: Any) -> str:
    """A spreadsheet has no whole numbers."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
