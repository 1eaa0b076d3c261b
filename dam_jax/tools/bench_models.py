"""Models to time that know nothing of low-rank updates: the few-shot Conv4, and a language model on a stream."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from dam_jax import meta

WAYS = 5  # classes in a few-shot task
IMAGES = {"conv4": (28, 28, 1), "conv4-84": (84, 84, 3)}
STREAM_WORDS, STREAM_WIDTH, STREAM_HIDDEN, STREAM_BLOCKS = 2048, 512, 2048, 2


class Conv4(nn.Module):
    """Four 3 x 3 convolutions of 64 channels and stride 2, each with batch statistics and ReLU."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        for _ in range(4):
            images = nn.Conv(64, (3, 3), strides=2, padding=1)(images)
            images = nn.relu(nn.LayerNorm(1e-5, reduction_axes=(0, 1, 2))(images))
        return nn.Dense(WAYS)(images.reshape(len(images), -1))


def conv4_loss(params: Any, batch: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(Conv4().apply({"params": params}, images), labels).mean()


def conv4_arguments(model: str, tasks: int, shots: int, seed: int) -> tuple[Any, ...]:
    """(params, support, query, key), with `shots` images of each class in support and in query."""
    key = jax.random.key(seed)
    images = np.random.default_rng(seed).standard_normal((2, tasks, WAYS * shots, *IMAGES[model]), np.float32)
    labels = np.tile(np.arange(WAYS, dtype=np.int32), (tasks, shots))
    return jax.jit(Conv4().init)(key, images[0, 0])["params"], (images[0], labels), (images[1], labels), key


def stream_loss(params: Any, words: jax.Array, key: jax.Array) -> jax.Array:
    """Predicts each next word through residual MLPs, with a tied table."""
    hidden = params["table"][words[:-1]]
    for block in params["blocks"].values():
        hidden += nn.relu(hidden @ block["up"]) @ block["down"]
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["table"].T, words[1:]).mean()


def stream_objective(rate: float, method: str) -> Callable[..., jax.Array]:
    """The sum of the losses before each step. The table takes no step."""
    learner = meta.learner(stream_loss, rate, mask={"table": False, "blocks": True}, method=method)
    return lambda params, chunks, _, key: learner.run(learner.init(params), chunks, key)[1].inner_losses.sum()


def stream_arguments(tasks: int, steps: int, tokens: int, seed: int) -> tuple[Any, ...]:
    """(params, a chunk of words for each step, no query, key)."""
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)

    blocks = {
        str(number): {"up": matrix(STREAM_WIDTH, STREAM_HIDDEN), "down": matrix(STREAM_HIDDEN, STREAM_WIDTH)}
        for number in range(STREAM_BLOCKS)
    }
    words = rng.integers(0, STREAM_WORDS, (tasks, steps, tokens + 1), np.int32)
    return {"table": matrix(STREAM_WORDS, STREAM_WIDTH), "blocks": blocks}, words, None, jax.random.key(seed)
