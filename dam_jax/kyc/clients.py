"""Which of a client's rows train, which are sketched and which are scored."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data import corpora, counting, documents
from dam_jax.data.corpora import Location, Split
from dam_jax.data.documents import Document
from dam_jax.errors import InputError
from dam_jax.kyc.tasks import TASKS

_RESERVE = 0.1
_FROZEN_CLASSIFIER_ROWS = 8000  # in all; encoding them is nearly the whole cost of training


class Rows(NamedTuple):
    """Sketches count `train`. The heads learn from `reserve`, or if that is empty from `train`."""

    train: list[Document]
    reserve: list[Document]


def read(path: Split, task: str) -> list[Document]:
    rows = list(documents.stream(path, labelled=task != "lm"))
    if not all(map(TASKS[task].has_answers, rows)):
        wanted = "a .conll file, with a tag for each word" if task == "ner" else "a label for each text"
        raise InputError(f"{path} has nothing for {task} to learn from or be scored on; it needs {wanted}")
    kept = [row for row in rows if (counting.WORD.search(row.text) if task == "lm" else row.text.strip())]
    if not kept:
        raise InputError(f"{path} has no text")
    return kept


def shuffled(rows: Sequence[Document], seed: int = 0) -> list[Document]:
    return [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]


def for_training(
    folder: Location | Sequence[Location], task: str, hold_out: Collection[str], most: int | None, frozen: bool
) -> dict[str, Rows]:
    """The trunk reads the `most` rows of each client. Their choice follows no seed, so all seeds share features."""
    found = corpora.clients_in(folder)
    if unknown := sorted(set(hold_out) - set(found)):
        raise InputError(f"cannot hold out {unknown[0]}: there is no such client")
    paths = {name: path for name, client in found.items() if (path := corpora.find_split(client, "train"))}
    names = [name for name in paths if name not in hold_out]
    if not names:
        raise InputError("there is no client to train on: each is held out, or has no train file")
    if most is None and frozen and task == "classify":
        most = max(2, _FROZEN_CLASSIFIER_ROWS // len(names))

    def divided(name: str) -> Rows:
        rows = shuffled(read(paths[name], task))
        if frozen:  # counting is cheap, so the rows that are not read can serve the sketches
            return Rows(rows[most:], rows[:most]) if most and len(rows) >= 2 * most else Rows(rows[:most], [])
        # A trunk knows its own training rows too well for the heads to learn from them.
        if not found[name].is_one_file and (dev := corpora.find_split(found[name], "dev")):
            return Rows(rows[:most], shuffled(read(dev, task))[:most])
        count = max(1, round(_RESERVE * len(rows[:most])))
        return Rows(rows[count:most] or rows, rows[:count])

    return {name: divided(name) for name in names}


def for_scoring(path: Split, task: str, seed: int, labelled: bool = False) -> tuple[list[Document], list[Document]]:
    """Rows to sketch, and the rows of `path` to score, shuffled. With no train file, those of `path` are halved."""
    rows, train = shuffled(read(path, task), seed), corpora.find_split(path.corpus, "train")
    if train is None or path.corpus.is_one_file:
        return rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return read(train, task) if labelled else list(documents.stream(train)), rows
