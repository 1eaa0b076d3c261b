"""A split's documents, one at a time, whichever format it has. docs/data.md lists the formats."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import catalog, conll, corpora, files, memory, tables
from dam_jax.data.columns import Columns
from dam_jax.data.tables import Cells
from dam_jax.errors import InputError

_TABLES = {"json": tables.json_lines, "csv": tables.delimited, "parquet": tables.parquet}
_TELLING_LINES = 100


class Entity(NamedTuple):
    start: int  # in code points
    end: int
    label: str


class Document(NamedTuple):
    text: str
    label: str | None = None
    entities: tuple[Entity, ...] | None = None
    references: tuple[str, ...] = ()
    to: str | None = None  # the references' label, in a pair


def stream(split: corpora.Split, labelled: bool = False) -> Iterator[Document]:
    """Without `labelled`, labels and tags are neither needed nor read."""
    columns = split.corpus.columns
    if split.rows is not None:
        if memory.is_tagged(split.rows):
            return itertools.starmap(_tagged, memory.sentences(split.rows, split, labelled))
        return _checked(memory.cells(split.rows, split, columns, labelled), split, labelled)
    if (dataset := split.corpus.dataset) is not None:
        if catalog.is_tagged(dataset, split.name):
            return itertools.starmap(_tagged, catalog.sentences(dataset, split.name, columns, labelled))
        return _checked(catalog.cells(dataset, split.name, columns, labelled), split, labelled)
    if split.labels:
        labels = [columns.label_of(label) if labelled else None for label in split.labels]
        return (Document(text, label) for path, label in zip(split.paths, labels) for text in _texts(path))
    (path,) = split.paths
    kind = corpora.format_of(path) or _format_by_content(path, columns, labelled)
    if kind == "conll":
        return itertools.starmap(_tagged, conll.sentences(path, columns, labelled))
    if kind == "text":
        return map(Document, _texts(path))
    return _checked(_TABLES[kind](path, columns, labelled), split, labelled)


def _format_by_content(path: Path, columns: Columns, labelled: bool) -> str:
    """Corpora of every kind are published as .txt."""
    if path.exists() and not path.is_file():  # a pipe can be read only once
        return "json" if labelled else "text"
    head = list(itertools.islice(files.lines(path), _TELLING_LINES))
    if "".join(head).lstrip().replace(" ", "").startswith('{"'):
        return "json"
    return "conll" if conll.looks_like(head) else "csv" if labelled or columns.text else "text"


def _texts(path: Path) -> Iterator[str]:
    return filter(None, map(str.strip, files.lines(path)))


def _tagged(words: Sequence[str], tags: Sequence[str]) -> Document:
    """The words are joined by spaces."""
    starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
    found = [Entity(starts[first], starts[last + 1] - 1, label) for first, last, label in conll.chunks(tags)]
    return Document(" ".join(words), entities=tuple(found))


def _checked(rows: Iterable[Cells], split: corpora.Split, labelled: bool) -> Iterator[Document]:
    spellings: dict[str, str] = {}

    def refusal(place: str, cause: str) -> InputError:
        return InputError(f"{split}, {place}: {cause}")

    for place, text, cell, references, wanted_cell in rows:
        text = "" if text is None else str(text) if isinstance(text, int | float) else text
        label = split.corpus.columns.label_of(cell)
        if not isinstance(text, str):
            raise refusal(place, 'needs a string as its "text"')
        if not (text := text.strip()) and label is None:
            continue
        if labelled and label is None:
            raise refusal(place, 'needs a name or a number as its "label"')
        references = [references] if references and isinstance(references, str) else references or []
        if not isinstance(references, list) or not all(isinstance(each, str) for each in references):
            raise refusal(place, '"references" must be a list of strings')
        wanted = split.corpus.columns.label_of(wanted_cell)
        if wanted is not None:
            references = [each.strip() for each in references if each.strip()]
            if not (text or references):
                continue
        if not all(map(files.is_unicode, (text, label or "", wanted or "", *references))):
            raise refusal(place, "holds half of a surrogate pair")
        if label is not None and (first := spellings.setdefault(label.casefold(), label)) != label:
            raise refusal(place, f"the labels {first!r} and {label!r} differ only in case; see --rename-label")
        yield Document(text, label and first, None, tuple(references), wanted)


def hashed(rows: Iterable[Any]) -> str:
    """Of the rows as a JSON list, not of the bytes: converting or moving a file does not change it."""
    digest, remaining = hashlib.sha256(b"["), iter(rows)
    for number, chunk in enumerate(iter(lambda: list(itertools.islice(remaining, 4096)), [])):
        digest.update((", " * bool(number) + json.dumps(chunk)[1:-1]).encode())
    digest.update(b"]")
    return digest.hexdigest()[:16]


def fingerprint(documents: Sequence[Document]) -> str:
    return hashed((document.text, document.label, document.entities) for document in documents)
