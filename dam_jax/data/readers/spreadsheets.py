"""Reads .xlsx, .ods and .xls workbooks, with each cell as the sheet displays it.

Calamine reads only .xls and Excel's sheet names. It gives no number formats, so that the label 007 would become 7, and
it refuses a whole sheet that has one stray cell far from the rest.
"""

import contextlib
import functools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dam_jax.data.disk import files, folders
from dam_jax.data.readers import number_formats, open_document, tables
from dam_jax.data.rows import headers
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

_MAX_CELLS = 2**26  # including the empty cells before each row's last

Sheet = dict[int, list[str]]  # the non-empty rows, by their index


class FormattedCell(str):
    """A cell's displayed text. It keeps the value and the number format, so that it can be written back unchanged."""

    value: Any
    number_format: str

    @classmethod
    def of(cls, value: Any, number_format: str) -> "FormattedCell":
        cell = cls(number_formats.render(value, number_format))
        cell.value, cell.number_format = value, number_format
        return cell


def sheet_names(path: Path) -> list[str]:
    import python_calamine

    with _opened(path) as file:
        if files.suffix_of(path) == ".ods":
            return list(dict.fromkeys(sheet for sheet, _, _ in open_document.rows(file)))
        return python_calamine.CalamineWorkbook.from_filelike(file).sheet_names


def rows(path: Path, context: Reading, sheet: str | None = None) -> Iterator[Cells]:
    """Reads the given sheet, or else the only sheet that has a known header."""
    sheets = _sheets(path, context, sheet)
    starts = {name: _header_of(sheet_rows, context) for name, sheet_rows in sheets.items()}
    names = [name for name in sheets if starts[name] is not None] or list(sheets)
    if len(names) > 1:
        raise InputError(
            f"{path}: both the sheets {names[0]!r} and {names[1]!r} could hold the rows; "
            "name the one to read train, dev or test"
        )
    if not names:
        raise InputError(f"{path} has no rows")
    sheet_rows, start = sheets[names[0]], starts[names[0]]
    first = min(sheet_rows) if start is None else start
    context.notes.format = f"the sheet {names[0]!r} of a spreadsheet"
    others = [name for name in (sheet_names(path) if sheet else sheets) if not folders.canonical_split(name)]
    context.notes.skipped.update(f"the sheet {name!r}" for name in others if name != names[0])
    context.notes.skipped["lines above the header"] += sum(number < first for number in sheet_rows)
    header = sheet_rows[first] + [""] * (max(map(len, sheet_rows.values())) - len(sheet_rows[first]))
    below = ((f"row {number + 1}", sheet_rows.get(number, [""])) for number in range(first + 1, max(sheet_rows) + 1))
    yield from tables.table_rows(path, (f"row {first + 1}", header), below, start is not None, context)


def _header_of(sheet_rows: Sheet, context: Reading) -> int | None:
    head = [[cell.strip() for cell in sheet_rows.get(number, [])] for number in range(headers.MAX_TITLE_LINES)]
    return headers.find_header(head, context.columns)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with files.opened(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns of each feature that it would not write back
        try:
            if zipfile.is_zipfile(file):
                files.require_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), path)
            file.seek(0)
            yield file
        except InputError:
            raise
        except Exception as error:  # the zip, XML and spreadsheet libraries share no base class
            raise InputError(f"cannot read {path} as a spreadsheet: {error}") from None


def _sheets(path: Path, context: Reading, only: str | None) -> dict[str, Sheet]:
    xlsx = functools.partial(_xlsx, check_formulas=context.keeps_fields)
    read = {".ods": _ods, ".xls": _xls}.get(files.suffix_of(path), xlsx)
    as_text = FormattedCell.of if context.keeps_fields else number_formats.render
    sheets, cell_count = dict[str, Sheet](), 0
    with _opened(path) as file:
        for name, number, row in read(file, only):
            if (cell_count := cell_count + len(row)) > _MAX_CELLS:
                raise InputError(f"{path} has over {_MAX_CELLS:,} cells, the limit for a spreadsheet")
            texts: list[str] = [as_text(*cell) for cell in row]
            while texts and not texts[-1].strip():
                texts.pop()
            if texts:
                sheets.setdefault(name, {})[number] = texts
    return sheets


_Rows = Iterator[tuple[str, int, list[tuple[Any, str]]]]  # sheet name, row index, and (value, format) pairs


def _xlsx(file: Any, only: str | None, check_formulas: bool) -> _Rows:
    """With `check_formulas`, refuses a formula that has no cached value, since writing it back would lose it.

    openpyxl gives either the values or the formulas, so that check parses the sheet a second time.
    """
    import openpyxl
    from openpyxl.utils.escape import unescape

    def book(has_values: bool) -> Any:
        return openpyxl.load_workbook(file, read_only=True, data_only=has_values, keep_links=False)

    @functools.cache
    def formulas(title: str) -> set[str]:
        (sheet := book(False)[title]).reset_dimensions()
        return {cell.coordinate for row in sheet.rows for cell in row if cell.data_type == "f"}

    def value_and_format(cell: Any) -> tuple[Any, str]:
        is_blank = cell.value is None and cell.data_type == "n" and hasattr(cell, "coordinate")
        if check_formulas and is_blank and cell.coordinate in formulas(cell.parent.title):
            raise ValueError(f"the formula in {cell.coordinate} was never calculated; save it in a spreadsheet program")
        return unescape(cell.value) if isinstance(cell.value, str) else cell.value, cell.number_format or ""

    for sheet in book(True).worksheets:
        if only in (None, sheet.title):
            sheet.reset_dimensions()  # a stray cell would pad every row, and a wrong stated size would drop rows
            yield from (
                (sheet.title, number, list(map(value_and_format, row))) for number, row in enumerate(sheet.rows)
            )


def _ods(file: Any, only: str | None) -> _Rows:
    for name, number, row in open_document.rows(file):
        if only in (None, name):
            yield name, number, [(value, number_formats.GENERAL) for value in row]


def _xls(file: Any, only: str | None) -> _Rows:
    """Calamine gives no number formats, so these cells are read as their values."""
    import python_calamine

    book = python_calamine.CalamineWorkbook.from_filelike(file)
    for name in book.sheet_names if only is None else [only]:
        for number, row in enumerate(book.get_sheet_by_name(name).to_python(skip_empty_area=False)):
            yield name, number, [(value, number_formats.GENERAL) for value in row]
