"""Reads a table's rows with all their columns, and writes them back with a model's outputs added."""

import csv
import datetime
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import corpora, documents
from dam_jax.data.disk import files, outputs, spreadsheet_text
from dam_jax.data.readers.number_formats import GENERAL
from dam_jax.data.readers.spreadsheets import FormattedCell
from dam_jax.data.readers.tables import Untyped
from dam_jax.data.rows.checking import RowChecker
from dam_jax.data.rows.columns import Columns
from dam_jax.data.rows.reading import Notes, Reading
from dam_jax.errors import InputError

Fields = dict[str, Any]

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1  # Excel's limits
_PLAIN_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,9}|0)(?:\.[0-9]{0,4}[1-9])?")  # a spreadsheet shows these unchanged
_DATE_FORMATS: dict[type, str] = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


class Row(NamedTuple):
    text: str
    fields: Fields


def read(split: corpora.Split) -> list[Row]:
    """Keeps rows whose text is empty, so that outputs line up with the input. Only trailing empty rows are dropped."""
    context = Reading(split.corpus.columns, split.corpus.encoding, labelled=False, notes=Notes(), keeps_fields=True)
    checker, rows = RowChecker(context), []
    for name, source_rows in documents.sources(split, context):
        for cells in source_rows:
            document = checker.document(cells, name)
            text = document.text if document else ""
            if text or cells.fields:
                # The text is not stripped, so that entity offsets refer to the cell as it is.
                rows.append(
                    Row(str(cells.text) if isinstance(cells.text, str) else text, cells.fields or {"text": text})
                )
    checker.finish(split)
    while rows and all(cell is None or (isinstance(cell, Untyped) and not cell) for cell in rows[-1].fields.values()):
        rows.pop()
    return rows


def labels(rows: Sequence[Row], columns: Columns, place: object) -> list[str | None]:
    """Returns each row's label, or None for every row if no column clearly holds labels."""
    header = list(dict.fromkeys(itertools.chain.from_iterable(row.fields for row in rows)))
    found = [columns.find("label", header, place)] if columns.label else columns.matches("label", header)
    # In a table to be rewritten, a column "target" may hold the wanted label and not the current one.
    if len(found) != 1 or (not columns.label and "target" in header[found[0]].casefold()):
        return [None] * len(rows)
    return [columns.label_of(_typed(row.fields.get(header[found[0]]))) for row in rows]


def require_new_columns(rows: Iterable[Row], names: Collection[str]) -> None:
    if taken := next((name for row in rows for name in names if name in row.fields), None):
        raise InputError(f"the table has a column {taken} already; rename it, or its values would be lost")


def require_one_table(corpus: corpora.Corpus) -> None:
    """Refuses a workbook with a sheet for each split, since writing one table back would lose the other sheets."""
    if corpus.dataset is None and Path(corpus.location).is_file() and not corpus.is_one_file:
        raise InputError(f"{corpus} has a sheet for each split; save the one that you mean in a file of its own")


def escapes_formulas(path: Path) -> bool:
    """Whether `write` puts an apostrophe before any text in this file that a spreadsheet would run as a formula."""
    return _WRITERS.get(path.suffix.lower()) is _delimited


def require_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot write {path}: its name must end in one of {', '.join(_WRITERS)}")


def write(rows: Sequence[Fields], path: Path) -> None:
    """Writes atomically, in the format that the suffix names."""
    columns = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    with outputs.replacing(path) as temporary:
        _WRITERS[path.suffix.lower()](columns, rows, temporary)


def _typed(cell: Any) -> Any:
    return cell.value if isinstance(cell, FormattedCell) else str(cell) if isinstance(cell, str) else cell


def _escape_surrogates(text: str) -> str:
    """JSON can hold a lone surrogate, such as half of an emoji. The other formats need it escaped."""
    return text.encode(errors="backslashreplace").decode()


def _json_row(row: Fields) -> str:
    return _as_json({name: _typed(cell) for name, cell in row.items()})


def _as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if files.is_unicode(text) else json.dumps(value, default=str)


def _as_cell(value: Any) -> str:
    if value is None:
        return ""
    return _as_json(value) if isinstance(value, dict | list) else _escape_surrogates(str(value))


def _json_lines(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_json_row(row) + "\n" for row in rows)


def _json_array(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(_json_row, rows)) + "\n]\n", "utf-8")


def _delimited(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    lines = itertools.chain(
        [list(map(_as_cell, columns))], ([_as_cell(row.get(column)) for column in columns] for row in rows)
    )
    # Excel needs the byte-order mark to recognise UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix.lower() == ".csv" else "\t")
        writer.writerows(map(spreadsheet_text.kept_as_text_or_number, line) for line in lines)


def _parquet(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    def as_array(values: list[Any]) -> Any:
        try:
            array = pyarrow.array(list(map(_typed, values)))
            pyarrow.parquet.ParquetWriter(io.BytesIO(), pyarrow.schema([("tried", array.type)])).close()
            return array
        except (pyarrow.ArrowException, OverflowError, UnicodeError):  # mixed types, or one that Parquet lacks
            return pyarrow.array([None if _typed(value) is None else _as_cell(value) for value in values])

    arrays = {_as_cell(column): as_array([row.get(column) for row in rows]) for column in columns}
    pyarrow.parquet.write_table(pyarrow.table(arrays), path)


def _sheet_cell(cell: Any) -> tuple[Any, str]:
    """Returns a value that a spreadsheet can hold exactly, and its number format."""
    if isinstance(cell, FormattedCell):
        has_format = cell.number_format != GENERAL or type(cell.value) not in _DATE_FORMATS
        return cell.value, cell.number_format if has_format else _DATE_FORMATS[type(cell.value)]
    if isinstance(cell, Untyped) and _PLAIN_NUMBER.fullmatch(cell):
        return float(cell), GENERAL
    if type(cell) in _DATE_FORMATS and not getattr(cell, "tzinfo", None) and getattr(cell, "year", 1901) > 1900:
        return cell, _DATE_FORMATS[type(cell)]
    is_number = isinstance(cell, int | float) and abs(cell) < (10**15 if isinstance(cell, int) else math.inf)
    return cell if is_number else _as_cell(cell), GENERAL


def _spreadsheet(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    import xlsxwriter

    lines = [list(map(_sheet_cell, line)) for line in (columns, *(map(row.get, columns) for row in rows))]
    longest = max((len(value) for line in lines for value, _ in line if isinstance(value, str)), default=0)
    if len(rows) > _SHEET_ROWS or len(columns) > _SHEET_COLUMNS or longest > _CELL_CHARACTERS:
        limits = f"{_SHEET_ROWS:,} rows, {_SHEET_COLUMNS:,} columns and {_CELL_CHARACTERS:,} characters in a cell"
        raise InputError(f"cannot write {path.name}: a spreadsheet holds at most {limits}; choose .csv or .jsonl")
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        format_of = functools.cache(lambda pattern: book.add_format({"num_format": pattern}))
        for row, line in enumerate(lines):
            for column, (value, pattern) in enumerate(line):
                if value is not None and value != "":
                    # `sheet.write` would turn some strings into formulas or links.
                    write_cell = sheet.write_string if isinstance(value, str) else sheet.write
                    write_cell(row, column, value, None if pattern == GENERAL else format_of(pattern))
    path.write_bytes(buffer.getvalue())


_WRITERS: dict[str, Callable[[Sequence[str], Sequence[Fields], Path], None]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".jsonl": _json_lines,
    ".json": _json_array,
    ".parquet": _parquet,
    ".xlsx": _spreadsheet,
}
