"""Writes a style model into its run folder, and opens it again. Each system stores its own state."""

import json
from collections.abc import Sequence

from etils import epath

from dam_jax.data import domains, sampling, stored
from dam_jax.style import settings as flat_settings
from dam_jax.style.model import ModelSpec, StyleModel
from dam_jax.training import runs

KIND = "style"
_SOURCES_FILE = "sources.json"
_SOURCE_TEXTS = 3000  # in all


def sample_sources(sources: Sequence[Sequence[domains.Row]]) -> dict[str, list[str]]:
    """A run keeps some of its sources' sentences, so that the domain judge can be trained without the corpora."""
    samples = {}
    for rows in sources:
        drawn = sampling.draw_shots(rows, _SOURCE_TEXTS // len(sources), seed=0)
        samples[domains.fingerprint(rows)] = [rows[number].text for number in drawn]
    return samples


def save(model: StyleModel, folder: epath.Path) -> None:
    model.system.save(model.state, folder)
    if model.source_texts:
        (folder / _SOURCES_FILE).write_text(json.dumps(model.source_texts))


def describe(folder: epath.PathLike) -> tuple[runs.Run, ModelSpec]:
    """A finished run's record, labels and settings, without reading its weights."""
    record = runs.read_finished(epath.Path(folder), KIND)
    return record, ModelSpec(record.labels, flat_settings.from_record(record.settings, folder))


def load(run: epath.PathLike) -> StyleModel:
    """Opens a finished run. It needs no network, and runs no code from the folder.

    Args:
        run: The folder that `train` or `adapt` wrote.

    Returns:
        The model, for `transfer`.

    Raises:
        InputError: If the folder is not a finished style run, or is damaged.

    >>> load(style_run).labels
    ['down', 'up']
    """
    folder = epath.Path(run)
    record, spec = describe(folder)
    sources_file = folder / _SOURCES_FILE
    with runs.opening(folder, record):
        state = spec.system.load(folder)
        source_texts = stored.validated(sources_file, dict[str, list[str]]) if sources_file.exists() else {}
    return spec.with_state(state).with_source_texts(source_texts)
