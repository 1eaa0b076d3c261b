"""Which of a client's rows train, which are sketched and which are scored."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dam_jax.data import counting, documents
from dam_jax.data.documents import Document
from dam_jax.errors import InputError
from dam_jax.kyc.tasks import TASKS

_RESERVE = 0.1


class Rows(NamedTuple):
    train: list[Document]
    reserve: list[Document]  # for the heads, where the trunk has learned `train` too well for them to learn from


def read(path: Path, task: str) -> list[Document]:
    rows = list(documents.stream(path, labelled=task != "lm"))
    if not all(map(TASKS[task].has_answers, rows)):
        wanted = "a .conll file" if task == "ner" else 'a .jsonl file with "label"'
        raise InputError(f"{path} has nothing for {task} to learn from or be scored on; it needs {wanted}")
    kept = [row for row in rows if (counting.WORD.search(row.text) if task == "lm" else row.text.strip())]
    if not kept:
        raise InputError(f"{path} has no text")
    return kept


def shuffled(rows: Sequence[Document], seed: int = 0) -> list[Document]:
    return [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]


def for_training(
    folder: Path, task: str, hold_out: Collection[str], most: int | None, reserve: bool
) -> dict[str, Rows]:
    """The choice of rows follows no seed, so that all seeds share their features."""
    found = documents.clients_in(folder)
    if unknown := sorted(set(hold_out) - set(found)):
        raise InputError(f"cannot hold out {unknown[0]}: {folder} has no such client")
    chosen = {}
    for name, client in found.items():
        if name not in hold_out and (path := documents.find_split(client, "train")):
            train, dev = shuffled(read(path, task))[:most], documents.find_split(client, "dev")
            if reserve and dev is None:
                count = max(1, round(_RESERVE * len(train)))
                chosen[name] = Rows(train[count:] or train, train[:count])
            else:
                chosen[name] = Rows(train, shuffled(read(dev, task))[:most] if reserve and dev else [])
    if not chosen:
        raise InputError(f"{folder} has no client to train on: each is held out, or has no train file")
    return chosen


def for_scoring(client: Path, path: Path, task: str, seed: int) -> tuple[list[str], list[Document]]:
    """Texts to sketch, and the rows of `path` to score, shuffled. With no train file, those rows are halved."""
    rows, train = shuffled(read(path, task), seed), documents.find_split(client, "train")
    if train is not None:
        return [row.text for row in documents.stream(train)], rows
    return [row.text for row in rows[: len(rows) // 2]], rows[len(rows) // 2 :]
