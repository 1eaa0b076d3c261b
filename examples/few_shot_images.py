"""Learns to tell 20 unseen handwritten characters apart from one drawing of each, with MAML and its relatives.

MAML (Finn et al. 2017) trains a network so that a few gradient steps on a new task fit it. First-order MAML drops the
second derivatives, ANIL (Raghu et al. 2020) adapts only the last layer, and MAML++ (Antoniou et al. 2019) learns a
learning rate for each layer and step, and takes the query loss after every step. The baselines are nearest neighbours,
on pixels and on the features of a network that was trained as an ordinary classifier.

    python examples/few_shot_images.py FILE.npz

The file holds Omniglot's minimal sets (Lake et al. 2015) as 28 x 28 uint8 images with bright ink: `small1` and `small2`
of shape [characters, drawers, 28, 28], each character's alphabet in `small1_alphabet` and `small2_alphabet`, and the
test episodes `runs_support` and `runs_query` of shape [episodes, 20, 28, 28], where query i shows support i's class.
"""

import argparse
import math
import os
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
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
    updates: int = 1500
    dev_episodes: int = 100


class Episodes(NamedTuple):
    support: np.ndarray  # [episodes, WAYS, 28, 28], where image i is of class i
    query: np.ndarray


Data = dict[str, Any]  # "train" is [classes, drawers, 28, 28]; "dev" and "test" are `Episodes`

QUICK = Size(updates=6, dev_episodes=20)
METRIC = "accuracy, %"
ARMS = {
    "MAML": Rates(0.01, 0.01),
    "first-order MAML": Rates(0.01, 0.3),
    "ANIL": Rates(0.01, 0.01),
    "MAML++": Rates(0.03, 0.3),
    "plain pretraining": Rates(0.001),
}
WAYS, TASKS, STEPS, CHANNELS, LARGEST_SHIFT = 20, 2, 2, 32, 2
FEATURES = 2 * 2 * CHANNELS
WEIGHT_DECAY = 0.01


class Conv4(nn.Module):
    """Each layer normalises by the statistics of the batch that it is given, as in the MAML paper."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        hidden = images[..., None] / 255
        for _ in range(4):
            hidden = nn.Conv(CHANNELS, (3, 3), strides=2, padding=1, use_bias=False)(hidden)
            hidden = nn.relu(nn.LayerNorm(reduction_axes=(0, 1, 2))(hidden))
        return hidden.reshape(len(images), FEATURES)


def load(path: Path, size: Size) -> Data:
    """The first alphabet is held out as dev. Each rotation and mirror image of a training character is a class."""
    with np.load(path) as file:
        new = ~np.isin(file["small2_alphabet"], file["small1_alphabet"])
        characters = np.concatenate([file["small1"], file["small2"][new]])
        alphabets = np.concatenate([file["small1_alphabet"], file["small2_alphabet"][new]])
        test = Episodes(file["runs_support"], file["runs_query"])
    is_dev = alphabets == alphabets[0]
    turned = np.concatenate([np.rot90(characters[~is_dev], turns, (2, 3)) for turns in range(4)])
    dev, _ = draw(characters[is_dev], size.dev_episodes, np.random.default_rng(0))
    return {"train": np.concatenate([turned, turned[..., ::-1]]), "dev": dev, "test": test}


def draw(characters: np.ndarray, count: int, rng: np.random.Generator) -> tuple[Episodes, np.ndarray]:
    """Episodes, and which characters they show."""
    classes = np.stack([rng.choice(len(characters), WAYS, replace=False) for _ in range(count)])
    drawers = rng.random((characters.shape[1], count, WAYS)).argsort(0)
    return Episodes(characters[classes, drawers[0]], characters[classes, drawers[1]]), classes


def shifted(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    padded = np.pad(images.reshape(-1, 28, 28), [(0, 0), (LARGEST_SHIFT,) * 2, (LARGEST_SHIFT,) * 2])
    views = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), (1, 2))
    down, right = rng.integers(0, 2 * LARGEST_SHIFT + 1, (2, len(padded)))
    return views[np.arange(len(padded)), down, right].reshape(images.shape)


def sample(arm: str, data: Data, rng: np.random.Generator) -> tuple[Any, Any]:
    """Support and query, each as (images, labels). A plain classifier gets the characters' own numbers as labels."""
    episodes, classes = draw(data["train"], TASKS, rng)
    labels = classes if arm == "plain pretraining" else np.tile(np.arange(WAYS), (TASKS, 1))
    return (shifted(episodes.support, rng), labels), (shifted(episodes.query, rng), labels)


