"""Trains a language model that keeps learning from the text that it reads, and tests it on unseen topics.

This is a small version of end-to-end test-time training (Tandon et al. 2025). The model sees only the last few words.
After it has predicted a chunk of words, one MLP takes a gradient step on that chunk, and so remembers the text so far.
Meta-training minimises the loss over the whole passage, differentiating through those steps exactly or to first order.
The baselines are trained without steps, and are then tested with frozen weights or with the same steps.

    python examples/learn_while_reading.py FOLDER

FOLDER has a folder for each of at least five topics, with a train.jsonl.gz in which each line is {"text": ...}. Of
every five topics, in the order of their names, one is held out as dev and one as test.
"""

import argparse
import gzip
import itertools
import json
import math
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from dam_jax import meta, training

Params = dict[str, Any]


class Rates(NamedTuple):
    outer: float  # Adam's learning rate
    inner: float = 0.0  # the inner loop's learning rate


class Size(NamedTuple):
    updates: int = 1800
    vocabulary: int = 1000
    train_words: int = 100_000
    held_out_words: int = 32_768  # of dev, and of test


Data = dict[str, np.ndarray]  # "train" is one run of words; "dev" and "test" are [passages, CHUNKS, CONTEXT + CHUNK]

QUICK = Size(updates=12, vocabulary=100, train_words=2000, held_out_words=512)
METRIC = "perplexity"
ARMS = {
    "exact": Rates(3e-3, 0.1),
    "first-order": Rates(3e-3, 0.1),
    "plain, then steps": Rates(3e-3, 0.1),
    "plain, frozen": Rates(3e-3),
}
CONTEXT, CHUNK, CHUNKS = 3, 16, 16  # the words that the model sees, the words in a step, and the steps in a passage
WIDTH, HIDDEN, TASKS = 64, 128, 4
WEIGHT_DECAY = 0.1


def load(folder: Path, size: Size) -> Data:
    """Word 0 stands for every out-of-vocabulary word."""
    topics = sorted(folder.glob("*/train.jsonl.gz"))
    split_of = dict(zip(topics, itertools.cycle(["train", "dev", "train", "test", "train"])))
    words = {}
    for split, count in (("train", size.train_words), ("dev", size.held_out_words), ("test", size.held_out_words)):
        files = [gzip.decompress(path.read_bytes()) for path in topics if split_of[path] == split]
        posts = [json.loads(line)["text"] for file in files for line in file.splitlines() if line.strip()]
        np.random.default_rng(0).shuffle(posts)
        words[split] = re.findall(r"[\w']+|[.,?!\n]", "\n".join(posts).lower())[: count + CONTEXT]
        if len(words[split]) < count + CONTEXT:
            raise SystemExit(f"the {split} topics of {folder} have {len(words[split])} words, and {count} are needed")
    frequent = Counter(words["train"]).most_common(size.vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(frequent, 1)}
    data = {split: np.array([numbers.get(word, 0) for word in text]) for split, text in words.items()}
    starts = CHUNK * CHUNKS * np.arange(size.held_out_words // (CHUNK * CHUNKS))
    return data | {split: passages(data[split], starts) for split in ("dev", "test")}


def passages(words: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each chunk begins with the CONTEXT words before it."""
    return words[starts[:, None, None] + CHUNK * np.arange(CHUNKS)[:, None] + np.arange(CONTEXT + CHUNK)]


def sample(data: Data, rng: np.random.Generator) -> tuple[np.ndarray, None]:
    """There is no query: each chunk is scored before it is learned."""
    return passages(data["train"], rng.integers(0, len(data["train"]) - CHUNK * CHUNKS - CONTEXT, TASKS)), None


def init(size: Size, seed: int) -> Params:
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)

    def mlp() -> Params:
        return {"up": matrix(WIDTH, HIDDEN), "bias": np.zeros(HIDDEN, np.float32), "down": matrix(HIDDEN, WIDTH)}

    table = matrix(WIDTH, size.vocabulary).T
    return {"table": table, "mix": matrix(CONTEXT * WIDTH, WIDTH), "slow": mlp(), "fast": mlp()}


def loss(params: Params, chunk: jax.Array, key: jax.Array) -> jax.Array:
    """The next-word cross-entropy of one chunk, or of a batch of chunks."""
    seen = params["table"][chunk]
    hidden = jnp.concatenate([seen[..., back : back + CHUNK, :] for back in range(CONTEXT)], -1) @ params["mix"]
    for mlp in (params["slow"], params["fast"]):
        hidden += jax.nn.relu(hidden @ mlp["up"] + mlp["bias"]) @ mlp["down"]
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["table"].T, chunk[..., CONTEXT:]).mean()


def reading_loss(params: Params, passage: jax.Array, rate: float, method: str = "auto") -> jax.Array:
    learner = meta.learner(loss, rate, mask={name: name == "fast" for name in params}, method=method)
    _, info = learner.run(learner.init(params), passage, jax.random.key(0))
    return info.inner_losses.mean()


def task_loss(arm: str, params: Params, passage: jax.Array, query: None, key: jax.Array, rate: float) -> jax.Array:
    if arm.startswith("plain"):
        return loss(params, passage, key)
    return reading_loss(params, passage, rate, "first_order" if arm == "first-order" else "auto")


@jax.jit
def perplexity(params: Params, rate: float, passages: jax.Array) -> jax.Array:
    return jnp.exp(jax.lax.map(lambda passage: reading_loss(params, passage, rate), passages, batch_size=16).mean())


def score(arm: str, params: Params, rates: Rates, passages: np.ndarray) -> float:
    """The frozen arm's inner learning rate is zero."""
    return float(perplexity(jax.device_put(params, jax.devices()[0]), rates.inner, passages))


def begin(arm: str, data: Data, size: Size, seed: int, updates: int) -> tuple[Params, list[Any]]:
    """The initial weights, and each update's support and query."""
    rng = np.random.default_rng(seed)
    return init(size, seed), [sample(data, rng) for _ in range(updates)]


def gradient(arm: str, rate: float) -> Any:
    return meta.value_and_grad(
        lambda *task: task_loss(arm, *task, rate), mesh=jax.sharding.Mesh(jax.devices(), "tasks")
    )


def optimizer(rates: Rates) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rates.outer, b2=0.99, weight_decay=WEIGHT_DECAY))


