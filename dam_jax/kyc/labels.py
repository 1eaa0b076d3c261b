"""A run's labels. Clients may spell the same label differently, so their spellings are compared first."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence

from dam_jax.data.rows.checking import Document, label_key
from dam_jax.errors import InputError
from dam_jax.kyc.clients import labels_in
from dam_jax.kyc.tasks.interface import Task

_log = logging.getLogger(__name__)

_RENAME_HINT = "--rename-label OLD=NEW merges two labels"
_MAX_LISTED = 6


def _used_in(rows: Sequence[Document]) -> set[str]:
    return {label for row in rows for label in labels_in(row)}


def _listed(labels: Iterable[str]) -> str:
    every = sorted(labels)
    return ", ".join(map(repr, every[:_MAX_LISTED])) + ", ..." * (len(every) > _MAX_LISTED)


def of_clients(task: Task, rows: Mapping[str, Sequence[Document]]) -> list[str]:
    """The classes of all the clients' `rows` together. Empty for a language model."""
    if task.labels is None:
        return []
    spellings: dict[str, tuple[str, str]] = {}
    for client, client_rows in rows.items():
        for label in sorted(_used_in(client_rows)):
            first, other_client = spellings.setdefault(label_key(label), (label, client))
            if first != label:
                pair = f"{first!r} of {other_client} and {label!r} of {client}"
                raise InputError(f"the labels {pair} differ only in case, width or final punctuation; {_RENAME_HINT}")
    labels = task.labels([row for client_rows in rows.values() for row in client_rows])
    if len(labels) < 2:
        raise InputError(f"the training clients have only the label {labels[0]!r}; there must be at least two")
    return labels


def are_missing(task: Task, rows: Sequence[Document]) -> bool:
    return task.reads_labels and all(row.entities == () for row in rows)


def require_some(task: Task, rows: Mapping[str, Sequence[Document]]) -> None:
    """Refuses a client with no entity. An export of the wrong annotation layer has only O tags."""
    for client, client_rows in rows.items():
        if are_missing(task, client_rows):
            raise InputError(f"{client} has no entity at all; export it again with its tags, or leave it out")


def warn_if_they_differ(rows: Mapping[str, Sequence[Document]]) -> None:
    """Warns if two clients each have a label that the other lacks, since those may be two names for one class."""
    clients = {frozenset(_used_in(client_rows)): client for client, client_rows in reversed(list(rows.items()))}
    for (first, client), (second, other_client) in itertools.combinations(reversed(clients.items()), 2):
        if first - second and second - first:
            _log.warning(
                "warning: of the labels of %s and %s, only the first has %s and only the second %s. "
                "Each is learned as a class of its own; %s",
                *(client, other_client, _listed(first - second), _listed(second - first), _RENAME_HINT),
            )
            return


def unknown(task: Task, known: Sequence[str], client: str, rows: Sequence[Document]) -> list[str]:
    """The labels in a client's rows that the model cannot predict. Logs a warning if there are any."""
    if task.labels is None:
        return []

    def is_known(label: str) -> bool:
        return label in known or f"B-{label}" in known

    missing = sorted(itertools.filterfalse(is_known, _used_in(rows)))
    if missing:
        _log.warning(
            "warning: %s has the labels %s, which the model lacks, so they count as wrong; it has %s, and %s",
            *(client, _listed(missing), _listed(known), _RENAME_HINT),
        )
    return missing
