"""A style domain's labelled sentences, and parallel pairs of a sentence and its rewrite."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dam_jax.data import corpora, documents, held_out
from dam_jax.data.rows.reading import Notes
from dam_jax.data.text import sentences, words
from dam_jax.errors import InputError


class Row(NamedTuple):
    text: str
    label: str
    references: tuple[str, ...] = ()


class Pair(Row):
    """A row whose references are rewrites to train on. Like every row, it unpacks as a tuple of three."""

    to: str  # the label of the references

    @classmethod
    def of(cls, text: str, label: str, references: tuple[str, ...], to: str) -> "Pair":
        pair = cls(text, label, references)
        pair.to = to
        return pair


class Sentence(Row):
    """A row that is one sentence of a longer review."""

    review: str

    @classmethod
    def of(cls, text: str, label: str, review: str) -> "Sentence":
        sentence = cls(text, label)
        sentence.review = review
        return sentence


def as_written(rows: Sequence[Row]) -> list[str]:
    """Returns one text for each original document, so that the privacy rules count each document once.

    A document is a whole review, or a text together with all the rewrites that any row gives it.
    """
    rewrites = defaultdict[str, dict[str, None]](dict)
    for row in rows:
        if isinstance(row, Pair):
            rewrites[row.text].update(dict.fromkeys(row.references))
    reviews = {id(row.review): row.review for row in rows if isinstance(row, Sentence)}
    others = (row.text for row in rows if not isinstance(row, Sentence))
    return [*reviews.values(), *("\n".join([text, *rewrites.get(text, ())]) for text in others)]


def divide(rows: Sequence[Row], share: float) -> tuple[list[Row], list[Row]]:
    """Splits the rows with `held_out.divide`. The sentences of one review fall on the same side."""
    texts = (row.review if isinstance(row, Sentence) else row.text for row in rows)
    labels = ({row.label, f"to {row.to}"} if isinstance(row, Pair) else {row.label} for row in rows)
    return held_out.divide(rows, texts, labels, share)


def keys(rows: Sequence[Row]) -> set[int]:
    """Returns the hash of every text that a model sees when it trains on these rows."""
    return held_out.keys(
        text for row in rows for text in (row.text, *(row.references if isinstance(row, Pair) else ()))
    )


def sides(rows: Sequence[Row]) -> list[Row]:
    """Replaces each pair with two labelled rows: its text, and its first rewrite."""
    found = []
    for row in rows:
        found += [Row(row.text, row.label), Row(row.references[0], row.to)] if isinstance(row, Pair) else [row]
    return found


def read_split(domain: corpora.Data, split: str, notes: Notes | None = None) -> list[Row]:
    """Reads a split's labelled rows, and records in `notes` how they were read."""
    found = corpora.need_split(domain, split)
    has_whole_reviews, rows = found.corpus.sentences or found.corpus.dataset, list[Row]()
    for text, label, entities, references, to in documents.stream(found, labelled=True, notes=notes):
        if label is None:
            has = "tags its words" if entities else f"has no label for {text[:40]!r}"
            raise InputError(f"{found} {has}, but a style domain needs a label for each sentence")
        if to is not None and not (text and references):
            raise InputError(f"{found}: the pair with {(text or references[0])[:40]!r} has an empty side")
        if to is not None:
            rows.append(Pair.of(text, label, references, to))
        elif has_whole_reviews:
            rows += [Sentence.of(sentence, label, text) for sentence in sentences_with_words(text)]
        else:
            rows.append(Row(text, label, references))
    if not rows:
        raise InputError(f"{found} has no rows")
    return rows


def sentences_with_words(review: str) -> list[str]:
    return [sentence for sentence in sentences.split(review) if any(map(words.is_lexical, words.keys(sentence)))]


def one_per_row(lines: Sequence[str], rows: int, name: object, limited: bool = False) -> list[str]:
    """Checks that a system's outputs have one line for each row. Extra lines must be blank, unless `limited`."""
    if len(lines) < rows or (not limited and any(map(str.strip, lines[rows:]))):
        raise InputError(f"{name}: {len(lines)} lines for {rows} rows; there must be one for each, in order")
    return list(lines[:rows])


def labels_of(rows: Sequence[Row]) -> list[str]:
    return sorted({row.label for row in rows} | {row.to for row in rows if isinstance(row, Pair)})


def fingerprint(rows: Sequence[Row]) -> str:
    return documents.hashed((*row, row.to) if isinstance(row, Pair) else (row.text, row.label) for row in rows)
