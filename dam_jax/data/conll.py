"""CoNLL files: a word and its entity tag on each line, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dam_jax.data import files
from dam_jax.data.columns import Columns
from dam_jax.errors import InputError

Rows = list[tuple[int, list[str]]]  # a sentence's cells, with their line numbers

_TAG = re.compile(r"O|[BIESLU]-.+")
_BRACKETS = re.compile(r"(?:\(([^()*]+))?(\*?)(\)?)")  # (ORG*, *, *) and (ORG)
_COMMENT = re.compile(r"-DOCSTART-|#(?:begin|end) document|# (?:\S+ =|newdoc|newpar)")
_ONTONOTES_WORD, _ONTONOTES_ENTITY = 3, 10
_SAMPLE = 20  # sentences that tell the columns


def sentences(path: Path, columns: Columns, tagged: bool) -> Iterator[tuple[list[str], list[str]]]:
    """Each one's words, and if `tagged` their tags."""
    every = _rows(files.lines(path))
    sample = list(itertools.islice(every, _SAMPLE))
    word, tag = _columns(sample)
    word, tag = [*columns.numbers("text"), word][0], [*columns.numbers("label"), tag][0]
    is_bracketed = _is_bracketed(sample, tag)
    for rows in itertools.chain(sample, every):
        for number, cells in rows:
            if len(cells) <= word or (tagged and not (is_bracketed or _has(cells, tag, _TAG))):
                raise InputError(f"{path}, line {number}: needs a word and then a tag such as O, B-PER or I-PER")
        tags = [] if not tagged else _unbracketed(rows, tag, path) if is_bracketed else [row[tag] for _, row in rows]
        yield [cells[word] for _, cells in rows], tags


def looks_like(lines: Iterable[str]) -> bool:
    """For a file whose suffix does not tell. No prose has a tag on every line."""
    sample = list(_rows(lines))
    tag = _columns(sample)[1]
    return _is_bracketed(sample, tag) or _all_have(sample, tag, _TAG)


def is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text))


def chunks(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Each entity's first word, last word and label, from BIO, IOB1, BIOES or BILOU tags."""
    found: list[tuple[int, int, str]] = []
    for i, (before, tag) in enumerate(itertools.pairwise(["O", *tags])):
        if tag[0] in "IEL" and before[0] in "BI" and before[2:] == tag[2:]:
            found[-1] = (found[-1][0], i, tag[2:])
        elif tag != "O":
            found.append((i, i, tag[2:]))
    return found


def _cells(line: str) -> list[str]:
    """Where there are tabs, a word may hold a space."""
    parts = line.split("\t") if "\t" in line.strip() else line.replace("\t", " ").split(" ")
    return [] if _COMMENT.match(line) else [cell for part in parts if (cell := part.strip())]


def _rows(lines: Iterable[str]) -> Iterator[Rows]:
    groups = itertools.groupby(enumerate(map(_cells, lines), 1), lambda row: bool(row[1]))
    return (list(rows) for is_sentence, rows in groups if is_sentence)


def _has(cells: Sequence[str], column: int, pattern: re.Pattern[str]) -> bool:
    return len(cells) > max(column, 1) and bool(pattern.fullmatch(cells[column]))


def _all_have(sample: Sequence[Rows], column: int, pattern: re.Pattern[str]) -> bool:
    return bool(sample) and all(_has(cells, column, pattern) for rows in sample for _, cells in rows)


def _is_bracketed(sample: Sequence[Rows], column: int) -> bool:
    return _all_have([rows[:1] for rows in sample[:1]], column, _BRACKETS)


def _columns(sample: Sequence[Rows]) -> tuple[int, int]:
    """The word's and the tag's: the first that does not number the words, and the last that holds tags."""
    width = min((len(cells) for rows in sample for _, cells in rows), default=0)
    if _is_bracketed(sample, _ONTONOTES_ENTITY):
        return _ONTONOTES_WORD, _ONTONOTES_ENTITY
    is_numbered = width > 2 and all(cells[0].isdecimal() for rows in sample for _, cells in rows)
    candidates = (-1, *range(width - 1, 0, -1))
    # By the first line alone, so that a bad tag further down is reported, and no other column taken instead.
    first = [rows[:1] for rows in sample[:1]]
    return int(is_numbered), next((column for column in candidates if _all_have(first, column, _TAG)), -1)


def _unbracketed(rows: Rows, column: int, path: Path) -> list[str]:
    tags, inside = [], None
    for number, cells in rows:
        found = _BRACKETS.fullmatch(cells[column]) if len(cells) > column else None
        if not found or (found[1] and inside) or (found[3] and not (found[1] or inside)):
            raise InputError(f"{path}, line {number}: needs entity brackets that pair up, such as (ORG*, * and *)")
        tags.append(f"B-{found[1]}" if found[1] else f"I-{inside}" if inside else "O")
        inside = None if found[3] else found[1] or inside
    if inside:
        raise InputError(f"{path}, line {rows[-1][0]}: the sentence ends before the bracket of ({inside}* closes")
    return tags
