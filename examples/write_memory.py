"""Writes a context into a few memory vectors by gradient descent, and answers a question from them alone.

This is a small version of GradMem (arXiv 2603.13875). The context is a list of random keys and values. To write, the
memory takes gradient steps on a transformer's loss of predicting the context. To read, the transformer sees the memory
and a key, and must give its value. Meta-training minimises the read loss through the write steps, exactly or to first
order. The baseline takes no gradient steps: its memory is the output of a forward pass over the context.

    python examples/write_memory.py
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
    updates: int = 1200
    pairs: int = 16  # in a context
    held_out_contexts: int = 500  # of dev, and of test


Data = dict[str, np.ndarray]  # "dev" and "test" contexts; training draws new ones

QUICK = Size(updates=60, pairs=2, held_out_contexts=20)
METRIC = "recall, %"
ARMS = {"exact": Rates(3e-3, 1.0), "first-order": Rates(3e-3, 0.3), "forward pass": Rates(1e-2)}
KEYS, VALUES = 32, 32  # how many tokens there are of each
SLOTS, WIDTH, HEADS, LAYERS = 4, 32, 2, 2
TASKS, STEPS = 32, 2
WEIGHT_DECAY = 0.01


class Transformer(nn.Module):
    """It has no positional encoding, since the order of the pairs does not matter."""

    @nn.compact
    def __call__(self, hidden: jax.Array, may_see: np.ndarray) -> jax.Array:
        for _ in range(LAYERS):
            hidden += nn.MultiHeadAttention(HEADS, use_bias=False)(nn.RMSNorm()(hidden), mask=may_see)
            hidden += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.RMSNorm()(hidden))))
        return nn.RMSNorm()(hidden)


def contexts(count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
    """[count, pairs, 2]: distinct keys, each with any value."""
    keys = rng.random((count, KEYS)).argsort(1)[:, : size.pairs]
    return np.stack([keys, rng.integers(0, VALUES, keys.shape)], -1)


def load(size: Size) -> Data:
    rng = np.random.default_rng([0, 1])  # no training seed gives this stream
    return {split: contexts(size.held_out_contexts, size, rng) for split in ("dev", "test")}


def sample(size: Size, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Every key of a context is asked for, so the query is the support."""
    drawn = contexts(TASKS, size, rng)
    return drawn, drawn


def init(seed: int) -> Params:
    keys = jax.random.split(jax.random.key(seed), 5)
    return {
        "transformer": Transformer().init(keys[0], jnp.zeros((1, WIDTH)), np.ones((1, 1), bool)),
        "memory": jax.random.normal(keys[1], (SLOTS, WIDTH)),
        "keys": jax.random.normal(keys[2], (KEYS, WIDTH)),
        "values": jax.random.normal(keys[3], (VALUES, WIDTH)),
        "head": jax.random.normal(keys[4], (WIDTH, VALUES)) / WIDTH**0.5,
    }


def value_logits(params: Params, keys: jax.Array) -> jax.Array:
    """Each key attends to the memory and to itself, so one forward pass answers for all keys."""
    may_see = np.eye(SLOTS + len(keys), dtype=bool)
    may_see[:, :SLOTS] = True
    inputs = jnp.concatenate([params["memory"], params["keys"][keys]])
    return Transformer().apply(params["transformer"], inputs, may_see)[SLOTS:] @ params["head"]


def write_loss(params: Params, context: jax.Array, key: jax.Array) -> jax.Array:
    """Writing shares its output head with reading. The first-order method could not train a separate one at all."""
    logits = value_logits(params, context[:, 0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, context[:, 1]).sum()


def written(arm: str, params: Params, context: jax.Array, rate: float) -> Params:
    """The parameters with the context in their memory."""
    if arm == "forward pass":
        inputs = jnp.concatenate([params["memory"], params["keys"][context[:, 0]] + params["values"][context[:, 1]]])
        outputs = Transformer().apply(params["transformer"], inputs, np.ones((len(inputs),) * 2, bool))
        return params | {"memory": outputs[:SLOTS]}
    method = "first_order" if arm == "first-order" else "auto"
    learner = meta.learner(write_loss, rate, mask={name: name == "memory" for name in params}, method=method)
    fit, _ = learner.run(learner.init(params), context, jax.random.key(0), steps=STEPS)
    return learner.params(fit)


def task_loss(arm: str, params: Params, support: Any, query: Any, key: jax.Array, rate: float) -> jax.Array:
    logits = value_logits(written(arm, params, support, rate), query[:, 0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, query[:, 1]).mean()


@partial(jax.jit, static_argnums=0)
def recall(arm: str, params: Params, rate: float, contexts: jax.Array) -> jax.Array:
    def is_right(context: jax.Array) -> jax.Array:
        return value_logits(written(arm, params, context, rate), context[:, 0]).argmax(1) == context[:, 1]

    return jax.vmap(is_right)(contexts).mean()


def score(arm: str, params: Params, rates: Rates, contexts: np.ndarray) -> float:
    return 100 * float(recall(arm, params, rates.inner, contexts))


def begin(arm: str, data: Data, size: Size, seed: int, updates: int) -> tuple[Params, list[Any]]:
    """The initial weights, and each update's support and query."""
    rng = np.random.default_rng(seed)
    return init(seed), [sample(size, rng) for _ in range(updates)]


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
    parser.add_argument("--quick", action="store_true", help="Use a small size, to see that it runs.")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--updates", type=int, help="How many updates each arm gets.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("write_memory.png"))
    options = parser.parse_args()
    size = QUICK if options.quick else Size()
    data, updates = load(size), options.updates or size.updates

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
