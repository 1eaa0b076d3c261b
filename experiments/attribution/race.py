"""Times `dam attribute` beside bergson's MAGIC, from the start of each command to its end, with no check.

    python -m experiments.attribution.race DATA WORK --bergson PYTHON

Both train the same LoRA adapters on every matrix of every layer, in float32, with the same optimiser and steps.
bergson keeps every checkpoint, which is its fastest way. We start with an empty compilation cache.

`dam` evens out its batches' lengths. So that the scores can be compared, it runs the job with many queries again, on
bergson's batches. The same command resumes.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

from dam_jax import models
from dam_jax.models import language
from experiments import common
from experiments.attribution import peer, samples

BATCH_SIZE, RANK, LEARNING_RATE, EPS_ROOT, SEED = 8, 8, 5e-4, 1e-6, 0


class Job(NamedTuple):
    queries: int
    steps: int  # enough for bergson to take ten minutes on two cores


JOBS = {"one query": Job(1, 120), "sixteen queries": Job(16, 12)}


def theirs(python: Path, model: str, train: Path, queries: Path, work: Path) -> tuple[float, np.ndarray]:
    start = language.with_lora(models.load(model), RANK, key=jax.random.key(SEED))
    settings = {
        "run_path": str(work / "bergson"),
        "model": str(peer.save_adapter(start, model, work / "adapter")),
        "tokenizer": model,
        "data": {"dataset": str(train)},
        "query": {"dataset": str(queries)},
        "lr_schedule": {"lr": LEARNING_RATE, "lr_scheduler_type": "linear"},
        **{"batch_size": BATCH_SIZE, "seed": SEED, "eps_root": EPS_ROOT, "weight_decay": 0.0},
        **{"adam_beta1": 0.9, "adam_beta2": 0.999, "save_mode": "all", "wandb_project": "", "overwrite": True},
    }
    del start
    found = peer.run(python, "magic", settings, work / "bergson")
    shutil.rmtree(work / "bergson")
    return found


def ours(model: str, train: Path, queries: Path, *flags: str) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory(dir=train.parent) as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/cache"
        seconds, _ = common.dam(
            *("attribute", train, queries, "--model", model, "--out", f"{folder}/out", "--no-check", *flags),
            *("--batch-size", BATCH_SIZE, "--rank", RANK, "--learning-rate", LEARNING_RATE, "--warmup", 0),
            *("--eps-root", EPS_ROOT, "--seed", SEED),
        )
        return seconds, np.load(f"{folder}/out/scores.npy")


def measure(job: Job, options: Any, found: dict[str, Any], part: str) -> None:
    work = options.work / f"{job.queries}x{job.steps}"
    rows = samples.newsgroups(options.data, "train", job.steps * BATCH_SIZE, SEED)
    train = samples.write(work / "train.jsonl", rows)
    queries = samples.write(work / "queries.jsonl", samples.newsgroups(options.data, "test", job.queries, SEED))
    if part == "bergson":
        found[part] = theirs(options.bergson, options.model, train, queries, work)[0]
    elif part == "ours":
        found[part] = ours(options.model, train, queries)[0]
        lengths = [len(own.ids) for own in models.load(options.model).tokenizer.encode_batch([r["text"] for r in rows])]
        found["tokens a row"] = {"least": min(lengths), "mean": round(np.mean(lengths), 1), "most": max(lengths)}
    else:
        order = np.random.default_rng(SEED).permutation(len(rows))  # as the datasets library shuffles
        shuffled = samples.write(work / "shuffled.jsonl", [rows[number] for number in order])
        seconds, scores = ours(options.model, shuffled, queries, "--no-shuffle")
        pairs = zip(scores.T, np.load(work / "bergson.npy")[order].T)
        found[part] = {"seconds": seconds, "spearman": [float(stats.spearmanr(*pair).statistic) for pair in pairs]}


def table(result: dict[str, Any]) -> str:
    rows = [
        [
            *(f"{job[name]:,.0f}" for name in ("queries", "steps", "bergson", "ours")),
            f"{job['bergson'] / job['ours']:.1f}x",
        ]
        for job in result["jobs"].values()
        if "bergson" in job and "ours" in job
    ]
    return common.table(["Queries", "Steps", "bergson, s", "`dam attribute`, s", "Speed-up"], rows)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--bergson", type=Path, required=True, metavar="PYTHON", help="Of bergson's environment.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", default=["bergson", "ours", "same batches"], metavar="PART")
    options = parser.parse_args()
    path = options.out / "attribution_race.json"
    result = {"model": options.model, "jobs": {}} | common.load(path)
    for part in options.only:
        for name, job in JOBS.items():
            found = result["jobs"].setdefault(name, job._asdict())
            if part not in found and (part != "same batches" or job.queries > 1):
                measure(job, options, found, part)
                common.save(path, result | {"machine": common.machine()})
    print(table(result))


if __name__ == "__main__":
    main()
