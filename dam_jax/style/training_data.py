"""Reads and checks the source domains and the target's shots, and turns their rows into a model's examples."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from dam_jax.data import corpora, domains, inspection, sampling
from dam_jax.data.corpora import Data
from dam_jax.data.domains import Pair, Row
from dam_jax.data.rows.reading import Notes
from dam_jax.data.text import privacy, words
from dam_jax.errors import InputError
from dam_jax.runs import announcements
from dam_jax.style import pieces
from dam_jax.style.batches import Domain
from dam_jax.style.model import ModelSpec, StyleModel
from dam_jax.style.records import Example

_log = logging.getLogger(__name__)

ShotCount = int | Literal["all"]

_RENAME_HINT = "; --rename-label OLD=NEW makes them agree"
_LABELS_IN_A_MESSAGE = 6


class Source(NamedTuple):
    name: str
    rows: list[Row]
    fingerprint: str
    how_read: str  # in one line


class Shots(NamedTuple):
    """The rows that were drawn from a target."""

    name: str
    rows: list[Row]
    target_fingerprint: str  # of all the rows that they were drawn from
    how_read: str

    def as_record(self) -> dict[str, Any]:
        return {"rows": self.target_fingerprint, "shots": len(self.rows)}


def read_source(domain: Data, held_out_share: float, min_rows: int = 0) -> Source:
    """Reads a domain. From a single file that share is held out, unless fewer than `min_rows` would be left."""
    corpus, notes = corpora.at(domain), Notes()
    rows = domains.read_split(corpus, "train", notes)
    if len(domains.labels_of(rows)) < 2:
        raise InputError(f"{corpus} has only the label {rows[0].label!r}; a domain needs at least two")
    summary = inspection.of_style_rows(corpora.need_split(corpus, "train"), rows, notes)
    how_read = inspection.short_form(str(corpus), summary)
    if corpus.is_one_file:
        kept, held = domains.divide(rows, held_out_share)
        rows, held = (kept, held) if len(kept) >= min_rows else (rows, [])
        how_read += f"; held out for evaluate: {len(held):,}"
    return Source(str(corpus), rows, domains.fingerprint(rows), how_read)


def read_target(domain: Data, held_out_share: float, shots: ShotCount | None) -> Source:
    return read_source(domain, held_out_share, min_rows=shots if isinstance(shots, int) else 0)


def common_labels(sources: Sequence[Source]) -> list[str]:
    """Also refuses a source that is given twice."""
    if len({source.fingerprint for source in sources}) < len(sources):
        raise InputError("two of the source domains hold the same rows; they must differ")
    first, labels = sources[0], domains.labels_of(sources[0].rows)
    for source in sources:
        if (own_labels := domains.labels_of(source.rows)) != labels:
            difference = f"has the labels {_listed(own_labels)}, but {first.name} has {_listed(labels)}"
            raise InputError(f"{source.name} {difference}{_RENAME_HINT}")
    return labels


def draw_shots(target: Source, count: ShotCount, labels: list[str], seed: int) -> Shots:
    if unknown := sorted(set(domains.labels_of(target.rows)) - set(labels)):
        known = f"the run's are {_listed(labels)}{_RENAME_HINT}"
        raise InputError(f"{target.name} has the unknown label {unknown[0]!r}; {known}")
    wanted = len(target.rows) if count == "all" else count
    if not 0 <= wanted <= len(target.rows):
        raise InputError(f"--shots cannot be {wanted}: {target.name} has {len(target.rows)} training rows")
    drawn = [target.rows[number] for number in sampling.draw_shots(target.rows, wanted, seed)]
    return Shots(target.name, drawn, target.fingerprint, target.how_read)


def _listed(labels: Sequence[str]) -> str:
    shown = ", ".join(labels[:_LABELS_IN_A_MESSAGE])
    return shown + ", ..." if len(labels) > _LABELS_IN_A_MESSAGE else shown


def keepable(spec: ModelSpec, rows: Sequence[Row], rule: privacy.Rule) -> set[str] | None:
    """The unigrams and bigrams that are in enough rows to be stored in a run, and "" for the markers' intercept."""

    def features(text: str) -> list[str]:
        keys = words.keys(text)
        return [*keys, *map(" ".join, itertools.pairwise(keys))]

    min_rows = spec.system_settings.least_word_rows
    return {"", *privacy.common_words(domains.as_written(rows), features, min_rows, rule)} if min_rows > 1 else None


