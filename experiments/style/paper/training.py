"""Trains a cell. Cells share whatever they have in common: stage 1, and the run on the sources."""

import dataclasses
import hashlib
import shutil
import statistics
from pathlib import Path
from typing import NamedTuple

from etils import epath

from dam_jax import style
from dam_jax.data import domains
from dam_jax.style import strategies
from dam_jax.style.settings import to_record
from dam_jax.training import checkpoints, runs, training_text
from experiments import common
from experiments.style.paper import presets
from experiments.style.paper.cells import CURVES, Cell, curve_point

_TIMED_STEPS = 6
_TIMED_BUCKETS = (24,)  # one length on the sources, so that a step's time is one number


class Job(NamedTuple):
    data: Path
    work: Path  # for runs and outputs
    out: Path  # for results
    scorer: Path | None
    preset: presets.Preset


def train(job: Job, cell: Cell) -> Path:
    """The finished run. It is `own_folder` unless other cells need it too."""
    settings, target, run = presets.settings(cell, job.preset), job.data / cell.target, own_folder(job, cell)
    pool = len(domains.read_split(target, "train"))
    shots = min(cell.shots or pool, pool)
    adapt_steps, strategy = presets.adapt_steps(cell, job.preset, shots), strategies.STRATEGIES[settings.strategy]
    if cell.equal_time:
        # In-domain has no adaptation of its own, so it takes those steps in stage 2.
        steps = _equal_steps(job, settings) + adapt_steps * (strategy.target == "throughout")
        settings = dataclasses.replace(settings, meta_steps=steps)
    if strategy.target == "throughout":
        sources = common.sources_for(job.data, cell.target) if strategy.least_sources else []
        model = _model(job, cell, settings)
        style.train(sources, run, model=model, settings=settings, seed=cell.draw, target=target, shots=shots)
    elif strategy.target == "never":  # which is fine-tuning, up to the point where that meets the target
        return on_sources(job, cell, dataclasses.replace(settings, strategy="fine-tuning"))
    else:
        adapting = dataclasses.replace(settings, adapt_steps=adapt_steps)
        style.adapt(on_sources(job, cell, settings), target, run, shots=shots, settings=adapting, seed=cell.draw)
    return run


def own_folder(job: Job, cell: Cell) -> Path:
    return job.work / "cells" / cell.name


def on_sources(job: Job, cell: Cell, settings: style.Settings) -> Path:
    """Stages 1 and 2 on the domains other than the cell's target, in a folder named for its settings."""
    model, sources = _model(job, cell, settings), common.sources_for(job.data, cell.target)
    if cell.equal_time:
        settings = dataclasses.replace(settings, buckets=_TIMED_BUCKETS)
    digest = hashlib.sha256(repr((model, settings)).encode()).hexdigest()[:8]
    run = job.work / "sources" / f"{cell.target}.{settings.system}.{settings.strategy}.{digest}"
    but_for_method = {name: value for name, value in settings.chosen_values().items() if name != "method"}
    first = style.Settings(**but_for_method | {"strategy": "fine-tuning", "meta_steps": 0})
    if settings != first and settings.pretrain_steps and not run.exists():
        _go_on_from(on_sources(job, cell, first), run, settings)
    style.train(sources, run, model=model, settings=settings)
    return run


def _go_on_from(stage_one: Path, run: Path, settings: style.Settings) -> None:
    """Makes `run` a run of these settings that has finished stage 1, for `train` to add the steps of stage 2."""
    record, draft = runs.read(epath.Path(stage_one)), epath.Path(run.with_name(f"{run.name}.draft"))
    stages = {"pretrain": settings.pretrain_steps}
    shutil.rmtree(draft, ignore_errors=True)
    own = dataclasses.replace(record, settings=to_record(settings), stages=stages, finished=False)
    with runs.writing(draft, own):
        shutil.copytree(*(checkpoints.folder_of(epath.Path(each), "pretrain") for each in (stage_one, draft)))
        shutil.copy(stage_one / "metrics.jsonl", draft)
        shutil.copytree(stage_one / training_text.FOLDER, draft / training_text.FOLDER)
    draft.rename(run)


def _model(job: Job, cell: Cell, settings: style.Settings) -> str | None:
    return job.preset.backbones[cell.backbone] if settings.system_settings.DEFAULT_MODELS else None


def _equal_steps(job: Job, settings: style.Settings) -> int:
    """As many steps of stage 2 as fit in the time of DAML's, compilation aside."""
    is_meta = strategies.STRATEGIES[settings.strategy].meta_learns
    own = {"strategy": settings.strategy} | ({} if settings.method == "auto" else {"method": settings.method})
    curve = next(title for title, changes in CURVES.items() if changes == own) if is_meta else "Fine-tuning"
    return max(1, round(settings.meta_steps * _step_seconds(job, "DAML") / _step_seconds(job, curve)))


def _step_seconds(job: Job, curve: str) -> float:
    """Measured once and kept with the results, so that every machine takes the same steps."""
    path, cell = job.out / "step_seconds.json", curve_point(curve, 2, 0)
    if curve not in common.load(path):
        run = on_sources(job, cell, dataclasses.replace(presets.settings(cell, job.preset), meta_steps=_TIMED_STEPS))
        *_, stage_two = common.step_seconds(run).values()
        common.save(path, common.load(path) | {curve: max(statistics.median(stage_two[1:]), 0.001)})
        shutil.rmtree(run)
    return common.load(path)[curve]
