"""Describes how a corpus is read: in full for `dam data inspect`, and in one line at the start of training."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dam_jax.data import corpora, documents, domains
from dam_jax.data.corpora import Corpus, Split
from dam_jax.data.rows.checking import Document
from dam_jax.data.rows.columns import NoSuchColumn
from dam_jax.data.rows.reading import Notes

_SPLITS = ("train", "dev", "test")
_FIRST_ROWS, _MAX_LISTED, _MAX_TEXT_LENGTH = 3, 8, 100


class Summary(NamedTuple):
    """What was read from one split."""

    files: list[str]
    format: str
    columns: dict[str, str]  # by role
    rows: int
    labels: dict[str, int]  # the number of rows with each label, or of entities in tagged text
    skipped: dict[str, int]
    first_rows: list[Document]
    why_unlabelled: str | None = None


def summary(split: Split, rows: Iterable[Document], notes: Notes) -> Summary:
    """Consumes `rows` before it reads `notes`, since a stream fills those in as it goes."""
    count, labels, first_rows = 0, Counter[str](), list[Document]()
    for row in rows:
        count += 1
        labels.update(entity.label for entity in row.entities or ())
        labels.update([f"{row.label} to {row.to}" if row.to else row.label] if row.label else [])
        first_rows += [row][: _FIRST_ROWS - len(first_rows)]
    files = [str(path) for path in split.paths]
    return Summary(files, notes.format, notes.columns, count, dict(labels.most_common()), +notes.skipped, first_rows)


def of_style_rows(split: Split, rows: Iterable[domains.Row], notes: Notes) -> Summary:
    as_documents = (Document(row.text, row.label, None, row.references, getattr(row, "to", None)) for row in rows)
    return summary(split, as_documents, notes)


def inspect(corpus: Corpus) -> dict[str, dict[str, Summary]]:
    """Returns the summaries by corpus and then by split. A folder of clients has several corpora."""
    is_one = corpora.is_one_corpus(corpus) or corpora.find_split(corpus, "train")
    found = {}
    for each in [corpus] if is_one else corpora.clients_in(corpus).values():
        splits = {name: corpora.find_split(each, name) for name in (_SPLITS[:1] if each.is_one_file else _SPLITS)}
        found[str(each)] = {name: _read(split) for name, split in splits.items() if split}
    return found


def _read(split: Split) -> Summary:
    """Missing labels are no error here, since a sketch or a language model needs none. Any other error is raised."""
    notes = Notes()
    try:
        if split.corpus.sentences:
            return of_style_rows(split, domains.read_split(split.corpus, split.name, notes), notes)
        return summary(split, documents.stream(split, labelled=True, notes=notes), notes)
    except NoSuchColumn as error:
        notes = Notes()
        unlabelled = summary(split, documents.stream(split, notes=notes), notes)
        return unlabelled._replace(why_unlabelled=str(error))


def _format_list(items: Iterable[str]) -> str:
    printable = [_printable(item) for item in items]
    more = [f"and {len(printable) - _MAX_LISTED:,} more"] if len(printable) > _MAX_LISTED else []
    return ", ".join(printable[:_MAX_LISTED] + more)


def _printable(text: str) -> str:
    """Escapes control characters, so that a file's text cannot send commands to the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _format_counts(counts: Mapping[str, int]) -> str:
    return _format_list(f"{name} ({count:,})" for name, count in counts.items())


def _roles(found: Summary) -> list[str]:
    return [f"{role}: {name}" for role, name in found.columns.items()]


def short_form(name: str, found: Summary) -> str:
    parts = [f"{found.rows:,} rows from {found.format}", *map(_printable, _roles(found))]
    parts += [f"labels: {_format_counts(found.labels)}"] if found.labels else []
    parts += [f"skipped: {_format_counts(found.skipped)}"] if found.skipped else []
    return f"{name}: {'; '.join(parts)}"


def long_form(split: str, found: Summary) -> Iterator[str]:
    fields = {
        "files": _format_list(found.files),
        "format": found.format,
        "columns": _printable("; ".join(_roles(found))),
        "labels": _format_counts(found.labels) or _printable(f"none ({found.why_unlabelled or 'no entity'})"),
        "skipped": _format_counts(found.skipped) or "nothing",
    }
    yield f"  {split}: {found.rows:,} rows"
    yield from (f"    {title:9}{value}" for title, value in fields.items() if value)
    titles = itertools.chain(["first"], itertools.repeat(""))
    yield from (f"    {title:9}{_format_row(row)}" for title, row in zip(titles, found.first_rows))


def _format_row(row: Document) -> str:
    def quoted(text: str) -> str:
        return repr(text[:_MAX_TEXT_LENGTH]) + "..." * (len(text) > _MAX_TEXT_LENGTH)

    parts = [quoted(row.text), *([f"({_printable(row.label)})"] if row.label else [])]
    parts += [f"[{_printable(each.label)} {quoted(row.text[each.start : each.end])}]" for each in row.entities or ()]
    return " ".join(parts + [f"-> {quoted(reference)}" for reference in row.references[:1]])


def as_json(found: Summary) -> dict[str, Any]:
    first_rows = [{name: value for name, value in row._asdict().items() if value} for row in found.first_rows]
    return found._asdict() | {"first_rows": first_rows}
