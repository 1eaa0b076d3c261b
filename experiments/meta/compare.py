"""Compares an example's arms at equal updates and at equal time, with tuned rates and three seeds.

    python -m experiments.meta.compare write_memory
    python -m experiments.meta.compare few_shot_images FILE.npz
    python -m experiments.meta.compare learn_while_reading FOLDER

Equal time is the time of the first arm's updates. Each arm's update is timed once, and gives its number of updates.
Rates are tuned on dev, in runs of a third of that. The result is saved after every run, and the same command resumes.
"""

import contextlib
import importlib
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

from dam_jax.errors import Diverged
from experiments import common
from experiments.meta import measuring

LOWER_IS_BETTER = {"few_shot_images": False, "write_memory": False, "learn_while_reading": True}
_CHECKS = 6  # of dev, in the first arm's run
_TUNING_SHARE = 1 / 3


class Study(NamedTuple):
    example: ModuleType
    data: Any
    size: Any
    lower_is_better: bool

    def merit(self, score: float) -> float:
        return -math.inf if math.isnan(score) else -score if self.lower_is_better else score

    def stepper(self, arm: str) -> Callable[[], Any]:
        update, arguments = measuring.one_update(self.example, arm, self.data, self.size)
        return lambda: jax.block_until_ready(update(*arguments))


def time_updates(study: Study) -> dict[str, Any]:
    steppers = {arm: study.stepper(arm) for arm in study.example.ARMS}
    repeats = min(20, study.size.updates)
    return {"seconds": measuring.seconds(steppers, rounds=5, repeats=repeats)}


def curve(study: Study, arm: str, rates: Any, seed: int, limits: list[int], splits: list[str]) -> list[dict[str, Any]]:
    """Scores at even intervals and at the `limits`. A run ends early once dev has been past its best for long."""
    last, points = max(limits), []
    checks = {*limits, *range(0, last, max(1, study.size.updates // _CHECKS))}

    def evaluate(count: int, params: Any) -> None:
        if count in checks:
            scores = {split: round(study.example.score(arm, params, rates, study.data[split]), 2) for split in splits}
            points.append({"updates": count} | scores)

    def is_past_its_best() -> bool:
        return bool(points) and points[-1]["updates"] > study.size.updates + best_on_dev(study.merit, points)["updates"]

    hooks = {"evaluate": evaluate, "evaluate_every": 1, "stop_early": is_past_its_best}
    with contextlib.suppress(Diverged):
        study.example.train(arm, rates, study.data, study.size, seed, last, **hooks)
    return points or [{"updates": 0} | dict.fromkeys(splits, math.nan)]


def best_on_dev(merit: Callable[[float], float], points: list[dict[str, Any]], limit: float = math.inf) -> Any:
    return max((point for point in points if point["updates"] <= limit), key=lambda point: merit(point["dev"]))


def measure(study: Study, arm: str, limits: dict[str, int], records: dict[str, Any], save: Callable[[], None]) -> None:
    """Adds to the arm's record what it lacks."""
    record, first = records[arm], next(iter(records.values()))
    tried, runs = record.setdefault("tried", {}), record.setdefault("runs", [])

    def merit(rates: tuple[float, ...]) -> float:
        name = " ".join(map(str, rates))
        if name not in tried:
            length = math.ceil(_TUNING_SHARE * limits["equal_time"])
            points = curve(study, arm, study.example.Rates(*rates), measuring.TUNING_SEED, [length], ["dev"])
            tried[name] = best_on_dev(study.merit, points)["dev"]
            print(f"{arm}, rates {name}: dev {tried[name]}", flush=True)
            save()
        return study.merit(tried[name])

    if "rates" not in record:
        starts = [study.example.ARMS[arm]]
        if starts[0].inner and "rates" in first:  # so that no rival is stuck far from what suits the first arm
            starts.append(first["rates"])
        record["rates"] = measuring.climb(max(map(tuple, starts), key=merit), merit)
    rates = study.example.Rates(*record["rates"])
    for seed in measuring.SEEDS[len(runs) :]:
        points = curve(study, arm, rates, seed, list(limits.values()), ["dev", "test"])
        chosen = {name: best_on_dev(study.merit, points, limit) for name, limit in limits.items()}
        runs.append(chosen | {"dev_curve": [[point["updates"], point["dev"]] for point in points]})
        print(f"{arm}, seed {seed}: {chosen}", flush=True)
        save()


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("example", choices=LOWER_IS_BETTER)
    parser.add_argument("data", type=Path, nargs="*", help="What the example reads, if anything.")
    parser.add_argument("--quick", action="store_true", help="Use the example's small size.")
    parser.add_argument("--set", metavar="FIELD=N", help="Change one field of the size, such as pairs=8.")
    options = parser.parse_args()
    example = importlib.import_module(f"examples.{options.example}")
    jax.config.update("jax_num_cpu_devices", math.gcd(example.TASKS, os.cpu_count() or 1))
    size = example.QUICK if options.quick else example.Size()
    name = options.example
    if options.set:
        field, _, value = options.set.partition("=")
        if field not in size._fields or not value.isdecimal():
            parser.error(f"--set takes FIELD=N, where FIELD is one of {', '.join(size._fields)}")
        size, name = size._replace(**{field: int(value)}), f"{name}_{field}_{value}"
    study = Study(example, example.load(*options.data, size), size, LOWER_IS_BETTER[options.example])

    path = options.out / f"meta_{name}.json"
    result = common.load(path) or {
        "machine": common.machine(),
        "size": size._asdict(),
        "metric": example.METRIC,
        "untrained": example.untrained(study.data) if hasattr(example, "untrained") else {},
        **time_updates(study),
        "arms": {},
    }
    if result["size"] != size._asdict():
        parser.error(f"{path} holds results of another size; give another --out")
    total_seconds = size.updates * next(iter(result["seconds"].values()))
    for arm in example.ARMS:
        limits = {"equal_updates": size.updates, "equal_time": max(1, round(total_seconds / result["seconds"][arm]))}
        result["arms"].setdefault(arm, {"updates_in_equal_time": limits["equal_time"]})
        measure(study, arm, limits, result["arms"], partial(common.save, path, result, indent=None))


if __name__ == "__main__":
    main()
