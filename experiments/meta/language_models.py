"""Measures examples/train_at_test_time.py on a pretrained model. It saves after every run, and resumes.

    python -m experiments.meta.language_models FOLDER

The inner rate is tuned on dev with the pretrained model. Each arm's outer rate is then tuned on dev, in
runs of a third of the time.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dam_jax.training import machine
from examples import train_at_test_time
from experiments import common
from experiments.meta import measuring, report

_TUNING_SHARE = 1 / 3


def read(options: Any, size: Any, result: dict[str, Any], save: Callable[[], None]) -> None:
    example = train_at_test_time
    reader = example.Reader(options.model, size)
    data, tried, arms = (
        example.load(options.data, reader),
        result.setdefault("tried", {}),
        result.setdefault("arms", {}),
    )

    def merit(name: str, arm: Any) -> float:
        if (label := f"{name} {arm.outer_rate} {arm.inner_rate}") not in tried:
            params, _ = reader.train(arm, data["train"], measuring.TUNING_SEED, _TUNING_SHARE * size.seconds)
            tried[label] = round(reader.perplexity(params, data["dev"], arm.inner_rate), 3)
            print(label, tried[label], flush=True)
            save()
        return -tried[label]

    def tuned(name: str, arm: Any, field: str) -> Any:
        def of_rate(rates: tuple[float, ...]) -> float:
            return merit(name, arm._replace(**{field: rates[0]}))

        return arm._replace(**{field: measuring.climb((getattr(arm, field),), of_rate)[0]})

    inner_rate = tuned("pretrained", example.ARMS["pretrained"], "inner_rate").inner_rate
    for name, start in example.ARMS.items():
        arm = tuned(name, start._replace(inner_rate=inner_rate), "outer_rate")
        runs = arms.setdefault(name, {"rates": [arm.outer_rate, arm.inner_rate], "runs": []})["runs"]
        for seed in options.seeds[len(runs) : None if arm.outer_rate else 1]:
            params, updates = reader.train(arm, data["train"], seed, size.seconds)
            ways = {"with": arm.inner_rate, "without": 0.0}
            scores = {way: round(reader.perplexity(params, data["test"], rate), 3) for way, rate in ways.items()}
            runs.append(scores | {"updates": updates})
            print(name, seed, runs[-1], flush=True)
            save()


def table(result: dict[str, Any]) -> str:
    def cell(runs: list[dict[str, float]], way: str) -> str:
        return report.spread((run[way] for run in runs), 2) if len(runs) > 1 else f"{runs[0][way]:.2f}"

    rows = [
        [
            name,
            *(cell(arm["runs"], way) for way in ("with", "without")),
            f"{statistics.mean(run['updates'] for run in arm['runs']):.0f}",
            *report.learning_rates(arm),
        ]
        for name, arm in result["arms"].items()
    ]
    return common.table(("Test perplexity", "With steps", "Without", "Updates", *report.LEARNING_RATES), rows)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=train_at_test_time.MODEL)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(measuring.SEEDS))
    parser.add_argument("--quick", action="store_true", help="Use the example's small size.")
    options = parser.parse_args()
    machine.keep_freed_memory()
    machine.cache_compilations()
    size = train_at_test_time.QUICK if options.quick else train_at_test_time.Size()
    path = options.out / "language_read.json"
    described = {"model": options.model, "size": size._asdict()}
    result = {"machine": common.machine()} | described | common.load(path)
    if any(result[name] != own for name, own in described.items()):
        parser.error(f"{path} holds results of another size or model; give another --out")
    read(options, size, result, partial(common.save, path, result))
    print(table(result))


if __name__ == "__main__":
    main()
