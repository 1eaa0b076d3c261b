"""From a cell or a file of outputs to its result: our judges' figures with intervals, and the outside scorer's."""

import functools
import shutil
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from etils import epath

from dam_jax import style
from dam_jax.data import domains, sampling
from dam_jax.runs import manifest
from dam_jax.style import pair_files, run_folder, strategies
from dam_jax.style.scoring import evaluation
from experiments import common
from experiments.style.paper import training
from experiments.style.paper.cells import Cell
from experiments.style.paper.training import Job

FIGURES = ("s_acc", "bleu", "g_score", "d_acc", "j", "unchanged")
_EXAMPLES = 4


def result_path(out: Path, name: str) -> Path:
    return out / f"{name}.json"


def test_rows(job: Job, target: str, count: int | None) -> evaluation.ScoredRows:
    """A fixed draw with the labels balanced, since the files are sorted by label."""
    split = evaluation.read(job.data / target, "test")
    chosen = sorted(sampling.draw_shots(split.rows, count or len(split.rows), 0))
    return split._replace(rows=[split.rows[i] for i in chosen], wanted=[split.wanted[i] for i in chosen])


def examples() -> list[domains.Row]:
    """The first rows of the demo's sample. They are model-written, so unlike the corpora they may be shown."""
    with resources.as_file(resources.files("dam_jax.tools") / "sample" / "restaurants") as folder:
        return domains.read_split(folder, "test")[:_EXAMPLES]


def _steps(record: manifest.Run) -> list[int]:
    adapting = [record.stages["adapt"]] if "adapt" in record.stages else []
    return [record.settings["pretrain_steps"], record.settings["meta_steps"], *adapting]


def _rewrites(job: Job, cell: Cell, rows: Sequence[domains.Row]) -> tuple[list[str], dict[str, Any]]:
    """A cell's rewrites, and the model, shots and steps behind them.

    A few shots may give no pair. Then the run on the sources rewrites, or without sources the inputs are returned.
    """
    try:
        run = training.train(job, cell)
    except pair_files.NoPairs:
        settings = training.sized(job, cell)
        if strategies.STRATEGIES[settings.strategy].target != "last":
            return [row.text for row in rows], {"shots": 0, "steps": [0]}
        run = training.on_sources(job, cell, settings)
    record = manifest.read(epath.Path(run))
    size = {"model": record.model, "shots": record.data.get("target", {}).get("shots", 0), "steps": _steps(record)}
    return evaluation.rewritten(style.load(run), rows), size


class Scoring:
    """Keeps each target's judges, which take minutes to train, for all the cells of one command."""

    def __init__(self, job: Job) -> None:
        self._job, self._judges = job, functools.cache(self._train_judges)

    def cell(self, cell: Cell) -> None:
        job, count = self._job, None if cell.all_rows else self._job.preset.test_rows
        rows = test_rows(job, cell.target, count).rows
        outputs, result = _rewrites(job, cell, [*rows, *examples()])
        self._save(cell.name, cell.target, count, outputs[: len(rows)], result | {"examples": outputs[len(rows) :]})
        shutil.rmtree(training.own_folder(job, cell), ignore_errors=True)  # a hundred of them would fill a disk

    def published(self, name: str, target: str, outputs: Path) -> None:
        self._save(name, target, None, outputs.read_text("utf-8").splitlines(), {})

    def _train_judges(self, target: str, count: int | None) -> Callable[[Sequence[str]], dict[str, Any]]:
        corpora = [domains.read_split(source, "train") for source in common.sources_for(self._job.data, target)]
        texts = [text for own in run_folder.sample_sources(corpora).values() for text in own]
        split = test_rows(self._job, target, count)
        return evaluation.scorer(split, texts, *self._job.preset.judges, shots=common.ONE_PERCENT[target])

    def _save(self, name: str, target: str, count: int | None, outputs: list[str], result: dict[str, Any]) -> None:
        job, rows = self._job, test_rows(self._job, target, count).rows
        test, written = job.work / "outputs" / f"{name}.jsonl", job.work / "outputs" / f"{name}.txt"
        test.parent.mkdir(parents=True, exist_ok=True)
        common.write_rows(test, rows)
        written.write_text("".join(line + "\n" for line in outputs), "utf-8")
        found = self._judges(target, count)(outputs)
        figures = {key: [found[key], *found["intervals"][key]] for key in FIGURES if found[key] is not None}
        result |= {"rows": len(rows), "scorer": common.score(job.scorer, test, [written])[0] if job.scorer else {}}
        result |= {"figures": {key: [round(each, 1) for each in three] for key, three in figures.items()}}
        common.save(result_path(job.out, name), result | {"machine": common.machine()}, indent=None)
