"""Trains on a corpus of pairs with default settings, from all of them and from a few, and scores the rewrites.

    python -m experiments.style.pairs CORPUS WORK [--pairs all 100] [--split dev]

CORPUS is a folder whose dev and test rows have `to` and `references`. If its training rows have none, the model
distils its pairs. WORK gets the runs, and a stopped one resumes. Further flags go to `dam style train`.
"""

import json
from pathlib import Path
from typing import Any

from dam_jax.data import domains
from dam_jax.runs import manifest
from experiments import common


def measure(corpus: Path, run: Path, pairs: str, split: str, scorer: Path, flags: list[str]) -> dict[str, Any]:
    data = [corpus] if pairs == "all" else ["--target", corpus, "--shots", pairs]
    training_seconds, _ = common.dam("style", "train", *data, "--out", run, *flags)
    rows, inputs, outputs = domains.read_split(corpus, split), run.with_suffix(".in"), run.with_suffix(f".{split}")
    inputs.write_text("".join(row.text + "\n" for row in rows), "utf-8")
    (wanted,) = {row.to for row in rows}
    seconds, printed = common.dam("style", "transfer", run, inputs, "--json", "--to", wanted)
    records = [json.loads(line) for line in printed.splitlines()]
    outputs.write_text("".join(record["text"] + "\n" for record in records), "utf-8")
    judged = common.dam("style", "score", corpus, outputs, "--split", split, "--fluency-model", "none", "--json")[1]
    steps = common.step_seconds(run)
    return {
        "steps": {stage: len(each) for stage, each in steps.items()},
        "minutes": round(sum(map(sum, steps.values())) / 60, 1),
        "command_minutes": round(training_seconds / 60, 1),  # includes distillation; for a resumed run, only the rest
        "dtype": manifest.read(run).settings["dtype"],
        "scorer": common.score(scorer, corpus / f"{split}.jsonl", [outputs])[0],
        "s_acc": json.loads(judged)["s_acc"],
        "failed": 100 * sum(record["status"] == "failed" for record in records) / len(rows),
        "lines_per_second": round(len(rows) / seconds, 1),
    }


def table(result: dict[str, Any]) -> str:
    def row(pairs: str, own: dict[str, Any]) -> list[str]:
        figures = own["scorer"]["bleu1"], own["s_acc"], own["scorer"]["same"], own["failed"], own["lines_per_second"]
        steps = " + ".join(map(str, own["steps"].values()))
        return [pairs, steps, f"{own['minutes']:.0f}", *(f"{figure:.1f}" for figure in figures)]

    header = ("Pairs", "Steps", "Minutes", "BLEU", "S-Acc", "Unchanged", "Failed", "Lines a second")
    return common.table(header, [row(pairs, own) for pairs, own in result["runs"].items()])


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("--pairs", nargs="+", default=["all", "100"], help="How many to learn from, in each run.")
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    options, training_flags = parser.parse_known_args()
    path = options.out / f"pairs_{options.data.name}_{options.split}.json"
    result = {"machine": common.machine(), "seed": 0, "runs": {}} | common.load(path)
    for pairs in options.pairs:
        if pairs not in result["runs"]:
            run = options.work / f"pairs_{pairs}"
            result["runs"][pairs] = measure(options.data, run, pairs, options.split, options.scorer, training_flags)
            common.save(path, result)
    print(table(result))


if __name__ == "__main__":
    main()
