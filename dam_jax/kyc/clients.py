"""Which of a client's rows train, which are sketched and which are scored."""

import itertools
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import corpora, documents, held_out, inspection
from dam_jax.data.corpora import Clients, Corpus, Split
from dam_jax.data.rows.checking import Document
from dam_jax.data.rows.reading import Notes
from dam_jax.errors import InputError
from dam_jax.kyc import tasks

_RESERVED_SHARE = 0.1  # of a client's rows, kept for training the heads if it has no dev split


class DividedRows(NamedTuple):
    """A training client's rows."""

    main: list[Document]  # these train the backbone, if it is trained, and are counted in sketches
    for_heads: list[Document]  # if empty, the heads learn from `main` too
    description: str = ""  # one line for the log

    @property
    def every(self) -> list[Document]:
        return self.main + self.for_heads


def read(split: Split, task_name: str, notes: Notes | None = None) -> list[Document]:
    task = tasks.find(task_name)
    rows = list(documents.stream(split, labelled=task.reads_labels, notes=notes))
    if not all(map(task.has_answer, rows)):
        raise InputError(f"{split} has nothing for {task_name} to learn from or be scored on; it needs {task.needs}")
    usable = list(filter(task.is_usable, rows))
    if not usable:
        raise InputError(f"{split} has no text")
    if notes:
        notes.skipped["rows with no word"] += len(rows) - len(usable)
    return usable


def shuffled(rows: Sequence[Document], seed: int = 0) -> list[Document]:
    return [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))]


def for_training(clients: Clients, hold_out: Collection[str]) -> tuple[dict[str, Corpus], list[str]]:
    """The clients to train on, and the names of those that have no train split."""
    found = corpora.clients_in(clients)
    if unknown := sorted(set(hold_out) - set(found)):
        raise InputError(f"cannot hold out {unknown[0]}: there is no such client")
    wanted = {name: client for name, client in found.items() if name not in hold_out}
    training = {name: client for name, client in wanted.items() if corpora.find_split(client, "train")}
    if not training:
        raise InputError("there is no client to train on: each is held out, or has no train file")
    return training, [name for name in wanted if name not in training]


def max_rows(chosen: int | None, frozen: bool, frozen_rows: int | None, clients: int) -> int | None:
    """The most rows of each client to run the backbone on, or None for all."""
    return max(2, frozen_rows // clients) if chosen is None and frozen and frozen_rows else chosen


def divided(
    name: str, client: Corpus, task_name: str, row_limit: int | None, frozen: bool, share: float
) -> DividedRows:
    """Reads a client's training rows, and divides them between the backbone and the heads.

    A client that is a single file first has `share` of its rows held out for evaluation. The subsample of `row_limit`
    rows does not depend on the run's seed, so that runs with different seeds share cached features.
    """
    split, notes = corpora.need_split(client, "train"), Notes()
    rows = read(split, task_name, notes)
    description = inspection.short_form(name, inspection.summary(split, rows, notes))
    if client.is_one_file:
        rows, held = held_out.divide(rows, (row.text for row in rows), map(labels_in, rows), share)
        description += f"; held out for evaluate: {len(held):,}"
    rows = shuffled(rows)
    if row_limit and row_limit < len(rows):
        description += f"; the backbone reads {row_limit:,}"
    if frozen:
        return _for_a_frozen_backbone(rows, row_limit)._replace(description=description)
    return _for_a_trained_backbone(rows, split, task_name, row_limit)._replace(description=description)


def labels_in(row: Document) -> set[str]:
    return {entity.label for entity in row.entities or ()} | ({row.label} if row.label is not None else set())


def _for_a_frozen_backbone(rows: list[Document], row_limit: int | None) -> DividedRows:
    """Counting words is cheap, so rows beyond the limit can still go into the sketches."""
    if row_limit and len(rows) >= 2 * row_limit:
        return DividedRows(main=rows[row_limit:], for_heads=rows[:row_limit])
    return DividedRows(main=rows[:row_limit], for_heads=[])


def _for_a_trained_backbone(rows: list[Document], train: Split, task_name: str, row_limit: int | None) -> DividedRows:
    """A backbone overfits its own training rows, so the heads are trained on others."""
    if not train.corpus.is_one_file and (dev := corpora.find_split(train.corpus, "dev")):
        return DividedRows(main=rows[:row_limit], for_heads=shuffled(read(dev, task_name))[:row_limit])
    reserved = max(1, round(_RESERVED_SHARE * len(rows[:row_limit])))
    return DividedRows(main=rows[reserved:row_limit] or rows, for_heads=rows[:reserved])


class ScoringRows(NamedTuple):
    sketched: list[Document]
    scored: list[Document]  # shuffled
    trained_on: int = 0  # how many rows of the split are not scored because the run trained on them


def for_scoring(
    split: Split, task_name: str, seed: int, labelled: bool = False, trained: Container[int] = ()
) -> ScoringRows:
    """Chooses the rows to sketch and the rows to score. `trained` has the keys of the run's training rows.

    A client's train split is sketched. Without one, the rows that the run trained on are sketched if they are the
    majority, and otherwise a random half is.
    """
    rows, train = shuffled(read(split, task_name), seed), corpora.find_split(split.corpus, "train")
    is_seen = [held_out.key(row.text) in trained for row in rows]
    if train and not split.corpus.is_one_file:
        sketched, first = read(train, task_name) if labelled else list(documents.stream(train)), 0
    elif 2 * sum(is_seen) >= len(rows):
        sketched, first = list(itertools.compress(rows, is_seen)), 0
    else:
        sketched, first = rows[: len(rows) // 2], len(rows) // 2
    scored = [row for row, seen in zip(rows[first:], is_seen[first:]) if not seen]
    return ScoringRows(sketched, scored, len(rows) - first - len(scored))
