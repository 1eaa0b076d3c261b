"""Whether the quotes of a table with tabs or bars enclose cells, as a spreadsheet's do, or belong to the text.

Most corpora do not quote. A program that does leaves no quote bare, and quotes a cell only if it needs that, unless it
quotes the whole column.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dam_jax.data.disk import files

_NEEDS_QUOTES = re.compile(r'[",;\t\n|\']|^\s|\s$|^$')  # for some program
_MAX_VALUES = 1000  # of a column that are remembered


def is_quoted(lines: Iterable[str], separator: str) -> bool:
    """`lines` begin with the header."""
    escaped = re.escape(separator)
    cell = re.compile(rf'(?: *"((?:[^"]|"")*+)"|([^"{escaped}]*+))({escaped}|\Z)')
    bare = defaultdict[int, set[str]](set)  # by column, values that stand without quotes below the header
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
    """A line with an open quote goes on in the next."""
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
    """What would stand in other columns if the quotes were text. A label among them shows that they are."""
    first, *_, last = (line.split(separator) for line in inside.split("\n"))
    if len(last) == column + 1:  # or the closing quote would not be in this column
        yield from enumerate(map(str.strip, first[1:]), column + 1)
        yield from enumerate(map(str.strip, last[:-1]))
