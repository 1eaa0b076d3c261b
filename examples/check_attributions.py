"""Scores each training row for a few queries, and checks the scores by training again without random rows.

    python examples/check_attributions.py FOLDER

FOLDER has a folder for each topic, with train.jsonl.gz and test.jsonl.gz. Each line of those is {"text": ...}. The
check runs twice: with an `eps_root` that makes training smooth, and with one that is far too small.
"""

import argparse
import gzip
import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

from dam_jax import models, training
from dam_jax.models import language


class Size(NamedTuple):
    steps: int = 30
    rows: int = 4  # in a step
    tokens: int = 24
    queries: int = 4
    retrainings: int = 12


QUICK = Size(steps=8, tokens=16, queries=2, retrainings=8)
LEARNING_RATE, TINY_EPS_ROOT = 1e-3, 1e-16


def posts(folder: Path, split: str, count: int) -> list[str]:
    files = [gzip.decompress(path.read_bytes()) for path in sorted(folder.glob(f"*/{split}.jsonl.gz"))]
    found = [json.loads(line)["text"] for file in files for line in file.splitlines()]
    if len(found) < count:
        raise SystemExit(f"{folder}/*/{split}.jsonl.gz has {len(found)} posts, and {count} are needed")
    return [found[number] for number in np.random.default_rng(0).permutation(len(found))[:count]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--eps-root", type=float, default=1e-5, help="About ten times the mean squared gradient.")
    options = parser.parse_args()
    size, key = QUICK if options.quick else Size(), jax.random.key(0)

    model = language.with_lora(models.load(options.model), key=key).on_device()
    rows, asked = posts(options.folder, "train", size.steps * size.rows), posts(options.folder, "test", size.queries)
    by_step = [rows[first : first + size.rows] for first in range(0, len(rows), size.rows)]
    *batches, queries = (language.encode(model, texts, size.tokens, truncate=True) for texts in (*by_step, asked))
    terms, measure = language.loss_terms(model), language.loss(model)

    run = training.record(
        lambda params, batch, key, eps_root: terms(params, batch, key),
        model.params,
        batches,
        key,
        optimizer=lambda eps_root: optax.adam(LEARNING_RATE, eps_root=eps_root),
        hyper=options.eps_root,
        mask=language.select(model, parts=("lora",)),
    )
    scores = run.grad(measure, queries=queries)["weights"]  # [steps, rows, tokens, queries]
    of_the_first = scores[..., 0].sum(-1).ravel()
    print(f"query: {asked[0][:80]!r}")
    for row in np.argsort(of_the_first)[:3]:
        print(f"helped by {-of_the_first[row]:.5f}: {rows[row][:80]!r}")

    smooth = run.verify(measure, size.retrainings, queries=queries, scores=scores)
    rough = run.rerecord(hyper=TINY_EPS_ROOT).verify(measure, size.retrainings, queries=queries)
    for eps_root, result in ((options.eps_root, smooth), (TINY_EPS_ROOT, rough)):
        print(
            f"eps_root {eps_root:g}: LDS {result.lds:.3f}, and the true changes are {result.scale:.2f} of the predicted"
        )


if __name__ == "__main__":
    main()
