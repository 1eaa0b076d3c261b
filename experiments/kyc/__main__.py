"""Trains and scores KYC's heads on held-out clients, and prints the tables. Resumable.

    python -m experiments.kyc DATA WORK [--preset cpu] [--only TASK[/FOLD[/VARIANT[/SEED]]]]

DATA holds the client folders ner, sentiment and lm; WORK gets the runs. The preset `paper` needs an accelerator, and
`paper-trial` takes its models through two steps.
"""

import functools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dam_jax import kyc
from dam_jax.cli.shared import start_jax
from experiments import common
from experiments.kyc import baselines, measure, presets, report
from experiments.kyc.presets import OURS, Preset


def cells(preset: Preset) -> Iterator[tuple[str, int, str, int, dict[str, Any]]]:
    for task, plan in preset.plans.items():
        for fold in range(len(plan.folds)):
            for variants, seeds in (
                (presets.MAIN, preset.seeds),
                (presets.ABLATIONS, preset.ablation_seeds if plan.has_ablations else 0),
            ):
                yield from ((task, fold, name, seed, variants[name]) for name in variants for seed in range(seeds))


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--preset", choices=presets.PRESETS, default="cpu")
    parser.add_argument("--only", default="")
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    options = parser.parse_args()
    os.environ.setdefault("DAM_FEATURE_CACHE_GB", "10")  # a frozen backbone then reads each text only once
    start_jax()
    logging.getLogger("dam_jax").setLevel(logging.INFO)
    logging.basicConfig()
    preset, path = presets.PRESETS[options.preset], options.out / f"kyc_{options.preset}_{options.split}.json"
    result = {"machine": common.machine(), "cells": {}, "baselines": {}} | common.load(path)
    for task, fold, variant, seed, changes in cells(preset):
        name, plan, folder = f"{task}/{fold}/{variant}/{seed}", preset.plans[task], options.data / presets.FOLDERS[task]
        if name in result["cells"] or not name.startswith(options.only):
            continue
        started, start = time.process_time(), plan.model
        train = functools.partial(kyc.train, task, folder, hold_out=plan.folds[fold])
        if plan.shares_backbone:
            start = str(options.work / f"{task}/{fold}/trunk/{seed}")
            bare = kyc.Settings(**plan.settings | {"head": "none", "head_steps": 0})
            train(start, model=plan.model, settings=bare, seed=seed)
        settings = kyc.Settings(**plan.settings | changes)
        train(options.work / name, model=start, settings=settings, seed=seed)
        model, seconds = kyc.load(options.work / name), round(time.process_time() - started)
        given = measure.cases(model, folder, options.split, plan.seen_rows, plan.unseen_rows)
        result["cells"][name] = {"train_cpu_seconds": seconds, "clients": measure.scores(model, given, variant == OURS)}
        result["cells"][name]["commit"] = common.machine()["commit"]  # a resumed table may mix several
        if variant == OURS:
            result["cells"][name]["trust"] = float(model.weights["counts"]["trust"])
            if seed == 0 and task in baselines.BASELINES:
                result["baselines"][f"{task}/{fold}"] = baselines.BASELINES[task](model, folder, given)
        common.save(path, result, indent=None)
    print(report.claims(result), report.tables(result), sep="\n\n")
    report.plot(result, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
