"""From a cell or a file of outputs to its result: our judges' figures with intervals, and the outside scorer's."""

import functools
import shutil
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from dam_jax import style
from dam_jax.data import domains, sampling
from dam_jax.data.text import words
from dam_jax.style import run_folder
from dam_jax.style.records import TARGET, Example
from dam_jax.style.scoring import evaluation
from dam_jax.training import machine, runs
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


def style_loss(model: style.StyleModel, rows: Sequence[domains.Row]) -> float:
    """The training loss of style, on the rows that fit. Unlike g it is the weights' alone: nothing is reranked."""
    system, length = model.system, model.buckets[-1]
    every = [Example(words.keys(row.text), model.label_number(row.label)) for row in rows]
    lengths = model.text_form.lengths([example.words for example in every])
    fitting = system.select(model, [example for example, own in zip(every, lengths) if own <= length])
    batch = system.batch(model, fitting, TARGET, length, np.random.default_rng(0), False)
    params, critic = model.state.weights
    return float(machine.jit(system.losses(model).style)(params, batch, jax.random.key(0), critic))


def _steps(record: runs.Run) -> list[int]:
    adapting = [record.stages["adapt"]] if "adapt" in record.stages else []
    return [record.settings["pretrain_steps"], record.settings["meta_steps"], *adapting]


class Scoring:
    """Keeps each target's judges, which take minutes to train, for all the cells of one command."""

    def __init__(self, job: Job) -> None:
        self._job, self._judges = job, functools.cache(self._train_judges)

    def cell(self, cell: Cell) -> None:
        job, count = self._job, None if cell.all_rows else self._job.preset.test_rows
        run = training.train(job, cell)
        model, rows, shown = style.load(run), test_rows(job, cell.target, count).rows, examples()
        outputs = common.flipped(model, [*rows, *shown])
        record = runs.read(epath.Path(run))
        result = {
            "model": record.model,
            "shots": record.data.get("target", {}).get("shots", 0),
            "steps": _steps(record),
            "examples": outputs[len(rows) :],
        }
        if cell.equal_time:
            result["style_loss"] = round(style_loss(model, rows), 4)
        self._save(cell.name, cell.target, count, outputs[: len(rows)], result)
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
