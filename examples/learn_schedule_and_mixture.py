"""Learns a learning rate for each step, and how much to weigh each topic, by differentiating a whole fine-tuning.

    python examples/learn_schedule_and_mixture.py FOLDER

FOLDER has a folder for each topic, with train.jsonl.gz and test.jsonl.gz. Each line of those is {"text": ...}. The
model trains on the first few topics, and is to do well on the first. Some of that topic's training posts are set
aside as the queries whose loss is minimised, and its test posts are only used to report the result.
"""

import argparse
import gzip
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dam_jax import models, training
from dam_jax.models import language


class Size(NamedTuple):
    topics: int = 4  # each step has one row of each
    steps: int = 24
    tokens: int = 32
    held_out: int = 16  # the number of query posts, and of test posts
    rounds: int = 8


QUICK = Size(steps=5, tokens=16, held_out=2, rounds=3)
FIRST_RATE, EPS_ROOT = 1e-3, 1e-6
OUTER_OPTIMIZER = optax.adam(0.2)


def posts(topic: Path, split: str, count: int) -> list[str]:
    lines = gzip.decompress((topic / f"{split}.jsonl.gz").read_bytes()).splitlines()
    if len(lines) < count:
        raise SystemExit(f"{topic} has {len(lines)} posts in {split}, and {count} are needed")
    return [json.loads(line)["text"] for line in lines[:count]]


def optimizer(hyper: dict[str, jax.Array]) -> optax.GradientTransformation:
    return optax.adam(lambda step: jnp.exp(hyper["log_rates"][step]), eps_root=EPS_ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    options = parser.parse_args()
    size, key = QUICK if options.quick else Size(), jax.random.key(0)
    topics = [path.parent for path in sorted(options.folder.glob("*/train.jsonl.gz"))][: size.topics]
    if not topics:
        raise SystemExit(f"{options.folder} has no folder with a train.jsonl.gz")

    model = language.with_lora(models.load(options.model), key=key).on_device()
    by_topic = [posts(topic, "train", size.steps + size.held_out) for topic in topics]
    texts = [*zip(*(item[: size.steps] for item in by_topic)), by_topic[0][size.steps :]]
    texts.append(posts(topics[0], "test", size.held_out))
    *batches, guide, test = (language.encode(model, item, size.tokens, truncate=True) for item in texts)
    terms, loss = language.loss_terms(model), jax.jit(language.loss(model))

    def losses(params: Any, batch: language.Batch, key: jax.Array, hyper: dict[str, jax.Array]) -> jax.Array:
        return len(topics) * jax.nn.softmax(hyper["mixture"])[:, None] * terms(params, batch, key)

    def measure(params: Any) -> jax.Array:
        return loss(params, guide, key)

    hyper = {"log_rates": jnp.full(size.steps, np.log(FIRST_RATE), "float32"), "mixture": jnp.zeros(len(topics))}
    mask, state = language.select(model, parts=("lora",)), OUTER_OPTIMIZER.init(hyper)
    run = training.record(losses, model.params, batches, key, optimizer=optimizer, hyper=hyper, mask=mask)
    for number in range(size.rounds + 1):
        if number:
            changes, state = OUTER_OPTIMIZER.update(run.grad(measure, wrt=("hyper",))["hyper"], state)
            hyper = optax.apply_updates(hyper, changes)
            run = run.rerecord(hyper=hyper)
        shares = ", ".join(f"{topic.name} {item:.0%}" for topic, item in zip(topics, jax.nn.softmax(hyper["mixture"])))
        print(f"round {number}: test loss {loss(run.params, test, key):.4f}; {shares}", flush=True)
    print("learning rates:", *(f"{rate:.1e}" for rate in np.exp(hyper["log_rates"])))


if __name__ == "__main__":
    main()