def init(arm: str, data: Data, seed: int) -> Params:
    body = Conv4().init(jax.random.key(seed), data["train"][0])["params"]
    if arm == "plain pretraining":
        return {"body": body, "head": jnp.zeros((FEATURES, len(data["train"])))}
    if arm == "MAML++":
        each_step = jnp.zeros(STEPS)
        return {"body": body, "log_rates": {"body": dict.fromkeys(body, each_step), "head": each_step}}
    return {"body": body}


def logits(model: Params, images: jax.Array) -> jax.Array:
    return Conv4().apply({"params": model["body"]}, images) @ model["head"]


def loss(model: Params, batch: Any, key: jax.Array) -> jax.Array:
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(model, images), labels).mean()


def new_learner(arm: str, params: Params, rate: float) -> tuple[meta.Learner, meta.Fit]:
    def learned_rates(step: jax.Array) -> Params:
        return jax.tree.map(lambda logs: rate * jnp.exp(logs[step]), params["log_rates"])

    learner = meta.learner(
        loss,
        inner_lr=learned_rates if arm == "MAML++" else rate,
        mask={"body": arm != "ANIL", "head": True},
        method="first_order" if arm == "first-order MAML" else "auto",
    )
    # The labels are shuffled in each episode, so the head's initialisation is fixed at zero and not learned.
    return learner, learner.init({"body": params["body"], "head": jnp.zeros((FEATURES, WAYS))})


def task_loss(arm: str, params: Params, support: Any, query: Any, key: jax.Array, rate: float) -> jax.Array:
    if arm == "plain pretraining":
        return loss(params, jax.tree.map(lambda *both: jnp.concatenate(both), support, query), key)
    learner, fit = new_learner(arm, params, rate)
    if arm == "MAML++":
        return learner.run(fit, support, key, steps=STEPS, query=query)[1].query_losses.mean()
    fit, _ = learner.run(fit, support, key, steps=STEPS)
    return learner.evaluate(fit, query, key)


def nearest(support: jax.Array, query: jax.Array) -> jax.Array:
    """Each query's nearest support example, by cosine similarity."""
    support, query = (jnp.reshape(side, (WAYS, -1)).astype(float) for side in (support, query))
    return jnp.argmax(query @ support.T / jnp.linalg.norm(support, axis=1), 1)


@partial(jax.jit, static_argnums=0)
def predict(arm: str, params: Params, rate: float, episode: Episodes) -> jax.Array:
    if arm == "plain pretraining":
        return nearest(*(Conv4().apply({"params": params["body"]}, images) for images in episode))
    learner, fit = new_learner(arm, params, rate)
    fit, _ = learner.run(fit, (episode.support, jnp.arange(WAYS)), jax.random.key(0), steps=STEPS)
    return logits(learner.params(fit), episode.query).argmax(1)


def percent_right(predictions: list[jax.Array]) -> float:
    return float(100 * np.mean(np.array(predictions) == np.arange(WAYS)))


def score(arm: str, params: Params, rates: Rates, episodes: Episodes) -> float:
    params = jax.device_put(params, jax.devices()[0])
    return percent_right([predict(arm, params, rates.inner, Episodes(*episode)) for episode in zip(*episodes)])


def untrained(data: Data) -> dict[str, float]:
    """The test scores of the baselines that need no training."""
    return {"nearest pixels": percent_right([nearest(*episode) for episode in zip(*data["test"])])}


def begin(arm: str, data: Data, size: Size, seed: int, updates: int) -> tuple[Params, list[Any]]:
    """The initial weights, and each update's support and query."""
    rng = np.random.default_rng(seed)
    return init(arm, data, seed), [sample(arm, data, rng) for _ in range(updates)]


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
    return models[np.argmax(list(curve.values()))], curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--updates", type=int, help="How many updates each arm gets.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("few_shot_images.png"))
    options = parser.parse_args()
    size = QUICK if options.quick else Size()
    data, updates = load(options.file, size), options.updates or size.updates
    for rival, value in untrained(data).items():
        print(f"{rival}: test {METRIC} {value:.1f}")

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
