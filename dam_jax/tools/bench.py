"""Times the DAML step of `dam style train`, with the paper's two losses, on random weights."""

import statistics
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dam_jax import meta
from dam_jax.errors import InputError
from dam_jax.models import t5
from dam_jax.style import stages
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems import controlgen, paper, word_level
from dam_jax.style.systems.interface import Loss, Losses
from dam_jax.style.systems.seq2seq import Pairs
from dam_jax.training import machine

_RECURRENT = "controlgen"
_FIRST_PLAIN_TOKEN = 3  # below it lie padding, the end token and <unk>


class Workload(NamedTuple):
    config: t5.T5Config | None
    losses: Losses
    arguments: tuple[Any, Any, Any, jax.Array, Any]  # params, support, query, key, discriminator


def workload(model: str, settings: Settings, tokens: int, seed: int = 0) -> Workload:
    if model == _RECURRENT:
        return _recurrent_workload(settings, tokens, seed)
    if model not in t5.SIZES:
        raise InputError(f"unknown model {model}; the built-in sizes are {', '.join(t5.SIZES)} and {_RECURRENT}")
    config, rng = t5.SIZES[model], np.random.default_rng(seed)

    def batch(sentences: int) -> paper.Batch:
        shape = (3, settings.tasks, sentences, tokens)
        kept, flipped, target = rng.integers(_FIRST_PLAIN_TOKEN, config.vocab_size, shape, np.int32)
        label = rng.integers(0, 2, shape[1:3], np.int32)
        return paper.Batch(Pairs(kept, target), Pairs(flipped, target), label, 1 - label)

    keys = jax.random.split(jax.random.key(seed), 3)
    batches = batch(settings.support_sentences), batch(settings.query_sentences)
    arguments = t5.init(config, keys[0]), *batches, keys[1], paper.init_discriminator(config.width, 2, keys[2])
    network = t5.T5(config, dtype=None if settings.dtype == "float32" else settings.dtype)
    return Workload(config, paper.losses(network, settings), arguments)


def _recurrent_workload(settings: Settings, tokens: int, seed: int) -> Workload:
    """At the paper's sizes. As T5's has no dropout, its Gumbel noise is fixed, so that any way gives one result."""
    sizes, rng = Settings(system="controlgen", preset="paper"), np.random.default_rng(seed)
    model = controlgen.SYSTEM.init(StyleModel(["a", "b"], sizes, None, {}), "", [], seed)

    def batch(sentences: int) -> word_level.Batch:
        clean, noisy = rng.integers(
            _FIRST_PLAIN_TOKEN, sizes.vocabulary, (2, settings.tasks, sentences, tokens), np.int32
        )
        label = rng.integers(0, 2, clean.shape[:2], np.int32)
        return word_level.Batch(clean, noisy, label, 1 - label, np.zeros(settings.tasks, np.int32))

    def fixed(loss: Loss) -> Loss:
        return lambda params, batch, _, critic: loss(params, batch, jax.random.key(seed), critic)

    losses, batches = (
        controlgen.SYSTEM.losses(model),
        (batch(settings.support_sentences), batch(settings.query_sentences)),
    )
    arguments = model.backbone.params, *batches, jax.random.key(seed), model.critic
    return Workload(None, losses._replace(style=fixed(losses.style)), arguments)


def factored_share(task_loss: Any, params: Any, support: Any, query: Any, *rest: Any) -> float:
    """The fraction of parameter elements in factored leaves, for batches with a task axis."""
    ways = meta.explain(task_loss, params, *jax.tree.map(lambda leaf: leaf[0], (support, query)), *rest)
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    return sum(size for size, (way, _) in zip(sizes, ways.values()) if way == "factored") / sum(sizes)


def run(model: str, settings: Settings, tokens: int, repeats: int, seed: int = 0) -> dict[str, Any]:
    """The median of `repeats` steps after one to warm up. Compile time includes tracing."""
    work = workload(model, settings, tokens, seed)
    machine.announce()
    arguments = jax.block_until_ready(machine.replicate(work.arguments))
    started = time.perf_counter()
    step = machine.jit(stages.daml_gradient(work.losses, settings, machine.mesh())).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - started

    loss, grads = step(*arguments)
    result = {"loss": float(loss), "grad_norm": float(optax.tree.norm(grads))}
    del grads
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        seconds.append(time.perf_counter() - started)

    share = factored_share(stages.daml_loss(work.losses, settings), *work.arguments)
    resolved = "factored" if share > 0.5 else "autodiff"
    return result | {
        "seconds_per_step": statistics.median(seconds),
        "seconds": seconds,
        "compile_seconds": compile_seconds,
        "temp_bytes": step.memory_analysis().temp_size_in_bytes,
        "method": resolved if settings.method == "auto" else settings.method,
        "factored_share": share,
        "device": machine.describe(),
        "model": model,
        "tasks": settings.tasks,
        "sentences": settings.support_sentences,
        "tokens": tokens,
        "inner_steps": settings.inner_steps,
        "dtype": settings.dtype,
        "jax": jax.__version__,
    }
