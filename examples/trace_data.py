"""Traces a classifier's predictions to its training rows, by differentiating through the whole training run.

Every row has a weight of 1 in the training loss. The gradient of a test loss in those weights predicts what training
without some rows would do (MAGIC, Ilyas and Engstrom 2025). This script checks those predictions by retraining. Then
it flips a fifth of the labels, and uses the same gradient to find them.

    python examples/trace_data.py FOLDER

FOLDER has a folder for each source of texts, with train.jsonl.gz, dev.jsonl.gz and test.jsonl.gz. Each line of those
is {"text": ..., "label": ...}.
"""

import argparse
import gzip
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from scipy import stats

from dam_jax import meta

Params = dict[str, jax.Array]


class Size(NamedTuple):
    train_rows: int = 8000
    held_out_rows: int = 2000  # of dev, and of test
    vocabulary: int = 4000
    steps: int = 1000
    traced_rows: int = 10  # whose losses are traced to the training rows
    subsets: int = 40  # retrainings for each share of dropped rows


QUICK = Size(train_rows=300, held_out_rows=100, vocabulary=200, steps=100, traced_rows=2, subsets=10)
WIDTH, WORDS_IN_ROW, BATCH = 16, 48, 32
RATE = 0.001
EPS_ROOT = 1e-6  # without it, Adam's root has an infinite slope at zero, and the gradient predicts nothing
DROPPED_SHARES = (0.01, 0.05, 0.2)
FLIPPED_SHARE = 0.2
KEY = jax.random.key(0)  # the loss draws no random numbers


class Rows(NamedTuple):
    words: Any  # [rows, WORDS_IN_ROW]; 0 is padding
    labels: Any

    def take(self, numbers: Any) -> "Rows":
        return Rows(self.words[numbers], self.labels[numbers])


class Run(NamedTuple):
    """All that decides a training run, but the rows' weights."""

    start: Params
    rows: Rows
    order: jax.Array  # [steps, BATCH] row numbers
    rate: float


def load(folder: Path, size: Size) -> dict[str, Rows]:
    records = {}
    for split, count in (("train", size.train_rows), ("dev", size.held_out_rows), ("test", size.held_out_rows)):
        files = sorted(folder.glob(f"*/{split}.jsonl.gz"))
        lines = [line for path in files for line in gzip.decompress(path.read_bytes()).splitlines() if line.strip()]
        if len(lines) < count:
            raise SystemExit(f"{folder}/*/{split}.jsonl.gz has {len(lines)} rows, and {count} are needed")
        records[split] = [json.loads(lines[i]) for i in np.random.default_rng(0).permutation(len(lines))[:count]]

    def words(record: dict[str, str]) -> list[str]:
        return re.findall(r"[\w']+", record["text"].lower())

    frequent = Counter(word for record in records["train"] for word in words(record)).most_common(size.vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(frequent, 1)}
    labels = sorted({record["label"] for split in records.values() for record in split})

    def encode(split: list[dict[str, str]]) -> Rows:
        known = [[numbers[word] for word in words(record) if word in numbers] for record in split]
        padded = [(row + [0] * WORDS_IN_ROW)[:WORDS_IN_ROW] for row in known]
        return Rows(jnp.array(padded), jnp.array([labels.index(record["label"]) for record in split]))

    return {name: encode(split) for name, split in records.items()}


