"""What the inner loop's options and its length cost in memory and compile time, on a 512-wide MLP.

Temporary memory is from XLA's analysis of the compiled gradient. Nothing is downloaded.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dam_jax import meta
from experiments import common

WIDTH, DEPTH, ROWS, TASKS, SHORT_STEPS = 512, 3, 16, 16, 3
KEY = jax.random.key(0)

SHORT_LOOPS: dict[str, dict[str, Any]] = {
    "plain descent": {"inner_lr": 0.1},
    "momentum, decay, clipping, schedule": {
        "inner_lr": optax.linear_schedule(0.1, 0.01, SHORT_STEPS),
        "momentum": 0.9,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
    },
    "`optax.sgd(0.1)`, which is dense": {"inner_optimizer": optax.sgd(0.1)},
}
LONG_STEPS = (256, 4096)


def loss(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array, key: jax.Array) -> jax.Array:
    hidden = x
    for weights, bias in layers:
        hidden = jnp.tanh(hidden @ weights + bias)
    return jnp.mean((hidden - x) ** 2)


def measure(gradient: Callable[..., Any], *arguments: Any) -> dict[str, float]:
    started = time.perf_counter()
    compiled = jax.jit(gradient).lower(*arguments).compile()
    compiled_at = time.perf_counter()
    result = jax.block_until_ready(compiled(*arguments))
    seconds = time.perf_counter() - compiled_at
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    ways = meta.explain(gradient, *arguments)
    return {
        "temp_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "compile_seconds": compiled_at - started,
        "seconds": seconds,
        "factored_matrices": sum(way == "factored" for way, _ in ways.values()),
    }


def whole_run(weights: jax.Array, layers: Any, batches: jax.Array, query: jax.Array) -> jax.Array:
    """The query loss after Adam, with a weight for each step's batch."""
    learner = meta.learner(
        lambda layers, batch, key: batch[1] * loss(layers, batch[0], key),
        inner_optimizer=optax.adam(1e-4, eps_root=1e-8),
    )
    fit, _ = learner.run(learner.init(layers), (batches, weights), KEY)
    return learner.evaluate(fit, (query, 1.0), KEY)


def main() -> None:
    options = common.new_parser(__doc__).parse_args()
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    layers = [(normal(WIDTH, WIDTH) / WIDTH**0.5, jnp.zeros(WIDTH)) for _ in range(DEPTH)]
    measured = {}
    for name, settings in SHORT_LOOPS.items():
        gradient = meta.value_and_grad(meta.maml(loss, steps=SHORT_STEPS, **settings))
        tasks = normal(TASKS, ROWS, WIDTH), normal(TASKS, ROWS, WIDTH)
        measured[f"{TASKS} tasks, {SHORT_STEPS} steps: {name}"] = measure(gradient, layers, *tasks, KEY)
    for steps in LONG_STEPS:
        arguments = jnp.ones(steps), layers, normal(steps, ROWS, WIDTH), normal(ROWS, WIDTH)
        measured[f"1 task, {steps:,} Adam steps"] = measure(jax.grad(whole_run, (0, 1)), *arguments)
    common.save(options.out / "inner_loop_memory.json", {"machine": common.machine(), "loops": measured})
    rows = [
        [
            name,
            f"{m['factored_matrices']} of {DEPTH}",
            f"{m['temp_bytes'] / 1e6:.0f}",
            f"{m['compile_seconds']:.1f}",
            f"{m['seconds']:.2f}",
        ]
        for name, m in measured.items()
    ]
    print(common.table(["Inner loop", "Matrices factored", "Temporary MB", "Compile, s", "First call, s"], rows))


if __name__ == "__main__":
    main()
