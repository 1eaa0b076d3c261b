"""Measures examples/trace_data.py: tunes its rate on dev, and then scores its predictions and its cleaning on test.

    python -m experiments.meta.attribution FOLDER

The result is saved after every seed, and the same command resumes.
"""

import functools
from pathlib import Path
from typing import Any

import jax

from examples import trace_data
from experiments import common
from experiments.meta import measuring


def tune(data: dict[str, Any], size: trace_data.Size) -> dict[str, Any]:
    """For the classifier's own dev loss, so that the choice favours no method of tracing."""
    tried = {}

    @functools.cache
    def merit(rates: tuple[float, ...]) -> float:
        run = trace_data.new_run(data["train"], size, measuring.TUNING_SEED, *rates)
        tried[rates[0]] = float(
            trace_data.row_losses(trace_data.trained(trace_data.ones(run), run), data["dev"]).mean()
        )
        return -tried[rates[0]]

    return {"rate": measuring.climb((trace_data.RATE,), merit)[0], "tried": tried}


def time_one_trace(run: trace_data.Run, row: trace_data.Rows) -> dict[str, Any]:
    weights = trace_data.ones(run)
    params = trace_data.trained(weights, run)
    calls = {
        "exact": lambda: trace_data.exact_harm(run, row).block_until_ready(),
        "gradient similarity": lambda: jax.block_until_ready(trace_data.similarities(params, run.rows, row)),
        "training": lambda: jax.block_until_ready(trace_data.trained(weights, run)),
    }
    return {"seconds": measuring.seconds(calls, rounds=3, repeats=1)}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--quick", action="store_true", help="Use the example's small size.")
    options = parser.parse_args()
    size = trace_data.QUICK if options.quick else trace_data.Size()
    data, path = trace_data.load(options.data, size), options.out / "meta_trace_data.json"
    result = common.load(path)
    if not result:
        result = {"machine": common.machine(), "size": size._asdict(), **tune(data, size), "runs": []}
        run = trace_data.new_run(data["train"], size, measuring.TUNING_SEED, result["rate"])
        result |= time_one_trace(run, data["dev"].take(slice(1)))
    if result["size"] != size._asdict():
        parser.error(f"{path} holds results of another size; give another --out")

    for seed in measuring.SEEDS[len(result["runs"]) :]:
        run = trace_data.new_run(data["train"], size, seed, result["rate"])
        changes = trace_data.check_by_retraining(run, data["test"], size, seed)
        found = {
            "accuracy": trace_data.accuracy(trace_data.trained(trace_data.ones(run), run), data["test"]),
            "lds": {str(share): trace_data.rank_correlations(each) for share, each in changes.items()},
            "cleaning": trace_data.find_flipped_labels(run, data["dev"], data["test"], seed),
        }
        print(f"seed {seed}: {found}", flush=True)
        result["runs"].append(found)
        common.save(path, result, indent=None)
        if seed == measuring.SEEDS[0]:
            trace_data.plot(changes[trace_data.DROPPED_SHARES[1]], path.with_suffix(".png"))


if __name__ == "__main__":
    main()
