"""Which rows of a domain a run is scored on: never those that it has learned from."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from dam_jax.data import corpora, domains, held_out, sampling
from dam_jax.data.corpora import Corpus, Data
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from dam_jax.runs import manifest, training_text
from dam_jax.style import run_folder

_log = logging.getLogger(__name__)


class UnseenRows(NamedTuple):
    split: str
    rewritten: list[Row]  # all of the split's rows, so that the outputs line up with its file
    is_scored: list[bool]
    training: list[Row]  # for the judges to learn from
    is_held_out: bool = False  # whether they are part of a file that the run was trained from

    @property
    def scored(self) -> list[Row]:
        return list(itertools.compress(self.rewritten, self.is_scored))


def read(corpus: Corpus, split: str, limit: int | None) -> tuple[list[Row], list[Row]]:
    """The split's rows, and the domain's training rows if those are others."""
    if limit is not None and limit < 1:
        raise InputError(f"limit must be 1 or more; got {limit}")
    rows = domains.read_split(corpus, split)
    has_other_rows = split != "train" and not corpus.is_one_file and corpora.find_split(corpus, "train")
    return rows, domains.read_split(corpus, "train") if has_other_rows else []


def rows_for(run: epath.PathLike, target: Data, split: str, limit: int | None) -> UnseenRows:
    folder, corpus = epath.Path(run), corpora.at(target)
    record, settings = run_folder.describe(folder)
    if "sources" not in record.data:
        raise InputError(f"{folder} is damaged: its run.json does not say what it was trained on")
    rows, training = read(corpus, split, limit)
    if split == "train":
        return UnseenRows(split, rows[:limit], [True] * len(rows[:limit]), training)

    kept, held = domains.divide(rows, settings.held_out_share) if corpus.is_one_file else (rows, [])
    if is_held_out := bool(held) and _is_recorded(record, kept):
        rows, training = held, kept
    if (keys := training_text.row_keys(folder)) is None:
        keys = domains.keys([*learned_from(record, rows), *learned_from(record, training)])
        keys |= held_out.keys(itertools.chain(*training_text.sources(folder).values()))
        _log.warning(
            "warning: the run keeps no keys of its rows, so it knows them only in the very files it trained on"
        )
    is_scored = [held_out.key(row.text) not in keys for row in rows]
    if not any(is_scored):
        raise InputError(f"the run trained on every row of {corpus} that it would be scored on; give it other rows")
    if corpus.is_one_file and not is_held_out and 2 * sum(is_scored) <= len(rows):  # an edited training file
        training = [row for row, scored in zip(rows, is_scored) if not scored]
        rows = list(itertools.compress(rows, is_scored))
        is_scored, is_held_out = [True] * len(rows), True
    end = [place for place, scored in enumerate(is_scored, 1) if scored][:limit][-1] if limit else len(rows)
    return UnseenRows(split, rows[:end], is_scored[:end], training, is_held_out)


def _is_recorded(record: manifest.Run, rows: Sequence[Row]) -> bool:
    return domains.fingerprint(rows) in (*record.data["sources"], (record.data.get("target") or {}).get("rows"))


def learned_from(record: manifest.Run, rows: Sequence[Row]) -> list[Row]:
    """Those of `rows` that the run trained on: all of a source's, the shots of its target, and otherwise none."""
    fingerprint, target = domains.fingerprint(rows), record.data.get("target") or {}
    if fingerprint in record.data["sources"]:
        return list(rows)
    shots = target["shots"] if target.get("rows") == fingerprint else 0
    return [rows[number] for number in sampling.draw_shots(rows, shots, record.seed)] if shots else []
