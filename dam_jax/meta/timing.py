"""What each method costs on the caller's own loss: measured, or estimated from shapes."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from dam_jax.meta import tasks
from dam_jax.meta.engine import leaves, probes
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_jax.meta.engine.options import METHODS, check_count, check_method
from dam_jax.meta.engine.task_sharding import TaskAxis
from dam_kernels.jaxprs import footprint, tracing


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
    task_axis: TaskAxis | None = None,
    tasks_per_pass: int | None = None,
) -> dict[str, dict[str, float]]:
    """Compiles and times the step of `value_and_grad`, with every inner loop of `task_loss` set to each method.

    The methods are interleaved after one warm-up, so that drift in the machine's speed affects all equally.

    >>> import jax.numpy as jnp
    >>> from dam_jax.meta import maml
    >>> task_loss, x = maml(lambda w, x, key: jnp.tanh(x @ w).sum(), inner_lr=0.1), jnp.ones((8, 4, 64))
    >>> found = benchmark(task_loss, jnp.eye(64), x, x, jax.random.key(0), methods=["auto", "autodiff"])
    >>> found["auto"]["temp_bytes"] < found["autodiff"]["temp_bytes"]
    True

    Args:
        task_loss: any function of the arguments below that uses `meta` inside. It may return `(value, aux)`.
        params: the parameters to differentiate with respect to.
        support: with a leading task axis.
        query: likewise.
        key: as for `value_and_grad`.
        *extra: passed as they are.
        methods: which to time. "autodiff" unrolls the loop, so leave it out for a long one.
        repeats: timed steps of each method.
        mesh: as for `value_and_grad`.
        task_axis: likewise.
        tasks_per_pass: likewise.

    Returns:
        For each method: the median "seconds" of a step, the "compile_seconds" with tracing, and the "temp_bytes" of
        XLA's analysis.
    """
    check_count("repeats", repeats, least=1)
    arguments = params, support, query, key, *extra
    if leaves.arrays(arguments, leaves.is_shape).positions:
        raise TypeError("benchmark needs real arrays to time; estimate works from shapes alone")
    step, inputs = _step(task_loss, arguments, methods, mesh=mesh, task_axis=task_axis, tasks_per_pass=tasks_per_pass)
    inputs = jax.block_until_ready(jax.device_put(inputs))
    compiled, found = {}, {}
    for method in methods:
        started = time.perf_counter()
        with probes.overrides(probes.Overrides(method=method)):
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


def estimate(
    task_loss: Callable[..., Any],
    params: PyTree,
    support: PyTree,
    query: PyTree,
    key: jax.Array,
    *extra: Any,
    methods: Sequence[str] = METHODS,
    tasks_per_pass: int | None = None,
) -> dict[str, dict[str, int]]:
    """What the step of `value_and_grad` would cost on one device of the `target`. It compiles and runs nothing.

    >>> from dam_jax.meta import maml
    >>> w, x = jax.ShapeDtypeStruct((1024, 1024), "float32"), jax.ShapeDtypeStruct((8, 4, 1024), "float32")
    >>> found = estimate(maml(lambda w, x, key: jnp.tanh(x @ w).sum(), inner_lr=0.1), w, x, x, jax.random.key(0))
    >>> found["auto"]["temp_bytes"] < found["autodiff"]["temp_bytes"]
    True

    Args:
        task_loss: as for `benchmark`.
        params: here and below, a `jax.ShapeDtypeStruct` may stand for any array.
        support: with a leading task axis.
        query: likewise.
        key: as for `value_and_grad`.
        *extra: passed as they are.
        methods: which to estimate. "autodiff" unrolls the loop, so leave it out for a long one.
        tasks_per_pass: as for `value_and_grad`.

    Returns:
        For each method: the "flops" of its matmuls and convolutions, its "temp_bytes", which come on top of
        the arguments and the gradient, and the "tasks_per_pass" of each microbatch.
    """
    step, inputs = _step(task_loss, (params, support, query, key, *extra), methods, tasks_per_pass=tasks_per_pass)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in inputs]

    def of(method: str) -> dict[str, int]:
        sizes: list[int] = []
        with probes.overrides(probes.Overrides(method=method, report_microbatch=sizes.append)):
            jaxpr = tracing.without_dead_code(step, shapes).body.jaxpr
        return {
            "flops": footprint.flop(jaxpr),
            "temp_bytes": footprint.temporary_bytes(jaxpr),
            "tasks_per_pass": sizes[-1],
        }

    return {method: of(method) for method in methods}


def _step(
    task_loss: Callable[..., Any], arguments: tuple[Any, ...], methods: Sequence[str], **options: Any
) -> tuple[Callable[[Leaves], Any], Leaves]:
    """A step and its inputs. All arrays are inputs, so that XLA cannot constant-fold them."""
    for method in methods:
        check_method(method)
    arrays = leaves.arrays(arguments)

    def value(*task: Any) -> jax.Array:
        result = task_loss(*task)
        return result[0] if isinstance(result, tuple) else result

    return lambda inputs: tasks.value_and_grad(value, **options)(*arrays.merge(inputs)), arrays.of(arguments)
