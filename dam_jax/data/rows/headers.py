"""Finds a table's header below any title lines, and decides whether a first row with unknown names is a header."""

import re
from collections.abc import Sequence

from dam_jax.data.rows.columns import Columns
from dam_jax.errors import InputError

MAX_TITLE_LINES = 50
_BOTH_NAMED = 3
_MAX_SINGLE_COLUMN_TITLES = 3  # lower, because in a one-column table a title looks just like a row
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?")

Rows = Sequence[Sequence[str]]


def header_score(cells: Sequence[str], columns: Columns) -> int:
    """Scores a row as a header: 2 if it names the text column, 1 if it names the label column, and 3 for both."""
    if (columns.pair(cells) and not columns.numbers("target")) or columns.has_one_word_per_row(cells):
        return _BOTH_NAMED
    return 2 * _names_one_text(cells, columns) + bool(columns.matches("label", cells))


def _names_one_text(cells: Sequence[str], columns: Columns) -> bool:
    return bool(columns.matches("text", cells)) or columns.words(cells) is not None


def has_text_column(cells: Sequence[str], columns: Columns) -> bool:
    return bool(columns.pair(cells)) or _names_one_text(cells, columns)


def find_header(head: Rows, columns: Columns) -> int | None:
    """Returns the index of the best-scoring row, or None. A title that is a column's name scores below the header."""

    def is_below_rows(number: int) -> bool:
        """Whether data rows lie above this row. A text that reads "review" is not a header."""
        width = sum(map(bool, head[number]))
        alike = sum(sum(map(bool, cells)) == width for cells in head[:number])
        return alike > (_MAX_SINGLE_COLUMN_TITLES if width == 1 else 0)

    first = next((number for number, cells in enumerate(head) if any(cells)), 0)
    scores = {number: header_score(cells, columns) for number, cells in enumerate(head)}
    for number in sorted(scores, key=lambda number: -scores[number]):
        is_ambiguous = is_below_rows(number) or (columns.numbers("text") and scores[number] < 2 and number > first)
        if scores[number] == _BOTH_NAMED or (scores[number] and not is_ambiguous):
            return number
    return None


def first_row_is_header(rows: Rows, columns: Columns, labelled: bool, place: str) -> bool:
    """Decides this for columns that were chosen by number. `rows` are the table's first non-empty rows."""
    first, *others = rows
    filled = list(filter(None, first))
    if len(filled) > 1 and filled in ([str(number + start) for number in range(len(filled))] for start in (0, 1)):
        return True  # as pandas names unnamed columns
    if len(others) < 2:
        return False

    def below(column: int) -> list[str]:
        return [row[column] for row in others if column < len(row)]

    def is_number(cell: str) -> bool:
        return bool(_NUMBER.fullmatch(cell))

    def heads_numbers(column: int) -> bool:
        return (
            bool(first[column] and below(column))
            and not is_number(first[column])
            and all(map(is_number, below(column)))
        )

    def heads_sentences(column: int) -> bool:
        return " " not in first[column] and all(" " in cell for cell in below(column))

    if any(map(heads_numbers, range(len(first)))):
        return True
    label = next((column for column in columns.numbers("label") if labelled and column < len(first)), None)
    pair = columns.pair(first)
    if label is not None:
        is_ambiguous = not (first[label] in below(label) or is_number(first[label]) or first[label] in columns.renamed)
    else:
        is_ambiguous = pair is not None and all(map(heads_sentences, pair))
    if is_ambiguous:
        shown = ", ".join(repr(cell[:30]) for cell in first[:8])
        raise InputError(
            f"{place}: {shown} could be a header or a row; if it is a header, give the columns by these names, "
            "and if it is a row, put a header above it"
        )
    return False
