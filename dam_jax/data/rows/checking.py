"""Validates a row's cells and turns them into a document. An error gives the row's place and the cause."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dam_jax.data.disk import files
from dam_jax.data.rows import spans, tags
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.data.rows.tags import Entity, TagError
from dam_jax.errors import InputError


class Document(NamedTuple):
    text: str
    label: str | None = None
    entities: tuple[Entity, ...] | None = None
    references: tuple[str, ...] = ()
    to: str | None = None  # the references' label, in a pair


def label_key(label: str) -> str:
    """Normalises case, character width and final punctuation, to detect two spellings of one label."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".,;: ") or label


class _RowError(ValueError):
    pass


class _GuessedPairs:
    """Detects columns that are only named like a pair.

    `source` may be where a text came from, and `target` its class. Such a column repeats a few short values.
    """

    _MAX_CLASSES, _MAX_WORDS = 20, 2

    def __init__(self) -> None:
        self._rows, self._sides = 0, (set[str](), set[str]())

    def add(self, document: Document) -> None:
        self._rows += 1
        for side, values in zip(self._sides, ([document.text], document.references)):
            side.update(values if len(side) <= 4 * self._MAX_CLASSES else ())

    def label_in_place_of_text(self, has_other_columns: bool) -> str | None:
        sources, targets = self._sides
        if targets and all(each.lstrip("+-").replace(".", "", 1).isdecimal() for each in targets):
            return min(targets)
        for side, other in ((sources, targets), (targets, sources)):
            is_few = 0 < len(side) <= min(self._MAX_CLASSES, self._rows // 2)
            is_short = all(len(each.split()) <= self._MAX_WORDS for each in side)
            has_rival = has_other_columns and (bool(targets) or all(" " not in each for each in side))
            if is_few and is_short and (has_rival or len(other) > 2 * len(side)):
                return min(side)
        return None


class RowChecker:
    """Validates the rows of one split, in which each label and tag must always be spelled the same way."""

    def __init__(self, context: Reading) -> None:
        self._context, self._tags = context, tags.TagReader(context.columns)
        self._spellings: dict[str, str] = {}
        self._accents: dict[str, str] = {}  # from a label's NFC form to its first spelling
        self._pairs = _GuessedPairs()
        self._has_labels: bool | None = None  # False for entities, and None until a row has either

    def documents(self, rows: Iterable[Cells], name: object) -> Iterator[Document]:
        """Yields the documents of the non-empty rows.

        An empty list of annotations means no entities in a tagging corpus, but an unlabelled row in a classification
        corpus. Such rows are held back until another row shows which kind this is.
        """
        pending: list[Document] = []
        for row in rows:
            if (document := self.document(row, name)) is None:
                self._context.notes.skipped["empty rows"] += 1
                continue
            is_unanswered = row.label == [] and not isinstance(row.text, list)
            if self._has_labels is None and not is_unanswered:
                self._has_labels = document.label is not None
            pending += [document] * is_unanswered
            if self._has_labels is not None:
                self._context.notes.skipped["rows that nobody labelled"] += len(pending) * self._has_labels
                yield from [] if self._has_labels else pending
                yield from [] if is_unanswered else [document]
                pending = []
        yield from pending

    def document(self, row: Cells, name: object) -> Document | None:
        """Returns None for an empty row."""
        try:
            document = self._tokenized(row) if isinstance(row.text, list) else self._untokenized(row)
        except TagError as error:
            place = row.word_places[error.word] if row.word_places else row.place
            raise InputError(f"{name}, {place}: {error}") from None
        except _RowError as error:
            raise InputError(f"{name}, {row.place}: {error}") from None
        if document and row.is_guessed_pair:
            self._pairs.add(document)
        return document

    def finish(self, name: object) -> None:
        try:
            self._tags.require_entities()
        except TagError as error:
            raise InputError(f"{name}: {error}") from None
        if example := self._pairs.label_in_place_of_text("not read" in self._context.notes.columns):
            raise InputError(
                f"{name}: its columns are named as pairs are, but hold labels such as {example!r}; "
                "name them with --text-column, and with --label-column or --target-column"
            )

    def _tokenized(self, row: Cells) -> Document | None:
        """The document's text is the words joined by spaces."""
        words, labelled = row.text, self._context.labelled
        if not all(isinstance(word, str) for word in words) or (labelled and not isinstance(row.label, list)):
            raise _RowError("needs a list of words, and for each a tag such as O or B-PER")
        entities = self._tags.entities(words, row.label) if labelled else ()
        text = " ".join(filter(str.strip, words))
        return self._checked(Document(text, entities=entities)) if text else None

    def _untokenized(self, row: Cells) -> Document | None:
        if row.is_tokenized and row.text is not None:
            raise _RowError("needs a list of words, as JSON and Parquet can hold; to read a text, see --text-column")
        text = "" if row.text is None else str(row.text) if isinstance(row.text, int | float) else row.text
        if not isinstance(text, str):
            raise _RowError('needs a string as its "text"')
        if isinstance(row.label, list) and all(map(spans.is_span, row.label)):
            entities = spans.entities(text, row.label, self._context.columns, row.utf16_offsets)
            return self._checked(Document(text.strip(), entities=entities)) if text.strip() else None
        text, label, wanted = text.strip(), self._label(row.label), self._label(row.to)
        if not text and label is None:
            return None
        if self._context.labelled and label is None:
            raise _RowError('needs a name or a number as its "label"')
        references = [row.references] if row.references and isinstance(row.references, str) else row.references or []
        if not isinstance(references, list) or not all(isinstance(each, str) for each in references):
            raise _RowError('"references" must be a list of strings')
        if wanted is not None:
            references = [each.strip() for each in references if each.strip()]
            if not (text or references):
                return None
        return self._checked(Document(text, label, None, tuple(references), wanted))

    def _label(self, cell: Any) -> str | None:
        if isinstance(cell, dict):  # spaCy's "cats", with a score for each label
            cell = [label for label, score in cell.items() if isinstance(score, int | float) and score >= 0.5]
        if isinstance(cell, list) and len(cell) > 1:
            raise _RowError(f"has the labels {cell[0]!r:.40} and {cell[1]!r:.40}; a text can have only one")
        label = self._context.columns.label_of(cell[0] if cell and isinstance(cell, list) else cell)  # doccano lists it
        return label and self._accents.setdefault(unicodedata.normalize("NFC", label), label)

    def _checked(self, document: Document) -> Document:
        labels = [*filter(None, (document.label, document.to)), *(entity.label for entity in document.entities or ())]
        if not all(map(files.is_unicode, (document.text, *labels, *document.references))):
            raise _RowError("has half of a surrogate pair, such as \\ud83d; delete it")
        for label in labels:
            if (first := self._spellings.setdefault(label_key(label), label)) != label:
                cause = "differ only in case, width or a last mark"
                raise _RowError(f"the labels {first!r} and {label!r} {cause}; see --rename-label")
        return document
