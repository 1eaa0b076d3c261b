"""Picks a row's text, label and references from its named columns, whichever format it came in."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dam_jax.data.rows import headers
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

_REFERENCES = re.compile(r"references|(?:reference|ref)s?[ _.]?\d+")  # a list in one column, or one in each
_TO = "to"


class Cells(NamedTuple):
    """One row's raw values, by role, before validation."""

    place: str  # such as "line 7"
    text: Any  # or a list of words
    label: Any = None  # or a tag for each of those words, or spans of the text
    references: Any = None
    to: Any = None  # the label of the references
    is_tokenized: bool = False  # whether the text must be a list
    word_places: Sequence[str] = ()  # each word's line, in CoNLL
    fields: dict[str, Any] | None = None  # the whole row, with `keeps_fields`
    utf16_offsets: bool = False  # whether the exporting tool counts UTF-16 units, not code points
    is_guessed_pair: bool = False  # whether only the columns' names suggest that the row is a pair


class Layout(NamedTuple):
    """The index of the column that has each role."""

    text: int
    label: int | None = None
    references: Sequence[int] = ()
    to: int | None = None
    pair_labels: tuple[str | None, str | None] = (None, None)  # the label and `to`, where they have no column
    is_tokenized: bool = False
    field_names: Sequence[str] = ()  # all the columns' names, with `keeps_fields`
    is_guessed_pair: bool = False

    @property
    def columns(self) -> list[int]:
        used = (self.text, self.label, *self.references, self.to)
        return list(dict.fromkeys(column for column in used if column is not None))

    def cells(self, place: str, row: Sequence[Any]) -> Cells:
        """Picks a row's cells. Those that a short row lacks are None."""

        def cell(column: int | None, otherwise: str | None = None) -> Any:
            return otherwise if column is None else row[column] if column < len(row) else None

        source_label, target_label = self.pair_labels
        references = [cell(column) for column in self.references]
        listed = references[0] if len(references) == 1 else list(filter(None, references))
        label, to = cell(self.label, source_label), cell(self.to, target_label)
        fields = {name: cell(column) for column, name in enumerate(self.field_names)}
        found = Cells(place, cell(self.text), label, listed, to, self.is_tokenized, fields=fields or None)
        return found._replace(is_guessed_pair=True) if self.is_guessed_pair else found


def layout_of(header: Sequence[str], context: Reading, place: object) -> Layout:
    layout = _layout(header, context, place)
    roles: dict[str, Sequence[int | None]]
    roles = {"text": [layout.text], "label": [layout.label], "references": layout.references, "to": [layout.to]}
    for role, columns in roles.items():
        if names := [header[column] for column in columns if column is not None]:
            context.notes.columns.setdefault(role, ", ".join(names))
    if unread := [name for column, name in enumerate(header) if name and column not in layout.columns]:
        context.notes.columns.setdefault("not read", ", ".join(unread))
    return layout._replace(field_names=distinct_names(header)) if context.keeps_fields else layout


def distinct_names(header: Sequence[str]) -> list[str]:
    """Makes the names unique, by appending its number to a column that is unnamed or repeats a name."""
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        while not name or name in names:
            name = f"{name or 'column'} {number}"
        names[name] = None
    return list(names)


def _layout(header: Sequence[str], context: Reading, place: object) -> Layout:
    columns, labelled = context.columns, context.labelled
    if (words := columns.words(header)) is not None:
        return Layout(words, columns.find("tags", header, place) if labelled else None, is_tokenized=not columns.text)
    if columns.has_one_word_per_row(header):
        raise InputError(
            f"{place}: has a word on each row; save the words and tags as CoNLL, with an empty line after each sentence"
        )
    names = [name.strip().lower() for name in header]
    references = [column for column, name in enumerate(names) if _REFERENCES.fullmatch(name)]
    to = names.index(_TO) if _TO in names else None
    if (pair := columns.pair(header)) is None:
        text = columns.find("text", header, place)
        if names[text] != "text" and (named := columns.named_pair(header)):
            raise InputError(
                f"{place}: both {header[named[0]]!r} and {header[text]!r} could be the text; "
                "choose with --text-column, and for pairs name the rewrites with --target-column"
            )
        if columns.target:
            columns.find("target", header, place)  # raises the error that says why the target was not found
        if not labelled:
            return Layout(text, None, references)
        return Layout(text, columns.find("label", header, place), references, to if references else None)
    source, target = pair
    if not labelled:
        return Layout(source, is_guessed_pair=not columns.target)
    # Unless two more columns give each row's own, the labels are the names of these two.
    # Columns that were chosen by number may have no header.
    labels = ("source", "target") if columns.numbers("target") else (names[source], names[target])
    others = ["" if column in pair else name for column, name in enumerate(header)]
    label = None if to is None else columns.find("label", others, place)
    return Layout(source, label, [target], to, labels, is_guessed_pair=not columns.target)


class DictReader:
    """Picks the cells from dictionaries. It caches the layout, since most rows have the same keys."""

    def __init__(self, context: Reading, name: object) -> None:
        self._context, self._name = context, name
        self._layouts: dict[tuple[Any, ...], Layout] = {}

    def has_text_column(self, fields: Mapping[Any, Any]) -> bool:
        return headers.has_text_column(list(map(str, fields)), self._context.columns)

    def cells(self, place: str, fields: Mapping[Any, Any]) -> Cells:
        if (keys := tuple(fields)) not in self._layouts:
            self._layouts[keys] = layout_of(list(map(str, keys)), self._context, f"{self._name}, {place}")
        return self._layouts[keys].cells(place, list(fields.values()))


def named(cell: Any, names: Sequence[str], context: Reading) -> Any:
    """Converts class indices to their names. An index that the user renames is left alone, and -1 becomes None."""
    if isinstance(cell, list):
        return [named(each, names, context) for each in cell]
    if not (names and isinstance(cell, int)) or str(cell) in context.columns.renamed:
        return cell
    return names[cell] if 0 <= cell < len(names) else None
