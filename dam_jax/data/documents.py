"""A client's documents: JSON Lines, CoNLL, or plain text with one to a line."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dam_jax.data import files
from dam_jax.errors import InputError


class Entity(NamedTuple):
    start: int  # in code points
    end: int
    label: str


class Document(NamedTuple):
    text: str
    label: str | None = None
    entities: tuple[Entity, ...] | None = None


def _json_lines(path: Path, labelled: bool) -> Iterator[Document]:
    for place, fields in files.records(path):
        yield Document(fields["text"], files.label_in(place, fields) if labelled else None)


def _plain(path: Path, labelled: bool) -> Iterator[Document]:
    return (Document(line) for _, line in files.lines(path) if line.strip())


def _conll(path: Path, labelled: bool) -> Iterator[Document]:
    """The first column has the words, which are joined by spaces, and the last their tags."""
    rows = ((number, line.split()) for number, line in files.lines(path))
    for is_sentence, sentence in itertools.groupby(rows, lambda row: bool(row[1]) and row[1][0] != "-DOCSTART-"):
        if is_sentence:
            numbered = list(sentence)
            words = [cells[0] for _, cells in numbered]
            tags = [_tag(cells, path, number) for number, cells in numbered] if labelled else []
            starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
            spans = [(start, start + len(word)) for start, word in zip(starts, words)]
            found = [Entity(spans[first][0], spans[last][1], label) for first, last, label in chunks(tags)]
            yield Document(" ".join(words), entities=tuple(found))


def _tag(cells: Sequence[str], path: Path, number: int) -> str:
    tag = cells[-1]
    if len(cells) < 2 or not (tag == "O" or (tag[:2] in ("B-", "I-", "E-", "S-") and tag[2:])):
        raise InputError(f"{path}, line {number}: needs a word and then a tag such as O, B-PER or I-PER")
    return tag


def chunks(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Each entity's first word, last word and label, from BIO, IOB1 or BIOES tags."""
    found: list[tuple[int, int, str]] = []
    for i, (before, tag) in enumerate(itertools.pairwise(["O", *tags])):
        if tag[0] in "IE" and before[0] in "BI" and before[2:] == tag[2:]:
            found[-1] = (found[-1][0], i, tag[2:])
        elif tag != "O":
            found.append((i, i, tag[2:]))
    return found


_READERS: dict[str, Callable[[Path, bool], Iterator[Document]]] = {
    ".jsonl": _json_lines,
    ".conll": _conll,
    ".txt": _plain,
}
SUFFIXES = tuple(_READERS)


def stream(path: Path, labelled: bool = False) -> Iterator[Document]:
    """Without `labelled`, labels and tags are neither needed nor read."""
    suffix = files.suffix_of(path) or ".txt"
    if suffix not in _READERS:
        raise InputError(f"{path}: cannot read {suffix} files; use {', '.join(SUFFIXES)}, gzipped or not")
    return _READERS[suffix](path, labelled)


def clients_in(folder: Path) -> dict[str, Path]:
    """By name: each folder with a train or test file."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    inside = [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    found = {path.name: path for path in inside if find_split(path, "train") or find_split(path, "test")}
    if not found:
        raise InputError(f"{folder} has no client: a folder with a train or test file ({', '.join(SUFFIXES)})")
    return found


def find_split(client: Path, split: str) -> Path | None:
    return files.find_split(client, split, SUFFIXES)


def fingerprint(documents: Sequence[Document]) -> str:
    return hashlib.sha256(json.dumps(documents).encode()).hexdigest()[:16]
