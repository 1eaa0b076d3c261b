"""Which of a client's rows train, which are sketched and which are scored."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import corpora, documents, inspection
from dam_jax.data.checking import Document
from dam_jax.data.corpora import Clients, Split
from dam_jax.data.readers.reading import Notes
from dam_jax.errors import InputError
from dam_jax.kyc import tasks

_RESERVED_SHARE = 0.1  # of a client's rows, for the heads, where it has no dev split


class DividedRows(NamedTuple):
    """A training client's rows."""

    main: list[Document]  # what the trunk trains on, if it trains, and what sketches count
    for_heads: list[Document]  # if empty, the heads learn from `main` too
    how_read: str = ""  # in one line


def read(split: Split, task_name: str, notes: Notes | None = None) -> list[Document]:
    task = tasks.find(task_name)
    rows = list(documents.stream(split, labelled=task.reads_labels, notes=notes))
    if not all(map(task.has_answer, rows)):
        raise InputError(f"{split} has nothing for {task_name} to learn from or be scored on; it needs {task.needs}")
    usable = list(filter(task.is_usable, rows))
    if not usable:
        raise InputError(f"{split} has no text")
    return usable


def shuffled(rows: Sequence[Document], seed: int = 0) -> list[Document]:
    return [rows[number] for number in np.random.default_rng(seed).permutation(len(rows))]


def for_training(
    clients: Clients, task_name: str, hold_out: Collection[str], most: int | None, frozen: bool, frozen_rows: int | None
) -> dict[str, DividedRows]:
    """The trunk reads the `most` rows of each client. Their choice follows no seed, so all seeds share features."""
    found = corpora.clients_in(clients)
    if unknown := sorted(set(hold_out) - set(found)):
        raise InputError(f"cannot hold out {unknown[0]}: there is no such client")
    splits = {name: corpora.find_split(client, "train") for name, client in found.items() if name not in hold_out}
    training = {name: split for name, split in splits.items() if split}
    if not training:
        raise InputError("there is no client to train on: each is held out, or has no train file")
    if most is None and frozen and frozen_rows:
        most = max(2, frozen_rows // len(training))
    divided = {}
    for name, split in training.items():
        notes = Notes()
        rows = shuffled(read(split, task_name, notes))
        own = _for_a_frozen_trunk(rows, most) if frozen else _for_a_trained_trunk(rows, split, task_name, most)
        divided[name] = own._replace(how_read=inspection.short_form(name, inspection.summary(split, rows, notes)))
    return divided


def _for_a_frozen_trunk(rows: list[Document], most: int | None) -> DividedRows:
    """Counting is cheap, so the rows that the trunk does not read can serve the sketches."""
    if most and len(rows) >= 2 * most:
        return DividedRows(main=rows[most:], for_heads=rows[:most])
    return DividedRows(main=rows[:most], for_heads=[])


def _for_a_trained_trunk(rows: list[Document], train: Split, task_name: str, most: int | None) -> DividedRows:
    """A trunk knows its own training rows too well for the heads to learn from them."""
    if not train.corpus.is_one_file and (dev := corpora.find_split(train.corpus, "dev")):
        return DividedRows(main=rows[:most], for_heads=shuffled(read(dev, task_name))[:most])
    reserved = max(1, round(_RESERVED_SHARE * len(rows[:most])))
    return DividedRows(main=rows[reserved:most] or rows, for_heads=rows[:reserved])


def for_scoring(
    split: Split, task_name: str, seed: int, labelled: bool = False
) -> tuple[list[Document], list[Document]]:
    """Rows to sketch, and the rows of `split` to score, shuffled. With no train file, those of `split` are halved."""
    rows, train = shuffled(read(split, task_name), seed), corpora.find_split(split.corpus, "train")
    if train is None or split.corpus.is_one_file:
        return rows[: len(rows) // 2], rows[len(rows) // 2 :]
    sketched = read(train, task_name) if labelled else list(documents.stream(train))
    return sketched, rows
