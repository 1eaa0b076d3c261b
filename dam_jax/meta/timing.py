"""Times each method on the caller's own loss."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from dam_jax.meta import leaves, tasks, watching
from dam_jax.meta.leaves import Leaves, PyTree
from dam_jax.meta.options import METHODS, check_count, check_method


def benchmark(
    task_loss: Callable[..., Any],
    params: PyTree,
    support: PyTree,
    query: PyTree,
    key: jax.Array,
    *extra: Any,
    methods: Sequence[str] = METHODS,
    repeats: int = 5,
    mesh: Mesh | None = None,
    tasks_per_pass: int | None = None,
) -> dict[str, dict[str, float]]:
    """Compiles and times the step of `value_and_grad`, with every inner loop of `task_loss` set to each method.

    The methods take turns after one warm-up, so that drift in the machine's speed hits all alike.

    >>> import jax.numpy as jnp
    >>> from dam_jax.meta import maml
    >>> task_loss, x = maml(lambda w, x, key: jnp.tanh(x @ w).sum(), inner_lr=0.1), jnp.ones((8, 4, 64))
    >>> found = benchmark(task_loss, jnp.eye(64), x, x, jax.random.key(0), methods=["auto", "autodiff"])
    >>> found["auto"]["temp_bytes"] < found["autodiff"]["temp_bytes"]
    True

    Args:
        task_loss: any function of the arguments below that uses `meta` inside. It may return `(value, aux)`.
        params: what to differentiate in.
        support: with a leading task axis.
        query: likewise.
        key: as for `value_and_grad`.
        *extra: passed as they are.
        methods: which to time. "autodiff" unrolls the loop, so leave it out for a long one.
        repeats: timed steps of each method.
        mesh: as for `value_and_grad`.
        tasks_per_pass: likewise.

    Returns:
        For each method: the median "seconds" of a step, the "compile_seconds" with tracing, and the "temp_bytes" of
        XLA's analysis.
    """
    check_count("repeats", repeats, least=1)
    for method in methods:
        check_method(method)
    arguments = params, support, query, key, *extra
    # Arrays are inputs, so that XLA cannot work on them at compile time. The rest is fixed.
    positions = tuple(i for i, leaf in enumerate(jax.tree.leaves(arguments)) if leaves.is_array(leaf))
    arrays = leaves.Selection(arguments, positions)
    inputs = jax.block_until_ready(jax.device_put(arrays.of(arguments)))

    def value(*task: Any) -> jax.Array:
        result = task_loss(*task)
        return result[0] if isinstance(result, tuple) else result

    def step(inputs: Leaves) -> Any:
        return tasks.value_and_grad(value, mesh=mesh, tasks_per_pass=tasks_per_pass)(*arrays.merge(inputs))

    compiled, found = {}, {}
    for method in methods:
        started = time.perf_counter()
        with watching.orders(watching.Orders(method=method)):
            compiled[method] = jax.jit(step).lower(inputs).compile()
        memory: Any = compiled[method].memory_analysis()
        found[method] = {"compile_seconds": time.perf_counter() - started, "temp_bytes": memory.temp_size_in_bytes}

    def seconds(method: str) -> float:
        started = time.perf_counter()
        jax.block_until_ready(compiled[method](inputs))
        return time.perf_counter() - started

    _, *rounds = [{method: seconds(method) for method in methods} for _ in range(1 + repeats)]
    return {
        method: {"seconds": statistics.median(turn[method] for turn in rounds)} | found[method] for method in methods
    }
