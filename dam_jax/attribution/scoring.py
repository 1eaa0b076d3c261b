"""`dam attribute`: scores each row for each query, and writes the folder."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from dam_jax import models, training
from dam_jax.attribution import examples, metasmoothness, results, tuning
from dam_jax.attribution.settings import Settings
from dam_jax.attribution.tables import Row
from dam_jax.data import documents, whole_rows
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError
from dam_jax.runs import announcements, locks, storage

_log = logging.getLogger(__name__)

SCORES, MODEL = "scores.npy", "model"
_SHOWN_ROWS = 5  # for each query, of those that helped and of those that hurt


class Request(NamedTuple):
    """The options of the command that do not affect training."""

    folder: Path
    table: str  # the name of the file that gets the rows with their scores
    inputs: Sequence[Path]  # which must not be overwritten
    checks: bool
    retrainings: int
    queries_at_once: int | None
    force: bool


def attribute(settings: Settings, rows: Sequence[Row], queries: Sequence[Row], request: Request) -> results.Scoring:
    """Repeating a call resumes it. With other queries, the recorded run is differentiated again."""
    folder, columns = request.folder, [f"attribution_{number}" for number in range(1, len(queries) + 1)]
    whole_rows.require_new_columns((whole_rows.Row("", row.fields) for row in rows), columns)
    earlier = _earlier_record(settings, rows, folder)
    if earlier and earlier.scoring and not request.force:
        if not _answers(earlier, queries, request):
            raise InputError(f"{folder} has scores already, for other queries or checks; pass --force to replace them")
        if all((folder / name).exists() for name in (SCORES, request.table, MODEL)):
            return earlier.scoring
    job = tuning.Tuning(settings, rows, queries)
    if unused := int((job.token_counts == 0).sum()):
        _log.info("%d of %d rows have no token to score, so their scores are zero", unused, len(rows))
    folder.mkdir(parents=True, exist_ok=True)
    with locks.held(epath.Path(folder)), tuning.precision():
        for name in (SCORES, request.table):
            outputs.require_writable(folder / name, request.inputs, force=True)
        announcements.announce()
        record = _earlier_record(settings, rows, folder)  # another command may have written the folder meanwhile
        record = record or results.Record(settings=settings, rows_hash=_hash(rows), eps_root=metasmoothness.choose(job))
        found, scores = _score(job, record, request)
        earlier_check, record.scoring = record.scoring and record.scoring.check, None
        _save(record, folder)
        with outputs.replacing(folder / SCORES) as draft:
            np.save(draft, scores)
        scored = [row.fields | dict(zip(columns, row_scores)) for row, row_scores in zip(rows, scores.tolist())]
        whole_rows.write(scored, folder / request.table)
        models.save(job.model._replace(params=found.run.params), folder / MODEL)
        record.scoring = _summary(job, found, scores, _hash(queries))
        if earlier_check and not record.scoring.check:
            record.scoring.check = earlier_check.model_copy(update={"had_other_queries": True})
        _save(record, folder)
    return record.scoring


def _score(job: tuning.Tuning, record: results.Record, request: Request) -> tuple[metasmoothness.Checked, np.ndarray]:
    def folder_for(eps_root: float) -> Path:
        record.eps_root = eps_root
        _save(record, request.folder)
        return request.folder / f"run-eps-root-{eps_root:g}"

    # Whether a run is chaotic does not depend on the queries, so new queries need no retraining.
    checks, queries = request.checks and not record.passed_check, tuning.pack_separately(job.queries)
    trainings = (record.scoring is None) + 2 * checks + request.retrainings
    metasmoothness.log_time_estimate(job, record.eps_root, trainings + 1.5 + len(job.queries))
    found = metasmoothness.checked_scores(
        job,
        queries,
        record.eps_root,
        checks=checks,
        may_raise_eps_root=job.settings.eps_root is None and record.scoring is None,
        folder_for=folder_for,
        at_once=request.queries_at_once,
    )
    record.passed_check |= checks
    if request.retrainings:
        given: dict[str, Any] = {"queries": queries, "scores": found.scores, "rows": job.slot_rows}
        found = found._replace(check=found.run.verify(job.query_loss, request.retrainings, **given))
    return found, job.row_scores(found.scores)


def _summary(
    job: tuning.Tuning, found: metasmoothness.Checked, scores: np.ndarray, queries_hash: str
) -> results.Scoring:
    def extremes(column: np.ndarray) -> list[int]:
        return [row for row in np.argsort(column, kind="stable")[:_SHOWN_ROWS].tolist() if column[row] < 0]

    chosen = [(extremes(column), extremes(-column)) for column in scores.T]
    by_token = job.token_scores(found.scores, {row for both in chosen for rows in both for row in rows})

    def shown(rows: list[int], query: int) -> list[results.Row]:
        tokens = (examples.token_texts(job.examples[row], by_token[row][:, query]) for row in rows)
        return [results.Row(number=row + 1, score=scores[row, query], tokens=texts) for row, texts in zip(rows, tokens)]

    packed = tuning.pack_separately(job.queries)
    before, after = (job.losses_of(params, packed) for params in (job.model.params, found.run.params))
    queries = [
        results.Query(
            text=query.text, loss_before=before[i], loss=after[i], helped=shown(helped, i), hurt=shown(hurt, i)
        )
        for i, (query, (helped, hurt)) in enumerate(zip(job.queries, chosen))
    ]
    return results.Scoring(
        queries_hash=queries_hash,
        rows=len(scores),
        training_losses=[loss for loss in found.run.losses.tolist() if not math.isnan(loss)],
        queries=queries,
        check=found.check and _as_stored(found.check),
    )


def _as_stored(check: training.Verification) -> results.Check:
    scale, lds = (None if math.isnan(value) else value for value in (check.scale, check.lds))
    rows = [(1 + np.flatnonzero(removed)).tolist() for removed in check.removed]
    return results.Check(scale=scale, lds=lds, predicted=check.predicted.tolist(), true=check.true.tolist(), rows=rows)


def _hash(rows: Sequence[Row]) -> str:
    return documents.hashed((row.prompt, row.content) for row in rows)


def _save(record: results.Record, folder: Path) -> None:
    storage.replace(epath.Path(folder / results.FILE), record.model_dump_json() + "\n")


def _earlier_record(settings: Settings, rows: Sequence[Row], folder: Path) -> results.Record | None:
    outputs.require_outside_runs(folder)
    if not results.are_in(folder):
        if not locks.is_unused(epath.Path(folder), results.FILE):
            raise InputError(f"{folder} already holds something else; choose a new or empty folder")
        return None
    record = results.read(folder)
    stored, given = dataclasses.asdict(record.settings), dataclasses.asdict(settings)
    differing = [name for name in given if stored[name] != given[name]] + ["rows"] * (record.rows_hash != _hash(rows))
    if differing:
        raise InputError(f"{folder} holds another run (it differs in its {differing[0]}); choose another --out")
    return record


def _answers(record: results.Record, queries: Sequence[Row], request: Request) -> bool:
    """Whether a finished folder already answers the request."""
    assert record.scoring is not None
    check = record.scoring.check
    retrainings = len(check.true) if check and not check.had_other_queries else 0
    is_verified = request.retrainings in (0, retrainings)
    return record.scoring.queries_hash == _hash(queries) and is_verified and (record.passed_check or not request.checks)
