"""Streams a split's documents, whichever format it has. docs/reference/data.md lists the formats."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dam_jax.data import corpora
from dam_jax.data.disk import files
from dam_jax.data.disk.folders import Part
from dam_jax.data.readers import arrow, catalog, conll, label_files, memory, records, spreadsheets, tables
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.checking import Document, RowChecker
from dam_jax.data.rows.reading import Notes, Reading
from dam_jax.errors import InputError

_READERS = {
    "json": records.rows,
    "csv": tables.delimited,
    "arrow": arrow.rows,
    "conll": conll.sentences,
    "fasttext": label_files.fasttext,
    "text": label_files.lines,
}
_SNIFF_LENGTH = 2**14


def stream(split: corpora.Split, labelled: bool = False, notes: Notes | None = None) -> Iterator[Document]:
    """Yields validated documents, and records in `notes` how they were read. Labels are read only if `labelled`."""
    context = Reading(split.corpus.columns, split.corpus.encoding, labelled, notes or Notes())
    checker = RowChecker(context)
    context.notes.skipped.update(path.name for path in split.ignored)
    for name, rows in sources(split, context):
        yield from checker.documents(rows, name)
    checker.finish(split)


def sources(split: corpora.Split, context: Reading) -> Iterator[tuple[object, Iterable[Cells]]]:
    """Yields the raw rows of each of the split's files, with that file's name for error messages."""
    if split.rows is not None:
        yield split, memory.cells(split.rows, split, context)
    elif (dataset := split.corpus.dataset) is not None:
        yield split, catalog.rows(dataset, split.name, context)
    elif label_files.are_parallel(split.parts, context):
        yield split, label_files.parallel_rows(split.parts, context, split)
    else:
        yield from ((part.path, _rows_of(part, context)) for part in split.parts)


def _rows_of(part: Part, context: Reading) -> Iterable[Cells]:
    path = part.path
    if part.label is not None:
        if path.is_file() and (kind := _sniff_format(path, context)):
            raise InputError(
                f"{path} looks like {kind.upper()}, but its name makes it plain text with the label {part.label!r}; "
                "give that one file instead of its folder"
            )
        return label_files.rows(part, context)
    if (kind := files.format_of(path)) == "spreadsheet":
        return spreadsheets.rows(path, context, part.sheet)
    if path.exists() and not path.is_file():  # a pipe can be read only once, so it cannot be sniffed
        kind = kind or ("json" if context.labelled else "text")
    elif kind == "csv":
        kind = "conll" if _sniff_format(path, context) == "conll" else kind
    elif kind is None:  # corpora of every kind are published as .txt
        kind = _sniff_format(path, context) or ("csv" if context.labelled or context.columns.text else "text")
    return _READERS[kind](path, context)


def _sniff_format(path: Path, context: Reading) -> str | None:
    """Guesses the format from the first lines. Returns None if they show no structure."""
    head = files.text(path, context.encoding, _SNIFF_LENGTH)
    lines = head.split("\n")
    if len(head) >= _SNIFF_LENGTH - 1:
        lines.pop()  # the last line may be truncated
    if records.sniff(head):
        return "json"
    if any(map(label_files.FASTTEXT_LABEL.match, lines)):
        return "fasttext"
    if conll.sniff(lines):
        return "conll"
    return "csv" if lines and tables.is_header_line(lines[0], context) else None


def hashed(rows: Iterable[Any]) -> str:
    """Hashes the rows as a JSON list, so that converting or moving a file does not change its hash."""
    digest, remaining = hashlib.sha256(b"["), iter(rows)
    for number, chunk in enumerate(iter(lambda: list(itertools.islice(remaining, 4096)), [])):
        digest.update((", " * bool(number) + json.dumps(chunk)[1:-1]).encode())
    digest.update(b"]")
    return digest.hexdigest()[:16]


def fingerprint(documents: Sequence[Document]) -> str:
    return hashed((document.text, document.label, document.entities) for document in documents)
