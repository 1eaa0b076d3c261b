"""`dam select` on Yelp sentences of which a fifth have the wrong sentiment, beside other ways to drop a fifth.

    python -m experiments.attribution.selection DATA WORK

Dev rows guide the selection, and test rows evaluate it. Every method then trains on the same batches, in an order that
the selection never saw, and the kept rows take over the weight of the others. Repeating the command resumes it.
"""

from pathlib import Path
from typing import Any

import numpy as np

from dam_jax.attribution import selection, tables, tuning
from dam_jax.attribution.settings import Settings
from dam_jax.data import Corpus
from dam_jax.training import machine
from experiments import common
from experiments.attribution import samples
from experiments.meta.report import spread

CORRUPTED_SHARE = 0.2
_OPPOSITE = {" positive": " negative", " negative": " positive"}


def measure(options: Any, seed: int) -> dict[str, dict[str, float]]:
    def rows(name: str, records: list[samples.Record]) -> list[tables.Row]:
        path = samples.write(options.work / f"{name}_{seed}.jsonl", records)
        return tables.read(Corpus(str(path)), "train", tables.ColumnNames())

    rng, train = np.random.default_rng(seed), samples.reviews(options.data, "train", options.rows, seed)
    is_corrupted = rng.permutation(len(train)) < CORRUPTED_SHARE * len(train)
    train = [
        record | {"completion": _OPPOSITE[record["completion"]]} if flips else record
        for record, flips in zip(train, is_corrupted)
    ]
    guide = samples.reviews(options.data, "dev", options.queries, seed)
    scoring = samples.reviews(options.data, options.split, options.test_rows, seed + 100)
    job = tuning.Tuning(Settings(options.model, seed=seed), rows("train", train), rows("queries", guide + scoring))
    job.queries, test = job.queries[: len(guide)], job.queries[len(guide) :]
    selected, everything = (
        selection.select(job, selection.Request(CORRUPTED_SHARE, held_out=0)),
        np.ones(len(train), bool),
    )
    with tuning.precision():
        on_all = selection.trained_on(job, everything, selected.eps_root)
        training_losses = job.losses_of(on_all, tuning.pack_separately(job.examples))
        methods = {
            "nothing": everything,
            "`dam select`": selected.is_kept,
            "highest training loss": selection.without_the_highest(training_losses, everything, CORRUPTED_SHARE),
            "chance": selection.without_the_highest(rng.random(len(train)), everything, CORRUPTED_SHARE),
            "knowing the corrupted rows": ~is_corrupted,
        }
        found = {}
        for name, is_kept in methods.items():
            params = on_all if is_kept.all() else selection.trained_on(job, is_kept, selected.eps_root)
            loss = job.losses_of(params, tuning.pack_as_one(test))[0]
            found[name] = {"loss": round(loss, 5), "found": round(float(np.mean(~is_kept[is_corrupted])), 4)}
    return found


def table(result: dict[str, Any]) -> str:
    runs = list(result["runs"].values())
    rows = [
        [name, spread((run[name]["loss"] for run in runs), 3), spread(100 * run[name]["found"] for run in runs)]
        for name in runs[0]
    ]
    return common.table(["Rows dropped by", "Held-out loss, nats a token", "Corrupted rows found, %"], rows)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", choices=("dev", "test"), default="test", help="Of the rows that score.")
    for name, default in {"rows": 800, "queries": 100, "test-rows": 500}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    machine.keep_freed_memory()
    machine.cache_compilations()
    path = options.out / "attribution_selection.json"
    result = {"runs": {}} | common.resumed(path, options, "model", "split", "rows", "queries", "test_rows")
    for seed in (seed for seed in options.seeds if str(seed) not in result["runs"]):
        result["runs"][str(seed)] = measure(options, seed)
        print(seed, result["runs"][str(seed)], flush=True)
        common.save(path, result)
    if len(result["runs"]) > 1:
        print(table(result))


if __name__ == "__main__":
    main()
