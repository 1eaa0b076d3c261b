"""Trains a cell. Cells share what they have in common: the teacher's drafts, stage 1, and the run on the sources."""

import dataclasses
import hashlib
import math
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from etils import epath

from dam_jax import style
from dam_jax.data import domains
from dam_jax.runs import checkpoints, manifest, training_text
from dam_jax.style import strategies
from dam_jax.style.settings import to_record
from experiments import common
from experiments.style.paper import presets
from experiments.style.paper.cells import Cell

# The shares of a row's time budget. A strategy with no adaptation stage spends that share on stage 2.
_STAGE_ONE, _STAGE_TWO, _ADAPTATION = 0.4, 0.3, 0.3
_TIMED_STEPS = 12  # enough that those which compile a bucket do not reach the median
_DRAFTS = Path(training_text.FOLDER, training_text.DRAFTS)


class Job(NamedTuple):
    data: Path
    work: Path  # for runs and outputs
    out: Path  # for results
    scorer: Path | None
    preset: presets.Preset


def train(job: Job, cell: Cell) -> Path:
    """The finished run. It is `own_folder` unless other cells need it too."""
    settings, target, run = sized(job, cell), job.data / cell.target, own_folder(job, cell)
    pool = len(domains.read_split(target, "train"))
    shots, strategy = min(cell.shots or pool, pool), strategies.STRATEGIES[settings.strategy]
    if strategy.target == "never":  # which is fine-tuning, up to the point where that meets the target
        return on_sources(job, cell, dataclasses.replace(settings, strategy="fine-tuning"))
    if strategy.target == "throughout":
        sources = common.sources_for(job.data, cell.target) if strategy.min_sources else []
        data = {"target": target, "shots": shots}
        with _sharing_drafts(job, run) as earlier:
            style.train(sources, run, model=_model(job, cell), settings=settings, reuse_drafts=earlier, **data)
        return run
    parent = on_sources(job, cell, settings)
    adapting = dataclasses.replace(settings, adapt_steps=_adapt_steps(job, cell, shots))
    with _sharing_drafts(job, run) as earlier:
        style.adapt(parent, target, run, shots=shots, settings=adapting, reuse_drafts=earlier)
    return run


def own_folder(job: Job, cell: Cell) -> Path:
    return job.work / "cells" / cell.name


def sized(job: Job, cell: Cell) -> style.Settings:
    """The cell's settings, with as many steps in stages 1 and 2 as fit in their shares of its time."""
    settings, seconds = presets.settings(cell, job.preset), job.preset.seconds
    if seconds is None:
        return settings
    strategy = strategies.STRATEGIES[settings.strategy]
    second_share = _STAGE_TWO + _ADAPTATION * (strategy.target == "throughout")
    return dataclasses.replace(
        settings,
        pretrain_steps=math.ceil(_STAGE_ONE * seconds / _step_seconds(job, cell, "pretrain")),
        meta_steps=math.ceil(second_share * seconds / _step_seconds(job, cell, strategy.second_stage.name)),
    )


def _adapt_steps(job: Job, cell: Cell, shots: int) -> int:
    """A few shots do not use up their time: more steps than the default would only overfit them."""
    settings, preset = presets.settings(cell, job.preset), job.preset
    steps = strategies.plan_adaptation(settings, shots, {})[-1].steps
    if preset.adapt_epochs and settings.adapt_steps is None:
        steps = math.ceil(preset.adapt_epochs * shots / settings.batch_size)
    if preset.seconds is None:
        return steps
    return min(steps, math.ceil(_ADAPTATION * preset.seconds / _step_seconds(job, cell, "plain")))


