"""The README's three commands timed and scored, and the speed of `transfer`. Resumable.

    python -m experiments.style.headline DATA WORK --target yelp [--loss infill] [--config FILE] [--adapt-config FILE]

DATA holds the domains amazon, imdb, yahoo and yelp; WORK gets the runs. `experiments.style.score` gives the figures.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dam_jax.data import domains
from dam_jax.runs import manifest
from experiments import common


def time_in_steps(run: Path) -> dict[str, Any]:
    seconds = common.step_seconds(run) if (run / "metrics.jsonl").exists() else {}
    return {stage: {"steps": len(each), "seconds": round(sum(each), 1)} for stage, each in seconds.items()}


def transferred(run: Path, target: Path, work: Path, scorer: Path) -> dict[str, Any]:
    """The whole command, with its start-up and the default `--min-score`, on test sentences of the other label."""
    rows, seconds, rewritten = domains.read_split(target, "test"), 0.0, {}
    for label in domains.labels_of(rows):
        texts = [row.text for row in rows if row.label != label]
        (work / "lines.txt").write_text("".join(text + "\n" for text in texts), "utf-8")
        own_seconds, printed = common.dam("style", "transfer", run, work / "lines.txt", "--to", label)
        seconds, rewritten = seconds + own_seconds, rewritten | dict(zip(texts, printed.splitlines()))
    (work / "transferred.txt").write_text("".join(rewritten[row.text] + "\n" for row in rows), "utf-8")
    (scores,) = common.score(scorer, target / "test.jsonl", [work / "transferred.txt"])
    speed = {"sentences": len(rows), "seconds": round(seconds, 1), "per_second": round(len(rows) / seconds, 1)}
    return speed | {"scorer": scores}


def table(results: Mapping[str, dict[str, Any]]) -> str:
    """Of Yelp's results, by the student's name. With the label is `evaluate`, and without it `transfer`."""
    rows = []
    for student, result in results.items():
        for label, measured in {"given": result["evaluate"], "not given": result["transfer"]}.items():
            scorer, own = measured["scorer"], measured.get("own", {})
            figures = (
                *(scorer[name] for name in ("acc", "bleu1", "g")),
                own.get("s_acc"),
                own.get("j"),
                scorer["same"],
            )
            cells = ("-" if each is None else f"{each:.1f}" for each in (*figures, measured.get("per_second")))
            rows.append([student, label, *cells])
    header = ("Student", "Own label", "Accuracy", "BLEU", "g", "S-Acc", "J", "Unchanged, %", "Sentences a second")
    return common.table(header, rows)


def main() -> None:
    parser = common.style_parser(__doc__)
    parser.add_argument("--target", choices=("yelp", "amazon"), default="yelp")
    parser.add_argument("--loss", choices=("made-pairs", "infill"), default="made-pairs")
    parser.add_argument("--model", help="Another student than the default. Its result has a file of its own.")
    parser.add_argument("--reuse-drafts", type=Path, metavar="OTHER_WORK", help="Its times then leave out drafting.")
    parser.add_argument("--adapt-config", type=Path, help="Settings for `adapt`. Unknown flags go to `train`.")
    options, training_flags = parser.parse_known_args()
    name, target, work = options.target, options.data / options.target, options.work / options.target / options.loss
    student = f"_{Path(options.model).name}" if options.model else ""
    path = options.out / f"style_{name}_{options.loss}{student}.json"
    training_flags += ["--model", options.model] if options.model else []
    result = common.load(path) | {"machine": common.machine(), "seed": 0}

    def once(run: Path, command: str, *arguments: object) -> None:
        if not ((run / "run.json").exists() and manifest.read(run).finished):
            before = sum(stage["seconds"] for stage in time_in_steps(run).values())  # of a run that is resumed
            earlier = options.reuse_drafts and options.reuse_drafts / run.relative_to(options.work)
            reused = ("--reuse-drafts", earlier) if earlier else ()
            seconds, _ = common.dam("style", command, *arguments, *reused, "--out", run)
            timed = {"seconds": round(before + seconds, 1), "with_drafting": not earlier}
            result[command] = timed | {"stages": time_in_steps(run)}
            common.save(path, result)

    once(work / "sources", "train", *common.sources_for(options.data, name), "--loss", options.loss, *training_flags)
    adapting_flags = ("--config", options.adapt_config) if options.adapt_config else ()
    once(work / "adapted", "adapt", work / "sources", target, "--shots", common.ONE_PERCENT[name], *adapting_flags)
    outputs = work / "outputs.txt"
    flags = ("--min-score", 0, "--json", "--outputs", outputs, "--force")
    seconds, printed = common.dam("style", "evaluate", work / "adapted", target, *flags)
    (scores,) = common.score(options.scorer, target / "test.jsonl", [outputs])
    result["settings"] = manifest.read(work / "adapted").settings
    result["steps"] = time_in_steps(work / "sources") | time_in_steps(work / "adapted")
    result["evaluate"] = {"seconds": seconds, "scorer": scores, "own": json.loads(printed)}
    common.save(path, result)
    if name == "yelp":
        common.save(path, result | {"transfer": transferred(work / "adapted", target, work, options.scorer)})


if __name__ == "__main__":
    main()
