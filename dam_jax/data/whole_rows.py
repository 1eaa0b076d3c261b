"""A table's rows with all their columns, to be written back with more."""

import csv
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import corpora, documents, files, spreadsheet_text
from dam_jax.data.checking import RowChecker
from dam_jax.data.readers.reading import Notes, Reading
from dam_jax.errors import InputError

Fields = dict[str, Any]

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1  # Excel's limits
_PLAIN_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,9}|0)(?:\.[0-9]{0,4}[1-9])?")  # which a spreadsheet shows as it was


class Row(NamedTuple):
    text: str
    fields: Fields


def read(split: corpora.Split) -> list[Row]:
    """A row whose text is empty stays, so that none is lost."""
    reading = Reading(split.corpus.columns, split.corpus.encoding, labelled=False, notes=Notes(), keeps_fields=True)
    checker, rows = RowChecker(reading), []
    for name, own in documents.sources(split, reading):
        for cells in own:
            text = next((document.text for document in checker.documents([cells], name)), "")
            if text or cells.fields:
                # With its spaces, if it had any, so that offsets are those of the cell.
                rows.append(Row(cells.text if isinstance(cells.text, str) else text, cells.fields or {"text": text}))
    return rows


def require_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot write {path}: its name must end in one of {', '.join(_WRITERS)}")


def write(rows: Sequence[Fields], path: Path) -> None:
    """In the format that the name says. The file appears only once it is whole."""
    columns = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        _WRITERS[path.suffix.lower()](columns, rows, draft := Path(folder, path.name))
        draft.replace(path)


def _as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if files.is_unicode(text) else json.dumps(value, default=str)


def _as_cell(value: Any) -> str:
    return "" if value is None else _as_json(value) if isinstance(value, dict | list) else str(value)


def _json_lines(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_as_json(row) + "\n" for row in rows)


def _json_array(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(_as_json, rows)) + "\n]\n", "utf-8")


def _delimited(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    lines = itertools.chain([columns], ([_as_cell(row.get(column)) for column in columns] for row in rows))
    # Without the mark, Excel does not read UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix.lower() == ".csv" else "\t")
        writer.writerows(map(spreadsheet_text.kept_as_text_or_number, line) for line in lines)


def _parquet(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    def as_array(values: list[Any]) -> Any:
        try:
            return pyarrow.array(values)
        except (pyarrow.ArrowException, OverflowError):  # they are of several types
            return pyarrow.array([None if value is None else _as_cell(value) for value in values])

    arrays = {column: as_array([row.get(column) for row in rows]) for column in columns}
    pyarrow.parquet.write_table(pyarrow.table(arrays), path)


def _spreadsheet(columns: Sequence[str], rows: Sequence[Fields], path: Path) -> None:
    import xlsxwriter

    lines = [columns, *([_as_cell(row.get(column)) for column in columns] for row in rows)]
    longest = max(map(len, itertools.chain.from_iterable(lines)), default=0)
    if len(rows) > _SHEET_ROWS or len(columns) > _SHEET_COLUMNS or longest > _CELL_CHARACTERS:
        limits = f"{_SHEET_ROWS:,} rows, {_SHEET_COLUMNS:,} columns and {_CELL_CHARACTERS:,} characters in a cell"
        raise InputError(f"cannot write {path.name}: a spreadsheet holds at most {limits}; choose .csv or .jsonl")
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for row, line in enumerate(lines):
            for column, cell in enumerate(line):
                if _PLAIN_NUMBER.fullmatch(cell):
                    sheet.write_number(row, column, float(cell))
                elif cell:
                    sheet.write_string(row, column, cell)


_WRITERS: dict[str, Callable[[Sequence[str], Sequence[Fields], Path], None]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".jsonl": _json_lines,
    ".json": _json_array,
    ".parquet": _parquet,
    ".xlsx": _spreadsheet,
}
