"""Finds the sentences that taught a pretrained language model something while it was fine-tuned.

`training.attribute` differentiates the loss of some passages through the whole fine-tuning, in the weight of every
training sentence (MAGIC, Ilyas and Engstrom 2025). This script prints the sentences that most helped and hurt one
passage. It then checks the scores by training again without random sentences, beside gradient similarity.

    python examples/trace_language_model.py FOLDER [--passage TEXT]

FOLDER has a folder for each topic, with train.jsonl.gz and test.jsonl.gz. Each line of those is {"text": ...}.
"""

import argparse
import gzip
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

from dam_jax import models, training
from dam_jax.models import language


class Size(NamedTuple):
    steps: int = 200
    rows_in_a_step: int = 5  # each is trained on once
    tokens: int = 16  # of a row; a passage has up to four times as many
    layers: int = 2  # the last ones, whose MLPs are trained
    passages: int = 4
    retrainings: int = 20


QUICK = Size(steps=8, rows_in_a_step=4, layers=1, passages=2, retrainings=8)
MODEL = "HuggingFaceTB/SmolLM2-135M"
PASSAGE = "The goalie stopped forty shots, and his team went on to win the playoff game in overtime."  # model-written
OPTIMIZER = optax.adamw(1e-4, eps_root=1e-8)
DROPPED_SHARE = 0.05
KEY = jax.random.key(0)  # the loss draws no random numbers


class Run(NamedTuple):
    model: models.Pretrained
    mask: Any
    batches: list[language.Batch]
    passages: language.Batch

    def row_losses(self, params: Any, batch: language.Batch, key: Any = None) -> jax.Array:
        return language.token_losses(self.model)(params, batch, key).sum(1) / batch.scored.sum(1)

    def measure(self, params: Any) -> jax.Array:
        return self.row_losses(params, self.passages)


def sentences(folder: Path, split: str, count: int, least_words: int, seed: int) -> list[str]:
    files = [gzip.decompress(path.read_bytes()) for path in sorted(folder.glob(f"*/{split}.jsonl.gz"))]
    posts = [json.loads(line)["text"] for file in files for line in file.splitlines() if line.strip()]
    found = sorted(
        {each for post in posts for each in re.split(r"(?<=[.?!]) +", post) if each.count(" ") >= least_words}
    )
    if len(found) < count:
        raise SystemExit(f"{folder}/*/{split}.jsonl.gz has {len(found)} long sentences, and {count} are needed")
    return [found[number] for number in np.random.default_rng(seed).permutation(len(found))[:count]]


def new_run(name: str, folder: Path, passage: str, size: Size, seed: int, split: str = "test") -> Run:
    model = models.load(name, kinds=("llama", "qwen2", "qwen3")).on_device()
    rows = np.reshape(sentences(folder, "train", size.steps * size.rows_in_a_step, 8, seed), (size.steps, -1))
    passages = [passage, *sentences(folder, split, size.passages - 1, 20, seed)]
    return Run(
        model,
        language.select(model, layers=slice(-size.layers, None), parts=("mlp",)),
        [language.encode(model, own.tolist(), size.tokens, truncate=True) for own in rows],
        language.encode(model, passages, 4 * size.tokens, truncate=True),
    )


def trace(run: Run) -> training.Attribution:
    """The scores are [steps, rows, passages]. Above zero, a row raised a passage's loss."""
    options = {"optimizer": OPTIMIZER, "mask": run.mask, "measures_at_once": len(run.passages.tokens)}
    return training.attribute(run.row_losses, run.model.params, run.batches, run.measure, KEY, **options)


def similarities(run: Run, params: Any) -> dict[str, np.ndarray]:
    """The usual shortcut, at the final weights: a row does harm if its gradient opposes the passage's."""

    @jax.jit
    def gradients(params: Any, rows: language.Batch) -> jax.Array:
        def of_row(row: language.Batch) -> jax.Array:
            grads = jax.grad(language.loss(run.model))(params, row, KEY)
            return jnp.concatenate([own.ravel() for own, on in zip(*map(jax.tree.leaves, (grads, run.mask))) if on])

        return jax.vmap(of_row)(rows)

    wanted = gradients(params, run.passages)
    each = (gradients(params, batch) for batch in run.batches)
    products, norms = map(
        np.array, zip(*(jax.device_get((own @ wanted.T, jnp.linalg.norm(own, axis=1))) for own in each))
    )
    return {"gradient product": -products, "gradient cosine": -products / norms[..., None]}


def retrained_measures(run: Run, kept: np.ndarray) -> np.ndarray:
    """[retrainings, passages], from [retrainings, steps, rows]. They run side by side, sharing the frozen layers."""
    axes = jax.tree.map(lambda on: 0 if on else None, run.mask)
    copies = jax.tree.map(lambda on, leaf: jnp.stack([leaf] * len(kept)) if on else leaf, run.mask, run.model.params)

    def loss(copies: Any, batch: language.Batch, weights: jax.Array, key: jax.Array) -> jax.Array:
        return (weights * jax.vmap(run.row_losses, (axes, None))(copies, batch)).mean(1).sum()

    def batch_at(step: int) -> tuple[language.Batch, np.ndarray]:
        return run.batches[step], kept[:, step]

    options = {"optimizer": OPTIMIZER, "mask": run.mask, "steps": len(run.batches)}
    trained = training.train(jax.value_and_grad(loss), copies, batch_at, KEY, **options)
    return np.asarray(jax.jit(jax.vmap(run.measure, (axes,)))(trained))


def datamodeling_scores(run: Run, scores: dict[str, np.ndarray], size: Size, seed: int) -> dict[str, list[float]]:
    """LDS, for each method and passage: the rank correlation of its predictions with what retraining gives."""
    rng, rows = np.random.default_rng(seed), size.steps * size.rows_in_a_step
    dropped = np.array([rng.permutation(rows) < DROPPED_SHARE * rows for _ in range(size.retrainings)])
    true = retrained_measures(run, ~dropped.reshape(size.retrainings, size.steps, -1))
    predicted = {method: -(dropped @ own.reshape(rows, -1)) for method, own in scores.items()}
    return {
        method: [float(stats.spearmanr(*pair).statistic) for pair in zip(own.T, true.T)]
        for method, own in predicted.items()
    }


def extremes(run: Run, scores: np.ndarray, count: int = 5) -> dict[str, list[tuple[float, str]]]:
    """The rows that moved the first passage's loss most, as far as the model read them."""
    rows = [row[: scored.sum() + 1].tolist() for batch in run.batches for row, scored in zip(*batch)]
    ranked = sorted(zip(scores[..., 0].ravel().tolist(), run.model.tokenizer.decode_batch(rows)))
    return {"helped": ranked[:count], "hurt": ranked[: -count - 1 : -1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passage", default=PASSAGE)
    parser.add_argument("--model", default=MODEL, help="A Llama or a Qwen.")
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    size = QUICK if options.quick else Size()
    run = new_run(options.model, options.folder, options.passage, size, options.seed)

    found = trace(run)
    print(f"the passage's loss went from {jax.jit(run.measure)(run.model.params)[0]:.3f} to {found.value[0]:.3f}")
    for effect, rows in extremes(run, found.scores).items():
        print(*(f"{effect} by {abs(score):.5f}  {text!r}" for score, text in rows), sep="\n", flush=True)
    scores = {"exact": found.scores} | similarities(run, found.params)
    for method, each in datamodeling_scores(run, scores, size, options.seed).items():
        print(f"{method}: LDS {np.mean(each):.3f}")


if __name__ == "__main__":
    main()
