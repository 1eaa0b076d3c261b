"""Plain text whose label is the name of its file or folder, and files whose lines go together."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from dam_jax.data import files, folders
from dam_jax.data.folders import Part
from dam_jax.data.readers import cells
from dam_jax.data.readers.cells import Cells
from dam_jax.data.readers.reading import Reading
from dam_jax.errors import InputError


def lines(path: Path, reading: Reading, label: str | None = None) -> Iterator[Cells]:
    reading.notes.format = "a text on each line" if label is None else "a file for each label"
    for number, line in enumerate(files.lines(path, reading.encoding), 1):
        yield Cells(f"line {number}", line, label if reading.labelled and line.strip() else None)


def rows(part: Part, reading: Reading) -> Iterator[Cells]:
    if part.path.is_dir():
        return _documents(part, reading)
    return _with_references(part, reading) if part.references else lines(part.path, reading, part.label)


def _documents(part: Part, reading: Reading) -> Iterator[Cells]:
    reading.notes.format = "a folder for each label, with a text in each file"
    for path in folders.contents(part.path):
        text = files.text(path, reading.encoding)
        yield Cells(path.name, text, part.label if reading.labelled and text.strip() else None)


def join_key(text: str) -> str:
    """Releases differ in case and spacing, even between their own files."""
    return "".join(filter(str.isalnum, text.casefold()))


def _with_references(part: Part, reading: Reading) -> Iterator[Cells]:
    own = [row for row in lines(part.path, reading, part.label) if row.text.strip()]
    if part.path in part.references:
        own = [row._replace(text=row.text.partition("\t")[0]) for row in own]
    reading.notes.columns["references"] = ", ".join(path.name for path in part.references)
    by_file = [_references_in(path, [row.text for row in own], part.path, reading) for path in part.references]
    for row, references in zip(own, zip(*by_file)):
        reading.notes.skipped["references that no file has"] += references.count("")
        yield row._replace(references=list(filter(None, references)))


def _references_in(path: Path, texts: Sequence[str], source: Path, reading: Reading) -> list[str]:
    """One for each text, or "". Lines of a text, a tab and its rewrite are joined by text: their order may differ."""
    filled = [line for line in files.lines(path, reading.encoding) if line.strip()]
    if 2 * sum("\t" in line for line in filled) > len(filled):
        rewrites = defaultdict[str, deque[str]](deque)
        for text, _, rewrite in (line.partition("\t") for line in filled):
            rewrites[join_key(text)].append(rewrite.strip())
        return [own.popleft() if (own := rewrites[join_key(text)]) else "" for text in texts]
    if path == source:
        raise InputError(f"{path} needs a text, a tab and its rewrite on each line, or a test file beside it")
    if len(filled) != len(texts):
        raise InputError(f"{path} has {len(filled)} lines, and {source.name} has {len(texts)}; they must go together")
    return [line.strip() for line in filled]


def are_columns(parts: Sequence[Part], reading: Reading) -> bool:
    """Whether the endings name a table's columns and not labels, as in train.src and train.tgt."""
    header, columns = [str(part.label) for part in parts], reading.columns
    has_text_and_label = columns.matches("text", header) and columns.matches("label", header)
    is_table = columns.pair(header) or has_text_and_label or columns.words(header) is not None
    return bool(is_table) and all(part.label and part.path.is_file() for part in parts)


def side_by_side(parts: Sequence[Part], reading: Reading, name: object) -> Iterator[Cells]:
    header = [str(part.label) for part in parts]
    layout, is_tagged = cells.layout_of(header, reading, name), reading.columns.words(header) is not None
    reading.notes.format = "a file for each column"
    for number, row in enumerate(
        itertools.zip_longest(*(files.lines(part.path, reading.encoding) for part in parts)), 1
    ):
        if not any(map(str.strip, filter(None, row))):
            yield Cells(f"line {number}", None)
        elif None in row:
            raise InputError(f"{parts[row.index(None)].path} ends before line {number}, but the file beside it goes on")
        else:
            yield layout.cells(f"line {number}", [line.split() for line in row] if is_tagged else row)
