"""Runs a frozen model's batches two at a time on a CPU, where one batch alone leaves a core idle for much of its time.

This needs threads: JAX runs what a single thread dispatches to a CPU one computation after another.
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
    # Several processes must all start their computations in one order.
    if len(batches) < _AT_ONCE or jax.default_backend() != "cpu" or jax.process_count() > 1:
        return [jax.device_get(function(batch)) for batch in batches]

    # A caller's `with` block sets these for its own thread alone.
    settings = {each: each.value for each in (jax.default_matmul_precision, jax.default_device, jax.enable_x64)}

    def fetch(batch: Batch) -> Result:
        with ExitStack() as stack:
            for setting, value in settings.items():
                stack.enter_context(setting(value))
            return jax.device_get(function(batch))

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(fetch, batches))
