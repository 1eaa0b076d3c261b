"""Files with named columns: JSON Lines, CSV, TSV and Parquet. Each gives its rows' cells, in order."""

import contextlib
import csv
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import files
from dam_jax.data.columns import Columns
from dam_jax.errors import InputError

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"  # a separator that no line has
_TITLE_LINES = 50  # the most above a header
_REFERENCES, _TO = "references", "to"


class Cells(NamedTuple):
    place: str  # such as "line 7"
    text: Any
    label: Any = None
    references: Any = None
    to: Any = None  # the label of the references


class _Layout(NamedTuple):
    """Where a table has each of a row's cells."""

    columns: list[int | None]  # of the text, the label, the references and their label
    constants: tuple[Any, ...] = (None,) * 4  # for those that have no column

    def cells(self, row: Sequence[Any]) -> list[Any]:
        """A row may end early."""
        return [
            constant if column is None else row[column] if column < len(row) else None
            for column, constant in zip(self.columns, self.constants)
        ]


def _wanted(header: Sequence[str], columns: Columns, labelled: bool, place: object) -> _Layout:
    names = [name.strip().lower() for name in header]
    references, to = (names.index(name) if name in names else None for name in (_REFERENCES, _TO))
    if (pair := columns.pair(header)) is None:
        text = columns.find("text", header, place)
        if columns.target:
            columns.find("target", header, place)  # names what is wrong with it
        label = columns.find("label", header, place) if labelled else None
        return _Layout([text, label, references, to if labelled and references is not None else None])
    source, target = pair
    if not labelled:
        return _Layout([source, None, None, None])
    # Unless two more columns give each row's own, the labels are the names of these two.
    # Columns that were chosen by number may have no header.
    own_label, wanted_label = ("source", "target") if columns.numbers("target") else (names[source], names[target])
    others = ["" if column in pair else name for column, name in enumerate(header)]
    label = None if to is None else columns.find("label", others, place)
    return _Layout([source, label, target, to], (None, own_label, None, wanted_label))


class KeyFinder:
    """Picks the text, the label and the references from dictionaries, which mostly all have the same keys."""

    def __init__(self, columns: Columns, labelled: bool) -> None:
        self._columns, self._labelled = columns, labelled
        self._chosen: dict[tuple[Any, ...], _Layout] = {}

    def cells(self, fields: Mapping[Any, Any], place: str) -> list[Any]:
        if (keys := tuple(fields)) not in self._chosen:
            self._chosen[keys] = _wanted(list(map(str, keys)), self._columns, self._labelled, place)
        return self._chosen[keys].cells(list(fields.values()))


def json_lines(path: Path, columns: Columns, labelled: bool) -> Iterator[Cells]:
    keys = KeyFinder(columns, labelled)
    for number, line in enumerate(files.lines(path), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep, or too long a number")
            raise InputError(f'{path}, line {number}: not JSON ({cause}); a line is {{"text": ...}}') from None
        if not isinstance(fields, dict):
            raise InputError(f'{path}, line {number}: needs one object on each line, with a "text"')
        yield Cells(f"line {number}", *keys.cells(fields, f"{path}, line {number}"))


def parquet(path: Path, columns: Columns, labelled: bool) -> Iterator[Cells]:
    import pyarrow
    import pyarrow.parquet

    with files.opened(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            files.require_size(sum(group.total_byte_size for group in groups), path)
            header = table.schema_arrow.names
            layout = _wanted(header, columns, labelled, path)
            names = [header[column] for column in dict.fromkeys(layout.columns) if column is not None]
            batches = table.iter_batches(1024, columns=names)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if any(cell is not None for cell in row.values()):
                    yield Cells(f"row {number}", *layout.cells([row.get(name) for name in header]))
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {path} as Parquet: {error}") from None


def delimited(path: Path, columns: Columns, labelled: bool) -> Iterator[Cells]:
    """The header tells the separator, so neither the file's suffix nor its saver's country matters."""
    separator, skipped, header, is_header = _find_header(path, columns, labelled)
    layout = _wanted(header, columns, labelled, f"{path}, line {skipped + 1}")
    read = functools.partial(_rows, path, separator, skipped)
    # Spreadsheets quote in tab-separated files, but most corpora do not, and then a quote is only a character.
    is_quoted = separator in ",;" or _is_well_formed(read(True))
    for number, cells in read(is_quoted):
        if not any(cells) or (is_header and cells == header):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells for {len(header)} columns; "
                f"a text with {separator!r} in it needs double quotes around it"
            )
        yield Cells(f"line {number}", *layout.cells(cells))


def _reader(lines: Iterable[str], separator: str, is_quoted: bool = True, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), files.LONGEST_LINE))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)


class _BadQuotes(InputError):
    pass


def _rows(path: Path, separator: str, skipped: int, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it starts on."""
    reader, number = _reader(itertools.islice(files.lines(path), skipped, None), separator, is_quoted), skipped + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _BadQuotes(f"{path}, line {number}: a quote is not closed, or not doubled in a cell ({error})") from None


def _is_well_formed(rows: Iterable[Any]) -> bool:
    with contextlib.suppress(_BadQuotes):
        return all(rows)
    return False


def _find_header(path: Path, columns: Columns, labelled: bool) -> tuple[str, int, list[str], bool]:
    """The separator, the lines to skip, the next one's cells, and whether they are a header."""
    head = [(i, line) for i, line in enumerate(itertools.islice(files.lines(path), _TITLE_LINES)) if line.strip()]
    if not head:
        raise InputError(f"{path} has no rows")
    splits = [
        (separator, i, [cell.strip() for cell in next(_reader([line], separator, strict=False))])
        for i, line in head
        for separator in _SEPARATORS
    ]

    def named(cells: list[str]) -> int:
        if columns.pair(cells) and not columns.numbers("target"):
            return 3
        return 2 * bool(columns.matches("text", cells)) + bool(columns.matches("label", cells))

    # A title may be a column's name too, such as "Reviews", but then the header below it names more.
    separator, skipped, cells = max(splits, key=lambda split: (named(split[2]), -split[1], len(split[2])))
    if named(cells) and not (columns.numbers("text") and named(cells) < 2 and skipped > head[0][0]):
        return separator if len(cells) > 1 else _ONE_COLUMN, skipped, cells, True
    # With no known name, the separator is the one that cuts every line most alike.
    widths = {each: [len(cells) for own, _, cells in splits if own == each] for each in "\t" + _SEPARATORS}
    separator = max(widths, key=lambda each: widths[each].count(widths[each][0]) * (widths[each][0] > 1))
    return *next(split for split in splits if split[0] == separator), False
