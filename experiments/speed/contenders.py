"""Builds each contender's step at a point, and counts the arithmetic in it."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from dam_jax import meta
from dam_jax.style import Settings, stages
from dam_jax.tools import bench
from dam_jax.training import machine
from experiments.speed import jax_peer, mlp
from experiments.speed.points import Point

RATE = 1e-4
_PEAK_SIZE = {"cpu": 2048, "gpu": 8192, "tpu": 8192}


class Contender(NamedTuple):
    step: Callable[[], tuple[Any, Any]]  # (loss, gradient), both finished
    facts: dict[str, Any]


def prepare(name: str, point: Point, rate: float = RATE) -> Contender:
    """`auto_quarter` is `auto` on a quarter of the tasks, to see how time grows with them."""
    point = point._replace(tasks=point.tasks // 4) if name == "auto_quarter" else point
    settings = Settings(
        tasks=point.tasks,
        support_sentences=point.sentences,
        query_sentences=point.sentences,
        inner_steps=point.inner_steps,
        inner_lr=rate,
        method="factored" if name == "factored" else "auto",
    )
    if point.model == "mlp":
        work = bench.Workload(None, mlp.losses(jnp), mlp.arguments(point.tasks, point.sentences * point.tokens))
    else:
        work = bench.workload(point.model, settings, point.tokens)
    if name.startswith("torch_"):
        from experiments.speed import torch_peers

        return Contender(torch_peers.make(name.removeprefix("torch_"), work, rate, point.inner_steps), {})
    if name.startswith("jax_"):
        task_loss = jax_peer.daml(work.losses, rate, point.inner_steps)
        return _compiled(meta.value_and_grad(task_loss, tasks_per_pass=1 if name == "jax_scan" else None), work)
    ours = _compiled(stages.daml_gradient(work.losses, settings, None), work)
    share = bench.factored_share(stages.daml_loss(work.losses, settings), *work.arguments)
    return ours._replace(facts=ours.facts | {"factored_share": share})


def _compiled(gradient: Callable[..., Any], work: bench.Workload) -> Contender:
    arguments = jax.block_until_ready(jax.device_put(work.arguments))
    started = time.perf_counter()
    traced = machine.jit(gradient).trace(*arguments)
    step = traced.lower().compile()
    facts = {"compile_seconds": time.perf_counter() - started, "temp_bytes": step.memory_analysis().temp_size_in_bytes}
    jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
    facts["flop"] = count_flop(partial_eval.dce_jaxpr(jaxpr, True)[0])
    return Contender(lambda: jax.block_until_ready(step(*arguments)), facts)


def count_flop(jaxpr: core.Jaxpr) -> int:
    """Of matrix products only. XLA's own count takes a loop's body once."""
    total = 0
    for eqn in jaxpr.eqns:
        total += eqn.params.get("length", 1) * sum(map(count_flop, core.jaxprs_in_params(eqn.params)))
        if eqn.primitive.name in ("dot_general", "shared_product", "shared_gradient"):
            total += 2 * eqn.outvars[0].aval.size * math.prod(_contracted(eqn))
    return total


def _contracted(eqn: core.JaxprEqn) -> list[int]:
    shape = list(eqn.invars[0].aval.shape)
    if eqn.primitive.name == "dot_general":
        return [shape[axis] for axis in eqn.params["dimension_numbers"][0][0]]
    return shape[-1:] if eqn.primitive.name == "shared_product" else shape[eqn.params["stacked"] : -1]


def matmul_peak() -> float:
    """FLOP a second in the best of ten large square products."""
    size = _PEAK_SIZE[jax.default_backend()]
    matrix, seconds = jnp.ones((size, size)), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def gradient_differences(names: list[str]) -> dict[str, float]:
    """Each peer against us on t5-tiny, relative to the gradient's norm, at a rate where second order matters."""
    from experiments.speed import torch_peers

    def gradient(name: str) -> np.ndarray:
        grads = prepare(name, Point("t5-tiny", 2, 2, 8, 2), 0.05).step()[1]
        flat = {leaf: value.cpu() for leaf, value in grads.items()} if "torch" in name else torch_peers.unstack(grads)
        return np.concatenate([np.asarray(flat[leaf]).ravel() for leaf in sorted(flat)])

    with jax.default_matmul_precision("highest"):
        ours = gradient("factored")
        return {name: float(np.linalg.norm(gradient(name) - ours) / np.linalg.norm(ours)) for name in names}