def _step_seconds(job: Job, cell: Cell, stage: str) -> float:
    """Measured once, for the target Yelp, and kept with the results, so that every machine takes the same steps."""
    is_meta = stage == "meta"
    timed_apart = ("system", "loss", "method") if is_meta else ("system", "loss")  # an ablation takes the same steps
    changes = {name: value for name, value in cell.changes.items() if name in timed_apart}
    system = "-".join([*map(str, changes.values()), *[cell.backbone] * ("system" not in changes)])
    path, timed = job.out / "step_seconds.json", cell._replace(target="yelp", changes=changes)
    if stage not in common.load(path).get(system, {}):
        sizes = {"pretrain_steps": _TIMED_STEPS * (not is_meta), "meta_steps": _TIMED_STEPS}
        strategy, run = "daml" if is_meta else "fine-tuning", job.work / "timed" / f"{system}.{is_meta}"
        _train_on_sources(job, timed, presets.settings(timed, job.preset).with_values(strategy=strategy, **sizes), run)
        medians = {name: max(statistics.median(own), 0.001) for name, own in common.step_seconds(run).items()}
        known = common.load(path)
        common.save(path, {"machine": common.machine()} | known | {system: medians | known.get(system, {})})
        shutil.rmtree(run)
    return common.load(path)[system][stage]


def on_sources(job: Job, cell: Cell, settings: style.Settings) -> Path:
    """Stages 1 and 2 on the domains other than the cell's target, in a folder named for its settings."""
    digest = hashlib.sha256(repr((_model(job, cell), settings)).encode()).hexdigest()[:8]
    run = job.work / "sources" / f"{cell.target}.{settings.system}.{settings.strategy}.{digest}"
    but_for_method = {name: value for name, value in settings.chosen_values().items() if name != "method"}
    first = style.Settings(**but_for_method | {"strategy": "fine-tuning", "meta_steps": 0})
    if settings != first and settings.pretrain_steps and not run.exists():
        _go_on_from(on_sources(job, cell, first), run, settings)
    _train_on_sources(job, cell, settings, run)
    if settings != first:  # no run goes on from this one, and its checkpoints are twice the size of its model
        shutil.rmtree(run / checkpoints.FOLDER, ignore_errors=True)
    return run


def _train_on_sources(job: Job, cell: Cell, settings: style.Settings, run: Path) -> None:
    sources = common.sources_for(job.data, cell.target)
    with _sharing_drafts(job, run) as earlier:
        style.train(sources, run, model=_model(job, cell), settings=settings, reuse_drafts=earlier)


def _go_on_from(stage_one: Path, run: Path, settings: style.Settings) -> None:
    """Makes `run` a run of these settings that has finished stage 1, for `train` to add the steps of stage 2."""
    record, draft = manifest.read(epath.Path(stage_one)), epath.Path(run.with_name(f"{run.name}.draft"))
    stages = {"pretrain": settings.pretrain_steps}
    by_the_machine = {name: record.settings[name] for name in settings.system_settings.for_this_machine()}
    shutil.rmtree(draft, ignore_errors=True)
    own = dataclasses.replace(record, settings=to_record(settings) | by_the_machine, stages=stages, finished=False)
    with manifest.writing(draft, own):
        shutil.copytree(*(checkpoints.folder_of(epath.Path(each), "pretrain") for each in (stage_one, draft)))
        shutil.copy(stage_one / "metrics.jsonl", draft)
        shutil.copytree(stage_one / training_text.FOLDER, draft / training_text.FOLDER)
    draft.rename(run)


@contextmanager
def _sharing_drafts(job: Job, run: Path) -> Iterator[list[Path]]:
    """Gives the folders with all the drafts so far. Then it keeps this run's, which outlast the run."""
    shared = job.work / "drafts"
    yield sorted(folder for folder in shared.glob("*") if (folder / _DRAFTS).is_dir())
    if (run / _DRAFTS).is_dir():
        shutil.copytree(run / _DRAFTS, shared / run.name / _DRAFTS, dirs_exist_ok=True)


def _model(job: Job, cell: Cell) -> str | None:
    is_pretrained = presets.settings(cell, job.preset).system_settings.DEFAULT_MODELS
    return job.preset.backbones[cell.backbone] if is_pretrained else None
