"""Meta-learns some late MLPs of a pretrained language model, so that it learns from a passage as it reads it.

This is end-to-end test-time training (Tandon et al. 2025). The model sees one chunk of a passage at a time. After it
has predicted a chunk, those MLPs take a gradient step on it, and their weights are its only memory of that chunk.
Meta-training minimises the loss over the whole passage, differentiating through the steps exactly or to first order.
The baselines are the pretrained model and a fine-tuned one, each with and without steps. All get the same training
time, and are tested on unseen topics.

    python examples/train_at_test_time.py FOLDER

FOLDER has a folder for each of at least five topics, with a train.jsonl.gz in which each line is {"text": ...}. Of
every five topics, in the order of their names, one is held out as dev and one as test.
"""

import argparse
import gzip
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dam_jax import meta, models, training
from dam_jax.models import language


class Size(NamedTuple):
    seconds: float = 60  # of training, for each arm, without compiling
    chunks: int = 6  # in a passage
    tokens: int = 32  # in a chunk
    layers: int = 4  # whose MLPs take the steps
    layers_after: int = 3  # which stay frozen: SmolLM2's last MLPs tolerate only steps too small to help
    held_out_passages: int = 24  # of dev, and of test


class Arm(NamedTuple):
    method: str | None  # of the meta-gradient; None is plain fine-tuning
    outer_rate: float  # Adam's learning rate; at zero the model stays as it was pretrained
    inner_rate: float  # the learning rate of the steps while reading


QUICK = Size(seconds=3, chunks=3, tokens=16, layers=1, layers_after=0, held_out_passages=4)
MODEL = "HuggingFaceTB/SmolLM2-135M"
ARMS = {
    "exact": Arm("auto", 3e-4, 3.0),
    "first order": Arm("first_order", 3e-4, 3.0),
    "fine-tuned": Arm(None, 3e-4, 3.0),
    "pretrained": Arm(None, 0, 3.0),
}
KEY = jax.random.key(0)  # the loss draws no random numbers


class Reader:
    """A passage is a `language.Batch` whose rows are its chunks."""

    def __init__(self, name: str, size: Size) -> None:
        self.model, self.size = models.load(name).on_device(), size
        self.loss = language.loss(self.model)
        end = self.model.config.layers - size.layers_after
        self.mask = language.select(self.model, layers=slice(max(end - size.layers, 0), end), parts=("mlp",))
        self._reading_loss = jax.jit(self.reading_loss)

    def reading_loss(self, params: Any, passage: language.Batch, rate: float, method: str = "auto") -> jax.Array:
        """Each chunk is scored before it is learned."""
        learner = meta.learner(self.loss, rate, mask=self.mask, method=method)
        return learner.run(learner.init(params), passage, KEY)[1].inner_losses.mean()

    def perplexity(self, params: Any, passages: list[language.Batch], rate: float) -> float:
        return float(np.exp(np.mean([self._reading_loss(params, passage, rate) for passage in passages])))

    def train(self, arm: Arm, passages: list[language.Batch], seed: int, limit: float) -> tuple[Any, int]:
        """For `limit` seconds. Returns the weights, averaged over about the last quarter, and the updates taken."""
        if not arm.outer_rate:
            return self.model.params, 0

        def objective(params: Any, passage: language.Batch, key: jax.Array) -> jax.Array:
            if arm.method is None:
                return self.loss(params, passage, key)
            return self.reading_loss(params, passage, arm.inner_rate, arm.method)

        order, seconds = np.random.default_rng(seed).permutation(len(passages)), []
        params = training.train(
            jax.value_and_grad(objective),
            self.model.params,
            lambda step: (passages[order[step % len(order)]],),
            KEY,
            optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.inject_hyperparams(optax.adam)(arm.outer_rate)),
            steps=None,
            mask=self.mask,
            average=4,
            log=lambda step, metrics: seconds.append(metrics["seconds"]),
            stop_early=lambda: sum(seconds[1:]) > limit,  # the first step compiles
        )
        return params, len(seconds)


def load(folder: Path, reader: Reader) -> dict[str, list[language.Batch]]:
    """The opening of each post that is long enough, by split."""
    size, data = reader.size, {"train": [], "dev": [], "test": []}
    splits = itertools.cycle(["train", "dev", "train", "test", "train"])
    for path, split in zip(sorted(folder.glob("*/train.jsonl.gz")), splits):
        for line in filter(bytes.strip, gzip.decompress(path.read_bytes()).splitlines()):
            tokens, scored = language.chunks(reader.model, json.loads(line)["text"], size.tokens)
            if len(tokens) > size.chunks:
                data[split].append(language.Batch(tokens[: size.chunks], scored[: size.chunks]))
    for split, own in data.items():
        if len(own) < size.held_out_passages:
            raise SystemExit(f"{folder} has {len(own)} long posts for {split}, and {size.held_out_passages} are needed")
        np.random.default_rng(0).shuffle(own)
    return data | {split: data[split][: size.held_out_passages] for split in ("dev", "test")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="A Llama, a Qwen or a GPT-2.")
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    reader = Reader(options.model, QUICK if options.quick else Size())
    data = load(options.folder, reader)
    for name, arm in ARMS.items():
        params, updates = reader.train(arm, data["train"], options.seed, reader.size.seconds)
        for way, rate in (("with", arm.inner_rate), ("without", 0.0)):
            found = reader.perplexity(params, data["test"], rate)
            print(f"{name}, {way} steps: after {updates} updates, test perplexity {found:.2f}", flush=True)


if __name__ == "__main__":
    main()