def as_examples(spec: ModelSpec, rows: Sequence[Row], kept: set[str] | None = None) -> list[Example]:
    """Turns rows into examples. Unless a system trains on given pairs alone, each side of a pair is a sentence too."""
    number, system = spec.label_number, spec.system

    def pairs_in(row: Row) -> list[Example]:
        """A pair for each reference. A row that is no pair teaches the model to copy its text under its own label."""
        wanted, targets = (row.to, row.references) if isinstance(row, Pair) else (row.label, (row.text,))
        source = Example(words.keys(row.text), number(wanted), (), number(row.label), kept, row.text)
        return [source._replace(target=words.keys(text), target_text=text) for text in targets]

    if system.pairs and not system.pairs.distil:
        return [example for row in rows for example in pairs_in(row)]
    sides = domains.sides(rows)
    sentences = [Example(words.keys(row.text), number(row.label), keepable=kept, text=row.text) for row in sides]
    given = [row for row in rows if isinstance(row, Pair)] if system.pairs else []
    return sentences + [example for row in given for example in pairs_in(row)]


def _as_read_by(model: StyleModel, examples: Sequence[Example]) -> Sequence[Example]:
    if model.text_form.casing is None:
        return examples
    return [
        each._replace(words=words.keys(each.text, cased=True), target=words.keys(each.target_text, cased=True))
        for each in examples
    ]


def _lengths(model: StyleModel, examples: Sequence[Example]) -> list[int]:
    by_words = model.text_form.lengths([example.words for example in examples])
    if not model.system.pairs:
        return by_words
    return list(map(max, by_words, model.text_form.lengths([example.target for example in examples])))


def _fitting(model: StyleModel, examples: Sequence[Example]) -> list[Example]:
    longest = model.buckets[-1]
    return [example for example, length in zip(examples, _lengths(model, examples)) if length <= longest]


def _domain(model: StyleModel, examples: list[Example], number: int) -> Domain:
    labels = [example.label for example in examples]
    return Domain(examples, sampling.Pool.of(_lengths(model, examples), labels, model.buckets), number)


def fitting_domain(model: StyleModel, examples: Sequence[Example], number: int) -> Domain:
    """Drops the examples that exceed the longest bucket. Among distilled pairs, those are just poor drafts."""
    return _domain(model, _fitting(model, examples), number)


def _cut_up(model: StyleModel, example: Example) -> list[Example]:
    """Splits a long example as a line is split for rewriting. Each piece has the whole row's label."""
    if example.target:  # a pair cannot be split, and under distillation the buckets do not grow for it
        raise InputError(f"the pair with {example.text[:40]!r} has over {model.buckets[-1]} tokens; set longer buckets")
    text = " ".join(example.words)
    line = words.split(text, cased=True)
    cut = [[line[at].key for at in piece] for piece in pieces.of(model, text, line)]
    return [example._replace(words=own, text=" ".join(own)) for own in cut]


def usable_domain(model: StyleModel, data: Source | Shots, examples: Sequence[Example], number: int) -> Domain:
    """Cuts up the rows that are too long, and leaves out those that the system would not learn from."""
    longest, examples = model.buckets[-1], _as_read_by(model, examples)
    is_long = [length > longest for length in _lengths(model, examples)]
    cut = [own for each, long in zip(examples, is_long) for own in (_cut_up(model, each) if long else [each])]
    usable = model.system.select(model, _fitting(model, cut) if any(is_long) else cut)
    if lost_labels := {example.label for example in examples} - {example.label for example in usable}:
        raise InputError(
            f"{data.name} has no {model.labels[min(lost_labels)]!r} sentence of words within {longest} tokens; "
            "set longer buckets"
        )
    announcements.announce()
    _log.info("%s", data.how_read)
    were_cut = f", after cutting up {sum(is_long)} rows of over {longest} tokens" * any(is_long)
    _log.info("%s: using %d of %d examples%s", data.name, len(usable), len(cut), were_cut)
    return _domain(model, usable, number)