def new_run(rows: Rows, size: Size, seed: int, rate: float = RATE) -> Run:
    rng, count = np.random.default_rng(seed), len(rows.labels)
    start = {
        "table": 0.1 * rng.standard_normal((size.vocabulary, WIDTH)),
        "hidden": rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5,
        "bias": np.zeros(WIDTH),
        "out": rng.standard_normal((WIDTH, int(rows.labels.max()) + 1)) / WIDTH**0.5,
    }
    epochs = np.concatenate([rng.permutation(count) for _ in range(size.steps * BATCH // count + 1)])
    order = epochs[: size.steps * BATCH].reshape(size.steps, BATCH)
    return Run(jax.tree.map(jnp.asarray, start), rows, jnp.asarray(order), rate)


def logits(params: Params, words: jax.Array) -> jax.Array:
    present = (words > 0)[..., None]
    bag = jnp.sum(params["table"][words] * present, -2) / jnp.sqrt(1 + present.sum(-2))
    return jnp.tanh(bag @ params["hidden"] + params["bias"]) @ params["out"]  # tanh, unlike ReLU, is smooth


def row_losses(params: Params, rows: Rows) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, rows.words), rows.labels)


def weighted_loss(params: Params, numbers: jax.Array, key: jax.Array, rows: Rows, weights: jax.Array) -> jax.Array:
    return jnp.mean(weights[numbers] * row_losses(params, rows.take(numbers)))


@jax.jit
def trained(weights: jax.Array, run: Run) -> Params:
    """The model as a differentiable function of the rows' weights."""
    optimizer = optax.adam(optax.linear_schedule(run.rate, 0.0, len(run.order)), eps_root=EPS_ROOT)
    learner = meta.learner(weighted_loss, inner_optimizer=optimizer)
    fit, _ = learner.run(learner.init(run.start), run.order, KEY, run.rows, weights)
    return learner.params(fit)


def ones(run: Run) -> jax.Array:
    return jnp.ones(len(run.rows.labels))


@jax.jit
def exact_harm(run: Run, held_out: Rows) -> jax.Array:
    """For each training row, how the held-out loss rises with its weight."""
    return jax.grad(lambda weights: row_losses(trained(weights, run), held_out).mean())(ones(run))


@jax.jit
def similarities(params: Params, rows: Rows, held_out: Rows) -> dict[str, jax.Array]:
    """The usual shortcut, at the final weights: a row does harm if its gradient opposes the held-out one."""
    wanted = jax.grad(lambda params: row_losses(params, held_out).mean())(params)

    def of_row(row: Rows) -> dict[str, jax.Array]:
        gradient = jax.grad(row_losses)(params, row)
        product = optax.tree.vdot(gradient, wanted)
        return {"gradient product": -product, "gradient cosine": -product / optax.tree.norm(gradient)}

    return jax.lax.map(of_row, rows, batch_size=10)


def harms(run: Run, params: Params, held_out: Rows) -> dict[str, jax.Array]:
    return {"exact": exact_harm(run, held_out)} | similarities(params, run.rows, held_out)


def check_by_retraining(run: Run, held_out: Rows, size: Size, seed: int) -> dict[float, dict[str, np.ndarray]]:
    """For each share of dropped rows: the "true" change of the losses, and each method's, as [subsets, rows]."""
    rng, params = np.random.default_rng(seed), trained(ones(run), run)
    traced = held_out.take(np.arange(size.traced_rows))
    of_each = [harms(run, params, traced.take(np.array([i]))) for i in range(size.traced_rows)]
    slopes = {method: np.stack([found[method] for found in of_each], 1) for method in of_each[0]}
    changes = {}
    for share in DROPPED_SHARES:
        dropped = np.float32([rng.permutation(len(ones(run))) < share * len(ones(run)) for _ in range(size.subsets)])
        retrained = np.stack([row_losses(trained(1 - subset, run), traced) for subset in dropped])
        changes[share] = {method: -dropped @ slope for method, slope in slopes.items()}
        changes[share]["true"] = retrained - row_losses(params, traced)
    return changes


def rank_correlations(changes: dict[str, np.ndarray]) -> dict[str, float]:
    """The linear datamodeling score (LDS): Spearman's correlation over subsets, averaged over the traced rows."""
    return {
        method: float(np.mean([stats.spearmanr(*row).statistic for row in zip(predicted.T, changes["true"].T)]))
        for method, predicted in changes.items()
        if method != "true"
    }


def accuracy(params: Params, rows: Rows) -> float:
    return float(jnp.mean(logits(params, rows.words).argmax(-1) == rows.labels))


def find_flipped_labels(run: Run, dev: Rows, test: Rows, seed: int) -> dict[str, dict[str, float]]:
    """Each method drops as many rows as were flipped. Returns the share that it found, and the accuracy after it."""
    count, classes = len(ones(run)), run.start["out"].shape[1]
    flipped = np.random.default_rng(seed).permutation(count) < FLIPPED_SHARE * count
    noisy = run._replace(rows=run.rows._replace(labels=(run.rows.labels + flipped) % classes))
    params = trained(ones(run), noisy)
    suspicion = harms(noisy, params, dev) | {"training loss": row_losses(params, noisy.rows), "the truth": flipped}
    results = {"nothing": {"found": 0.0, "accuracy": accuracy(params, test)}}
    for method, scores in suspicion.items():
        suspects = np.argsort(np.asarray(scores))[-flipped.sum() :]
        cleaned = trained(ones(run).at[suspects].set(0), noisy)
        results[method] = {"found": float(flipped[suspects].mean()), "accuracy": accuracy(cleaned, test)}
    return results


def plot(changes: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    for panel, (method, score) in zip(figure.subplots(1, 3, sharey=True), rank_correlations(changes).items()):
        panel.plot(stats.zscore(changes[method]).ravel(), stats.zscore(changes["true"]).ravel(), ".", markersize=2)
        panel.set(title=f"{method}: LDS {score:.2f}", xlabel="predicted change, standardised")
    figure.axes[0].set_ylabel("true change of a test loss, standardised")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("trace_data.png"))
    options = parser.parse_args()
    size = QUICK if options.quick else Size()
    data = load(options.folder, size)
    run = new_run(data["train"], size, options.seed)

    print(f"test accuracy {accuracy(trained(ones(run), run), data['test']):.3f}")
    changes = check_by_retraining(run, data["test"], size, options.seed)
    for share, found in changes.items():
        for method, score in rank_correlations(found).items():
            print(f"without {share:.0%} of the rows, {method}: LDS {score:.3f}")
    plot(changes[DROPPED_SHARES[1]], options.plot)
    for method, result in find_flipped_labels(run, data["dev"], data["test"], options.seed).items():
        print(f"cleaning by {method}: test accuracy {result['accuracy']:.3f}, flips found {result['found']:.3f}")


if __name__ == "__main__":
    main()
