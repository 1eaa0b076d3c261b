"""Runs a frozen model's batches two at a time on a CPU, where a single batch often leaves a core idle.

This needs threads, since JAX runs the CPU computations of one thread sequentially.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import jax

_AT_ONCE = 2

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def fetched(function: Callable[[Batch], Result], batches: Sequence[Batch]) -> list[Result]:
    """The function's result for each batch, in order, as NumPy arrays."""
    # In a multi-host run, all processes must launch their computations in the same order.
    if len(batches) < _AT_ONCE or jax.default_backend() != "cpu" or jax.process_count() > 1:
        return [jax.device_get(function(batch)) for batch in batches]

    # These settings are thread-local, so the caller's values must be copied into each worker.
    settings = {each: each.value for each in (jax.default_matmul_precision, jax.default_device, jax.enable_x64)}

    def fetch(batch: Batch) -> Result:
        with ExitStack() as stack:
            for setting, value in settings.items():
                stack.enter_context(setting(value))
            return jax.device_get(function(batch))

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(fetch, batches))
