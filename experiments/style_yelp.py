"""The README's three commands, timed and scored, beside no adaptation and no meta stage. Resumable.

    python -m experiments.style_yelp DATA WORK --scorer SCRIPT

DATA holds the domains amazon, imdb, yahoo and yelp; WORK gets the runs. SCRIPT takes a test file and an output
file, and prints a name followed by pairs of metric and value.
"""

import argparse
import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from dam_jax.training import runs
from experiments import common

SHOTS = 4440
RESULT = common.RESULTS / "style_yelp.json"


def time_in_steps(run: Path) -> dict[str, Any]:
    return {
        stage: {"steps": len(each), "seconds": round(sum(each), 1)} for stage, each in common.step_seconds(run).items()
    }


def stage_one_only(trained: Path, folder: Path) -> None:
    """Starts a run without a meta stage from the trained run's stage 1, which would come out the same."""
    run = runs.read(trained)
    shutil.copytree(trained / "checkpoints" / "pretrain", folder / "checkpoints" / "pretrain", dirs_exist_ok=True)
    changes = {"settings": run.settings | {"meta_steps": 0}, "stages": run.stages | {"meta": 0}, "finished": False}
    runs.write(folder, dataclasses.replace(run, **changes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--scorer", type=Path, required=True)
    parser.add_argument("--rows", nargs="*", default=["daml", "daml_0_shots", "no_meta"])
    options = parser.parse_args()
    work, yelp = options.work, options.data / "yelp"
    sources = [options.data / name for name in ("amazon", "imdb", "yahoo")]
    result = common.load(RESULT) | {"machine": common.machine(), "seed": 0}

    def once(name: str, run: Path, *command: object) -> None:
        if not ((run / "run.json").exists() and runs.read(run).finished):
            seconds, _ = common.dam("style", *command, "--out", run)
            stepped = (run / "metrics.jsonl").exists()
            result[name] = {"seconds": seconds, "stages": time_in_steps(run) if stepped else {}}
            common.save(RESULT, result)

    once("train", work / "sources", "train", *sources, "--model", "t5-small")
    for row in options.rows:
        parent = work / "sources"
        if row == "no_meta":
            parent = work / "stage_one"
            stage_one_only(work / "sources", parent)
            (work / "no_meta.toml").write_text("meta_steps = 0\n")
            common.dam(
                "style", "train", *sources, "--model", "t5-small", "--config", work / "no_meta.toml", "--out", parent
            )
        once(f"adapt_{row}", work / row, "adapt", parent, yelp, "--shots", 0 if row == "daml_0_shots" else SHOTS)
        outputs = work / f"{row}.txt"
        seconds, printed = common.dam("style", "evaluate", work / row, yelp, "--json", "--outputs", outputs)
        (scores,) = common.score(options.scorer, yelp / "test.jsonl", [outputs])
        result[f"evaluate_{row}"] = {"seconds": seconds, "scorer": scores, "own": json.loads(printed)}
        common.save(RESULT, result)


if __name__ == "__main__":
    main()
