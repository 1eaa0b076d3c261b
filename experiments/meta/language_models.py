"""Measures the two examples on a pretrained language model. It saves after every run, resumes, and prints the tables.

    python -m experiments.meta.language_models trace FOLDER [--seeds 0 1 2]
    python -m experiments.meta.language_models read FOLDER

For reading, the inner rate is tuned on dev with the pretrained model. Each arm's outer rate is then tuned on dev, in
runs of a third of the time.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from dam_jax.training import machine
from examples import trace_language_model, train_at_test_time
from experiments import common
from experiments.meta import measuring, report

_TUNING_SHARE = 1 / 3


def trace(options: Any, size: Any, result: dict[str, Any], save: Callable[[], None]) -> None:
    example, runs = trace_language_model, result.setdefault("runs", {})
    for seed in (seed for seed in options.seeds if str(seed) not in runs):
        run, started = example.new_run(options.model, options.data, example.PASSAGE, size, seed), time.perf_counter()
        found, traced = example.trace(run), time.perf_counter()
        print(example.extremes(run, found.scores), flush=True)  # they are the corpus's text, and so are not stored
        scores = {"exact": found.scores} | example.similarities(run, found.params)
        seconds = {"exact": round(traced - started), "similarity": round(time.perf_counter() - traced)}
        losses = {"before": jax.jit(run.measure)(run.model.params).tolist(), "after": found.value.tolist()}
        lds = example.datamodeling_scores(run, scores, size, seed)
        runs[str(seed)] = {"seconds": seconds, "losses": losses, "lds": lds}
        save()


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


def tracing_table(result: dict[str, Any]) -> str:
    runs = list(result["runs"].values())

    def row(method: str) -> list[str]:
        each = [score for run in runs for score in run["lds"][method]]
        return [method, f"{statistics.mean(each):.3f}", f"{min(each):.3f} to {max(each):.3f}"]

    return common.table(("Prediction", "LDS", "Range over passages"), map(row, runs[0]["lds"]))


def reading_table(result: dict[str, Any]) -> str:
    def cell(runs: list[dict[str, float]], way: str) -> str:
        return report.spread((run[way] for run in runs), 2) if len(runs) > 1 else f"{runs[0][way]:.2f}"

    rows = [
        [
            name,
            *(cell(arm["runs"], way) for way in ("with", "without")),
            f"{statistics.mean(run['updates'] for run in arm['runs']):.0f}",
            ", ".join(f"{rate:g}" for rate in arm["rates"]),
        ]
        for name, arm in result["arms"].items()
    ]
    return common.table(("Test perplexity", "With steps", "Without", "Updates", "Outer and inner rate"), rows)


JOBS = {"trace": (trace_language_model, trace, tracing_table), "read": (train_at_test_time, read, reading_table)}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=trace_language_model.MODEL)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(measuring.SEEDS))
    parser.add_argument("--quick", action="store_true", help="Use the example's small size.")
    options = parser.parse_args()
    machine.keep_freed_memory()
    machine.cache_compilations()
    example, measure, table = JOBS[options.job]
    size, path = example.QUICK if options.quick else example.Size(), options.out / f"language_{options.job}.json"
    described = {"model": options.model, "size": size._asdict()}
    result = {"machine": common.machine()} | described | common.load(path)
    if any(result[name] != own for name, own in described.items()):
        parser.error(f"{path} holds results of another size or model; give another --out")
    measure(options, size, result, partial(common.save, path, result))
    print(table(result))


if __name__ == "__main__":
    main()
