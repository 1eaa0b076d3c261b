"""Pretrained T5 under DAML: `python examples/t5_daml.py [MODEL]`. The sentences are model-written."""

import sys

import jax
import optax

from dam_jax import meta, models
from dam_jax.style import losses

t5 = models.load(sys.argv[1] if len(sys.argv) > 1 else "t5-small")
loss = losses.sequence_loss(t5.network())  # (params, pairs, key) -> scalar


def task(bad: str, good: str) -> list[losses.TokenPairs]:  # a sentence to copy and to flip, under an axis of tasks
    pairs = [losses.tokenize_pairs(t5, [f"{to}: {bad}"], [text], 24) for to, text in (("bad", bad), ("good", good))]
    return jax.tree.map(lambda tokens: tokens[None], pairs)


task_loss = meta.daml(lambda p, batch, key: loss(p, batch[0], key), lambda p, batch, key: loss(p, batch[1], key), 1e-3)
step, params = jax.jit(meta.value_and_grad(task_loss)), t5.params
for i in range(5):  # adapt on films, and be judged on food
    value, grads = step(params, task("dull film", "fine film"), task("dull soup", "fine soup"), jax.random.key(i))
    params = optax.tree.add_scale(params, -0.05 / optax.tree.norm(grads), grads)
    print(value)
