"""Pretrained T5 under DAML: `python examples/t5_daml.py [MODEL]`. The sentences are model-written."""

import sys

import jax
import optax

from dam_jax import meta, models, training
from dam_jax.style import losses

t5 = models.load(sys.argv[1] if len(sys.argv) > 1 else "t5-small")
loss = losses.sequence_loss(t5.network())  # (params, pairs, key) -> scalar


def task(bad: str, good: str) -> list[losses.TokenPairs]:  # a sentence to copy and to flip, with a leading task axis
    pairs = [losses.tokenize_pairs(t5, [f"{to}: {bad}"], [text], 24) for to, text in (("bad", bad), ("good", good))]
    return jax.tree.map(lambda tokens: tokens[None], pairs)


task_loss = meta.daml(lambda p, batch, key: loss(p, batch[0], key), lambda p, batch, key: loss(p, batch[1], key), 1e-3)
step, key = meta.value_and_grad(task_loss), jax.random.key(0)
batch = task("dull film", "fine film"), task("dull soup", "fine soup")  # adapt on films, and evaluate on food
short_steps = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(1.0))
training.train(step, t5.params, lambda n: batch, key, optimizer=short_steps, steps=5, log=lambda n, m: print(m["loss"]))
