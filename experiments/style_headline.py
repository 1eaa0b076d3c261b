"""The README's three commands timed and scored, and the speed of `transfer`. Resumable.

    python -m experiments.style_headline DATA WORK --target yelp [--loss infill] [--config FILE.toml]

DATA holds the domains amazon, imdb, yahoo and yelp; WORK gets the runs. `experiments.score` gives the figures.
"""

import json
from pathlib import Path
from typing import Any

from dam_jax.data import domains
from dam_jax.training import runs
from experiments import common


def time_in_steps(run: Path) -> dict[str, Any]:
    seconds = common.step_seconds(run) if (run / "metrics.jsonl").exists() else {}
    return {stage: {"steps": len(each), "seconds": round(sum(each), 1)} for stage, each in seconds.items()}


def transfer_speed(run: Path, target: Path, work: Path) -> dict[str, Any]:
    """The whole command, start-up included, on test sentences that all have the other label."""
    rows, seconds = domains.read_split(target, "test"), 0.0
    for label in domains.labels_of(rows):
        (work / "lines.txt").write_text("".join(row.text + "\n" for row in rows if row.label != label), "utf-8")
        seconds += common.dam("style", "transfer", run, work / "lines.txt", "--to", label)[0]
    return {"sentences": len(rows), "seconds": round(seconds, 1), "per_second": round(len(rows) / seconds, 1)}


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("--target", choices=("yelp", "amazon"), default="yelp")
    parser.add_argument("--loss", choices=("made-pairs", "infill"), default="made-pairs")
    options, training_flags = parser.parse_known_args()
    name, target, work = options.target, options.data / options.target, options.work / options.target / options.loss
    path = options.out / f"style_{name}_{options.loss}.json"
    result = common.load(path) | {"machine": common.machine(), "seed": 0}

    def once(run: Path, command: str, *arguments: object) -> None:
        if not ((run / "run.json").exists() and runs.read(run).finished):
            before = sum(stage["seconds"] for stage in time_in_steps(run).values())  # of a run that is resumed
            seconds, _ = common.dam("style", command, *arguments, "--out", run)
            result[command] = {"seconds": round(before + seconds, 1), "stages": time_in_steps(run)}
            common.save(path, result)

    once(work / "sources", "train", *common.sources_for(options.data, name), "--loss", options.loss, *training_flags)
    once(work / "adapted", "adapt", work / "sources", target, "--shots", common.ONE_PERCENT[name])
    outputs = work / "outputs.txt"
    seconds, printed = common.dam("style", "evaluate", work / "adapted", target, "--json", "--outputs", outputs)
    (scores,) = common.score(options.scorer, target / "test.jsonl", [outputs])
    result["settings"] = runs.read(work / "adapted").settings
    result["evaluate"] = {"seconds": seconds, "scorer": scores, "own": json.loads(printed)}
    common.save(path, result)
    if name == "yelp":
        common.save(path, result | {"transfer": transfer_speed(work / "adapted", target, work)})


if __name__ == "__main__":
    main()
