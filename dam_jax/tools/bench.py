"""Times one meta-gradient on random weights: DAML with the paper's two losses, MAML on Conv4, or a stream."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dam_jax import meta
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError
from dam_jax.meta.engine.options import METHODS
from dam_jax.models import t5
from dam_jax.runs import announcements
from dam_jax.style import stages
from dam_jax.style.baselines import controlgen, word_level
from dam_jax.style.losses import AtmBatch, Loss, Losses, TokenPairs, atm_losses, init_discriminator
from dam_jax.style.model import ModelSpec
from dam_jax.style.settings import Settings
from dam_jax.tools import bench_models
from dam_jax.training import machine, placement, precision

_STREAM = "stream"
COMPARED = {  # each field's title and unit
    "seconds_per_step": ("seconds a step", 1),
    "temp_bytes": ("temporary MB", 1e6),
    "compile_seconds": ("seconds to compile", 1),
}
_FIRST_PLAIN_TOKEN = 3  # below it lie padding, the end token and <unk>


class Workload(NamedTuple):
    config: t5.T5Config | None
    losses: Losses | None  # DAML's
    arguments: tuple[Any, ...]  # params, support, query, key, and under DAML the discriminator
    task_loss: Callable[..., jax.Array]


def workload(model: str, settings: Settings, tokens: int, seed: int = 0) -> Workload:
    if model not in _WORKLOADS:
        raise InputError(f"unknown model {model}; the built-in sizes are {', '.join(_WORKLOADS)}")
    return _WORKLOADS[model](model, settings, tokens, seed)


def _t5_workload(model: str, settings: Settings, tokens: int, seed: int) -> Workload:
    config, rng = t5.SIZES[model], np.random.default_rng(seed)

    def batch(sentences: int) -> AtmBatch:
        shape = (3, settings.tasks, sentences, tokens)
        kept, flipped, target = rng.integers(_FIRST_PLAIN_TOKEN, config.vocab_size, shape, np.int32)
        label = rng.integers(0, 2, shape[1:3], np.int32)
        return AtmBatch(TokenPairs(kept, target), TokenPairs(flipped, target), label, 1 - label)

    keys = jax.random.split(jax.random.key(seed), 3)
    batches = batch(settings.support_sentences), batch(settings.query_sentences)
    arguments = t5.init(config, keys[0]), *batches, keys[1], init_discriminator(config.width, 2, keys[2])
    network = t5.T5(config, dtype=None if settings.dtype == "float32" else settings.dtype)
    losses = atm_losses(network)
    return Workload(config, losses, arguments, stages.daml_loss(losses, settings.system_settings))


def _own_workload(model: str, settings: Settings, tokens: int, seed: int) -> Workload:
    if settings.dtype != "float32":
        raise InputError(f"{model} is timed in float32 only")
    if model == _STREAM:
        arguments = bench_models.stream_arguments(settings.tasks, settings.inner_steps, tokens, seed)
        return Workload(None, None, arguments, bench_models.stream_objective(settings.inner_lr, settings.method))
    task_loss = meta.maml(bench_models.conv4_loss, settings.inner_lr, settings.inner_steps, method=settings.method)
    arguments = bench_models.conv4_arguments(model, settings.tasks, settings.support_sentences, seed)
    return Workload(None, None, arguments, task_loss)


def _recurrent_workload(model_name: str, settings: Settings, tokens: int, seed: int) -> Workload:
    """ControlGen at the paper's sizes. Its Gumbel noise is fixed, so that every method gives the same result."""
    sizes, rng = Settings(system="controlgen", preset="paper"), np.random.default_rng(seed)
    model = controlgen.SYSTEM.init(ModelSpec(["a", "b"], sizes), "", [], seed)

    def batch(sentences: int) -> word_level.Batch:
        clean, noisy = rng.integers(
            _FIRST_PLAIN_TOKEN, sizes.vocabulary, (2, settings.tasks, sentences, tokens), np.int32
        )
        label = rng.integers(0, 2, clean.shape[:2], np.int32)
        return word_level.Batch(clean, noisy, label, 1 - label, np.zeros(settings.tasks, np.int32))

    def fixed(loss: Loss) -> Loss:
        return lambda params, batch, _, critic: loss(params, batch, jax.random.key(seed), critic)

    losses = controlgen.SYSTEM.losses(model)
    batches = batch(settings.support_sentences), batch(settings.query_sentences)
    arguments = model.state.backbone.params, *batches, jax.random.key(seed), model.state.critic
    losses = losses._replace(style=fixed(losses.style))
    return Workload(None, losses, arguments, stages.daml_loss(losses, settings.system_settings))


_WORKLOADS: dict[str, Callable[[str, Settings, int, int], Workload]] = {
    **dict.fromkeys(t5.SIZES, _t5_workload),
    "controlgen": _recurrent_workload,
    **dict.fromkeys((*bench_models.IMAGES, _STREAM), _own_workload),
}


def run(model: str, settings: Settings, tokens: int, repeats: int, seed: int = 0) -> dict[str, Any]:
    """The median of `repeats` steps after one to warm up. Compile time includes tracing."""
    work = workload(model, settings, tokens, seed)
    announcements.announce()
    placed = placement.choose()
    arguments = jax.block_until_ready(placement.replicate(work.arguments, placed))
    matmul_precision = precision.of_inner_steps(settings.precision, settings.method)
    started = time.perf_counter()
    gradient = meta.value_and_grad(work.task_loss, mesh=placed.mesh, tasks_per_pass=settings.tasks_per_pass)
    with jax.default_matmul_precision(matmul_precision):
        step = machine.jit(gradient).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - started

    loss, grads = step(*arguments)
    result = {"loss": float(loss), "grad_norm": float(jax.jit(optax.tree.norm)(grads))}
    del grads
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        seconds.append(time.perf_counter() - started)

    with jax.default_matmul_precision(matmul_precision):
        share = precision.factored_share(work.task_loss, *work.arguments)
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
        "precision": matmul_precision,
        "jax": jax.__version__,
    }


def compare(model: str, settings: Settings, tokens: int, repeats: int, seed: int = 0) -> dict[str, dict[str, Any]]:
    """`run` with each method, one after the other."""
    return {method: run(model, settings.with_values(method=method), tokens, repeats, seed) for method in METHODS}


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    """A bar for each method's time, memory and compile time, in the format that the suffix names."""
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.4 * len(results)), layout="constrained")
    for panel, (field, (title, unit)) in zip(figure.subplots(1, len(COMPARED), sharey=True), COMPARED.items()):
        bars = panel.barh(list(results)[::-1], [result[field] / unit for result in results.values()][::-1])
        panel.bar_label(bars, fmt="%.3g", padding=2)
        panel.margins(x=0.25)
        panel.set_xlabel(title)
    first = next(iter(results.values()))
    figure.suptitle("{model}, {tasks} tasks, inner steps: {inner_steps}, on {device}".format(**first))
    with outputs.replacing(path) as draft:
        figure.savefig(draft, dpi=120)
