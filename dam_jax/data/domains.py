"""A domain's labelled sentences, read from JSON Lines."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import files
from dam_jax.errors import InputError

_SUFFIXES = (".jsonl",)


class Row(NamedTuple):
    text: str
    label: str
    references: tuple[str, ...] = ()


def find_split(domain: Path, split: str) -> Path | None:
    return files.find_split(domain, split, _SUFFIXES)


def read_split(domain: Path, split: str) -> list[Row]:
    path = find_split(domain, split)
    if path is None:
        raise InputError(f"{domain} has no {' or '.join(split + suffix for suffix in _SUFFIXES)}, gzipped or not")
    rows = [_row(*record) for record in files.records(path)]
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _row(place: str, fields: dict[str, Any]) -> Row:
    references = fields.get("references") or []
    if not isinstance(references, list) or not all(isinstance(text, str) for text in references):
        raise InputError(f'{place}: "references" must be a list of strings')
    return Row(fields["text"], files.label_in(place, fields), tuple(references))


def read_lines(stream: Iterable[bytes], name: object) -> Iterator[str]:
    """Plain text, a line at a time. `name` is for the message."""
    for number, line in enumerate(stream, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"{name}, line {number}: not UTF-8 text") from None


def one_per_row(lines: Sequence[str], rows: int, name: object, limited: bool = False) -> list[str]:
    """A system's outputs for `rows` rows. Blank lines may follow; with `limited`, any may."""
    if len(lines) < rows or (not limited and any(map(str.strip, lines[rows:]))):
        raise InputError(f"{name}: {len(lines)} lines for {rows} rows; there must be one for each, in order")
    return list(lines[:rows])


def labels_of(rows: Sequence[Row]) -> list[str]:
    return sorted({row.label for row in rows})


def fingerprint(rows: Sequence[Row]) -> str:
    """Of the rows, not the bytes: compressing or moving a file does not change it."""
    return hashlib.sha256(json.dumps([(row.text, row.label) for row in rows]).encode()).hexdigest()[:16]