def train(arm: str, rates: Rates, data: Data, size: Size, seed: int, updates: int, **hooks: Any) -> Params:
    """The weights are averaged over about the last tenth of the updates, in place of learning rate decay."""
    params, batches = begin(arm, data, size, seed, updates)
    options = {"optimizer": optimizer(rates), "steps": updates, "average": 10} | hooks
    return training.train(gradient(arm, rates.inner), params, batches.__getitem__, jax.random.key(seed), **options)


def best_on_dev(arm: str, data: Data, size: Size, seed: int, updates: int) -> tuple[Params, dict[float, float]]:
    """Early stopping: the weights with the best dev score, and all dev scores by elapsed seconds."""
    started, curve, models = time.perf_counter(), {}, []

    def evaluate(count: int, params: Params) -> None:
        curve[time.perf_counter() - started] = score(arm, params, ARMS[arm], data["dev"])
        models.append(params)

    train(arm, ARMS[arm], data, size, seed, updates, evaluate=evaluate, evaluate_every=max(1, updates // 6))
    return models[np.argmin(list(curve.values()))], curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--updates", type=int, help="How many updates each arm gets.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("learn_while_reading.png"))
    options = parser.parse_args()
    size = QUICK if options.quick else Size()
    data, updates = load(options.folder, size), options.updates or size.updates

    panel = Figure(layout="constrained").subplots()
    for arm in options.arms:
        best, curve = best_on_dev(arm, data, size, options.seed, updates)
        print(f"{arm}: test {METRIC} {score(arm, best, ARMS[arm], data['test']):.1f}", flush=True)
        panel.plot(curve.keys(), curve.values(), "o-", label=arm)
    panel.set(xlabel="seconds, with compiling", ylabel=f"dev {METRIC}")
    panel.legend()
    panel.figure.savefig(options.plot)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", math.gcd(TASKS, os.cpu_count() or 1))  # each core takes its own tasks
    main()
