"""Does meta-learning pay where the model itself decides? DAML, first-order DAML and fine-tuning on made pairs.

    python -m experiments.few_shots DATA WORK

The arguments are as for `experiments.style_headline`, and the target is Yelp. The three share stage 1 and every pair.
Each gets the same time for stage 2, and for each of three short trials that pick its rates on dev. The rewrites are the
model's own likeliest, with no reranking. Keep the machine quiet until the steps are timed. Resumable.
"""

import argparse
import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from dam_jax import style
from dam_jax.cli.shared import start_jax
from dam_jax.data import domains, sampling
from dam_jax.data.text import words
from dam_jax.style.model import StyleModel
from dam_jax.style.systems.interface import Example
from experiments import common
from experiments.few_shots.contest import Changes, Contest, likeliest_rewrites

SHOTS, DRAWS, TEST_ROWS = (2, 16, 128), 3, 300
TUNING_SHOTS, TRIAL_SHARE = 16, 1 / 12  # a trial takes this share of stage 2's steps
# One length, so that a step's time is one number. With no drafts of its own, no model has better pairs than another.
SETTINGS = {"loss": "made-pairs", "buckets": (20,), "own_drafts": 0}
SETTINGS |= {"pretrain_steps": 100, "meta_steps": 300}
_META_RATES = [
    {"meta_learning_rate": 1e-4, "inner_lr": 0.01},
    {"meta_learning_rate": 1e-4, "inner_lr": 0.1},
    {"meta_learning_rate": 4e-4, "inner_lr": 0.1},
]
CANDIDATES = {
    "DAML": [{"strategy": "daml"} | rates for rates in _META_RATES],
    "First-order DAML": [{"strategy": "daml", "method": "first_order"} | rates for rates in _META_RATES],
    "Fine-tuning": [{"strategy": "fine-tuning", "learning_rate": rate} for rate in (3e-5, 1e-4, 4e-4)],
}
UNTRAINED = "`infill`, with no training of T5"

Cell = tuple[Sequence[str], dict[str, float]]  # the rewrites of the test rows, and further figures


def tables(result: dict[str, Any]) -> str:
    def spread(cells: dict[str, Any], figure: str, shots: int, digits: int) -> str:
        values = [cells[f"{shots}.{draw}"][figure] for draw in range(DRAWS)]
        return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"

    def against_daml(cells: dict[str, Any], figure: str, digits: int) -> str:
        """Shots that gave no pair leave a model as it was, so their cells would count one result several times."""
        daml = result["cells"]["DAML"]
        differences = [cells[cell][figure] - daml[cell][figure] for cell in cells if daml[cell]["examples"]]
        return "-" if cells is daml else common.mean_difference(differences, digits)

    def table(title: str, figure: str, digits: int) -> str:
        rows = (
            [
                name,
                f"{cells['0.0'][figure]:.{digits}f}",
                *(spread(cells, figure, shots, digits) for shots in SHOTS),
                against_daml(cells, figure, digits),
            ]
            for name, cells in result["cells"].items()
            if figure in cells["0.0"]
        )
        return common.table((title, *(f"{shots} shots" for shots in (0, *SHOTS)), "Minus DAML"), rows)

    return "\n\n".join([table("g", "g", 1), table("Accuracy", "acc", 1), table("Loss on the references", "loss", 3)])


class _Experiment:
    """Each figure goes into `result`, and onto the disk, as soon as it is known."""

    def __init__(self, options: argparse.Namespace, result: dict[str, Any]) -> None:
        self._options, self._result = options, result
        self._contest = Contest(options.data, options.work, style.Settings(**SETTINGS), options.model)
        every_row = domains.read_split(options.data / "yelp", "test")
        self._rows = [every_row[number] for number in sampling.draw_shots(every_row, TEST_ROWS, 0)]
        if "step_seconds" not in result:
            result["step_seconds"] = self._contest.step_seconds({name: own[0] for name, own in CANDIDATES.items()})
            self._save()

    def _save(self) -> None:
        common.save(self._options.out / "few_shots.json", self._result)

    def _tuned(self, name: str, steps: int) -> Changes:
        """The trials adapt on a draw of shots that no test figure has."""
        contest, trials = self._contest, self._result["trials"].setdefault(name, [])
        for changes in CANDIDATES[name][len(trials) :]:
            model = contest.adapted(contest.trained(changes, max(1, round(TRIAL_SHARE * steps))), TUNING_SHOTS, DRAWS)
            trials.append({"changes": changes, "dev_loss": contest.loss(model, contest.dev_pairs)})
            self._save()
        return min(trials, key=lambda trial: trial["dev_loss"])["changes"]

    def _score(self, name: str, cell_at: Callable[[int, int], Cell]) -> None:
        work, cells, files = self._options.work, {}, []
        stem = "_".join(re.findall(r"\w+", name.lower()))
        for shots, draw in [(0, 0), *itertools.product(SHOTS, range(DRAWS))]:
            rewrites, cells[f"{shots}.{draw}"] = cell_at(shots, draw)
            files.append(work / f"{stem}.{shots}.{draw}.txt")
            files[-1].write_text("".join(line + "\n" for line in rewrites), "utf-8")
        common.write_rows(work / "test.jsonl", self._rows)
        scores = common.score(self._options.scorer, work / "test.jsonl", files)
        self._result["cells"][name] = {cell: figures | own for (cell, figures), own in zip(cells.items(), scores)}
        self._save()

    def strategy(self, name: str) -> None:
        contest, seconds = self._contest, self._result["step_seconds"]
        steps = self._result["steps"][name] = round(SETTINGS["meta_steps"] * seconds["DAML"] / seconds[name])
        trained = contest.trained(self._tuned(name, steps), steps)
        pairs = [
            Example(words.keys(row.text), 1 - trained.label_number(row.label), words.keys(row.references[0]))
            for row in self._rows
        ]

        def cell_at(shots: int, draw: int) -> Cell:
            model = contest.adapted(trained, shots, draw) if shots else trained
            examples = sum(len(made.examples) for made in contest.shot_pairs(shots, draw)) if shots else 0
            return likeliest_rewrites(model, pairs), {"examples": examples, "loss": contest.loss(model, pairs)}

        self._score(name, cell_at)

    def untrained(self) -> None:
        """What `--steps 0` gives. Its markers and reranker still learn from the sources and the shots."""
        run, sources = self._options.work / "untrained", common.sources_for(self._options.data, "yelp")
        settings = style.Settings(loss="infill", pretrain_steps=0, meta_steps=0)
        style.train(sources, run, model=self._options.model, settings=settings)
        unfitted: StyleModel = style.load(run)

        def cell_at(shots: int, draw: int) -> Cell:
            model = (
                unfitted.system.fit_shots(unfitted, self._contest.drawn("train", shots, draw)) if shots else unfitted
            )
            return common.flipped(model, self._rows), {}

        self._score(UNTRAINED, cell_at)


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("--model")
    options = parser.parse_args()
    result = {"machine": common.machine(), "settings": SETTINGS, "steps": {}, "trials": {}, "cells": {}}
    result |= common.load(options.out / "few_shots.json")
    if missing := [name for name in (*CANDIDATES, UNTRAINED) if name not in result["cells"]]:
        start_jax()
        experiment = _Experiment(options, result)
        for name in missing:
            experiment.untrained() if name == UNTRAINED else experiment.strategy(name)
    print(tables(result))


if __name__ == "__main__":
    main()
