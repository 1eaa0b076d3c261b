"""Time and peak memory of reading and batching a domain, at its own size and at ten times that.

    python -m experiments.style.reading_scale DOMAIN WORK

The larger corpus has each row ten times, each with another word added, so that no two texts are equal. Each size has
its own process, which takes the path of `dam style train --strategy in-domain --shots all` with t5-small, and draws
1,000 batches in place of its steps.
"""

import dataclasses
import json
import multiprocessing
import shutil
import time
from pathlib import Path
from typing import Any
from unittest import mock

from dam_jax.data import domains
from experiments import common

ENDINGS = ("", "so", "now", "here", "too", "then", "today", "again", "though", "indeed")
BATCHES = 1000


def measure(corpus: Path, out: Path, model: str) -> dict[str, float]:
    from dam_jax import style
    from dam_jax.training import loop

    started = time.perf_counter()
    domains.read_split(corpus, "train")
    found = {"read_seconds": time.perf_counter() - started}

    def draw_only(stage: loop.Stage, state: Any, *_: object) -> Any:
        found["ready_seconds"] = time.perf_counter() - started
        for step in range(BATCHES):
            stage.batch_at(step)
        found["batch_seconds"] = time.perf_counter() - started - found["ready_seconds"]
        found["peak_gb"] = common.peak_resident_bytes() / 1e9
        return state

    settings = dataclasses.replace(style.Settings(loss="infill"), strategy="in-domain", meta_steps=0, reranker="none")
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    with mock.patch.object(loop, "train", draw_only):
        style.train([], out, model=model, settings=settings, target=corpus, shots="all")
    return {name: round(value, 2) for name, value in found.items()}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("domain", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="t5-small")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows, sizes = domains.read_split(options.domain, "train"), {}
    for times in (1, len(ENDINGS)):
        corpus = options.work / f"times_{times}.jsonl"
        with corpus.open("w", encoding="utf-8") as file:
            for ending in ENDINGS[:times]:
                file.writelines(json.dumps({"text": f"{row.text} {ending}", "label": row.label}) + "\n" for row in rows)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            sizes[times * len(rows)] = pool.apply(measure, (corpus, options.work / "run", options.model))
        print(sizes, flush=True)
    common.save(options.out / "reading_scale.json", {"machine": common.machine(), "rows": sizes})


if __name__ == "__main__":
    main()
