"""Identifies the rows that a run was trained on, so that none of them is scored."""

import logging

from dam_jax.data import corpora, documents, held_out
from dam_jax.data.corpora import Corpus
from dam_jax.errors import InputError
from dam_jax.kyc import clients
from dam_jax.kyc.model import KycModel
from dam_jax.runs import training_text, upgrade

_log = logging.getLogger(__name__)


def trained_keys(model: KycModel, given: dict[str, Corpus]) -> set[int]:
    """The hashes of the run's training rows. If the run has lost them, they are recomputed from the `given` clients."""
    if model.origin is None:
        return set()
    if (keys := training_text.row_keys(model.origin.folder)) is not None:
        return keys
    _log.warning("warning: the run has no row_keys.bin, so it recognises its training rows only in the same files")
    return {key for name, client in given.items() for key in _recognised(model, name, client)}


def _recognised(model: KycModel, name: str, client: Corpus) -> set[int]:
    """The client's training rows' hashes, if dividing its rows as training did gives a fingerprint in the record."""
    assert model.origin is not None
    record, settings = model.origin.record, model.settings
    if not corpora.find_split(client, "train"):
        return set()
    is_frozen = not (settings.fine_tune or "parent" in record.data)
    row_limit = upgrade.upgrade(record).former_defaults.get("rows_per_client", settings.rows_per_client)
    row_limit = clients.max_rows(row_limit, is_frozen, model.task_definition.frozen_rows, len(model.clients))
    try:
        rows = clients.divided(name, client, model.task, row_limit, is_frozen, settings.held_out_share or 0)
    except InputError:  # a train file that serves only the sketch needs no labels
        return set()
    is_known = documents.fingerprint(rows.every) in record.data["clients"].values()
    return held_out.keys(row.text for row in rows.every) if is_known else set()
