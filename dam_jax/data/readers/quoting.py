"""Decides whether the double quotes in a table with tabs or bars are CSV quoting, or are part of the text.

Most TSV corpora use no quoting, but spreadsheets do. A CSV writer escapes every quote, and quotes either a whole column
or only the cells that need it. A file that breaks those rules is read as unquoted.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dam_jax.data.disk import files

_NEEDS_QUOTES = re.compile(r'[",;\t\n|\']|^\s|\s$|^$')  # what at least one CSV writer quotes
_MAX_VALUES = 1000  # remembered for each column


def is_quoted(lines: Iterable[str], separator: str) -> bool:
    """`lines` must begin with the header."""
    escaped = re.escape(separator)
    cell = re.compile(rf'(?: *"((?:[^"]|"")*+)"|([^"{escaped}]*+))({escaped}|\Z)')
    bare = defaultdict[int, set[str]](set)  # each column's unquoted values, below the header
    needlessly_quoted, swallowed = set[int](), set[tuple[int, str]]()
    for number, record in enumerate(_records(lines)):
        at, column, has_more = 0, 0, True
        while has_more:
            if not (found := cell.match(record, at)):
                return False
            inside, outside, ending = found.groups()
            if inside is None and number and len(bare[column]) < _MAX_VALUES:
                bare[column].add(outside.strip())
            elif inside is not None and not _NEEDS_QUOTES.search(inside):
                needlessly_quoted.add(column)
            elif inside is not None and "\n" in inside:
                swallowed.update(_cells_of_other_rows(inside, column, separator))
            at, column, has_more = found.end(), column + 1, bool(ending)
    has_stray_quotes = any(" " in value for column in needlessly_quoted for value in bare[column])
    return not (has_stray_quotes or any(value and value in bare[column] for column, value in swallowed))


def _records(lines: Iterable[str]) -> Iterator[str]:
    """Joins a line that has an open quote to the lines that follow, until the quote closes."""
    pending, size, is_open = list[str](), 0, False
    for line in lines:
        pending.append(line)
        size, is_open = size + len(line), is_open != bool(line.count('"') % 2)
        if not is_open or size > files.MAX_LINE_LENGTH:
            yield "\n".join(pending)
            pending, size, is_open = [], 0, False
    if pending:
        yield "\n".join(pending)


def _cells_of_other_rows(inside: str, column: int, separator: str) -> Iterator[tuple[int, str]]:
    """Yields the cells that a quoted span would hold if its quotes were text.

    If one of them is a value of its column elsewhere, such as a label, the span has swallowed separate rows.
    """
    first, *_, last = (line.split(separator) for line in inside.split("\n"))
    if len(last) == column + 1:  # or the closing quote would not be in this column
        yield from enumerate(map(str.strip, first[1:]), column + 1)
        yield from enumerate(map(str.strip, last[:-1]))
