"""Writes a style model into its run folder, and opens it again. Each system stores its own state."""

from collections.abc import Sequence

from etils import epath

from dam_jax.data import domains, sampling
from dam_jax.runs import manifest, upgrade
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings, from_record

KIND = "style"
_SOURCE_TEXTS = 3000  # in all


def sample_sources(sources: Sequence[Sequence[domains.Row]]) -> dict[str, list[str]]:
    """A run keeps some of its sources' sentences, so that the domain judge can be trained without the corpora."""
    samples = {}
    for rows in sources:
        drawn = sampling.draw_shots(rows, _SOURCE_TEXTS // len(sources), seed=0)
        samples[domains.fingerprint(rows)] = [rows[number].text for number in drawn]
    return samples


def describe(folder: epath.PathLike) -> tuple[manifest.Run, Settings]:
    """A finished run's record and settings, without reading its weights."""
    record = manifest.read_finished(epath.Path(folder), KIND)
    return record, from_record(upgrade.upgrade(record).settings, folder)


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
    record, settings = describe(folder)
    with manifest.opening(folder, record):
        return StyleModel(record.labels, settings, settings.picked.files.load(folder))
