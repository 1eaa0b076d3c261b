"""Timing and the search for rates, which all the examples' measurements share."""

import math
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import optax

SEEDS = (0, 1, 2)
TUNING_SEED = 3


def seconds(calls: dict[str, Callable[[], Any]], rounds: int, repeats: int) -> dict[str, float]:
    """The median time of each call. They take turns, after a round to warm up, so that drift hits all alike."""

    def timed(call: Callable[[], Any]) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - started) / repeats

    _, *turns = [{name: timed(call) for name, call in calls.items()} for _ in range(1 + rounds)]
    return {name: round(statistics.median(turn[name] for turn in turns), 5) for name in calls}


def one_update(example: ModuleType, arm: str, data: Any, size: Any) -> tuple[Any, tuple[Any, ...]]:
    """What `training.train` does in each of the example's steps, jitted, and its arguments."""
    rates, (params, (batch,)) = example.ARMS[arm], example.begin(arm, data, size, 0, 1)
    gradient, optimizer = example.gradient(arm, rates.inner), example.optimizer(rates)

    def update(params: Any, moments: Any, average: Any, *batch: Any) -> Any:
        changes, moments = optimizer.update(gradient(params, *batch, jax.random.key(0))[1], moments, params)
        params = optax.apply_updates(params, changes)
        return params, moments, optax.incremental_update(params, average, 0.1)

    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "tasks"), jax.P())
    return jax.jit(update), jax.device_put((params, optimizer.init(params), params, *batch), everywhere)


def neighbour(rate: float, direction: int) -> float:
    """The next rate up or down in 0.1, 0.3, 1, 3 and so on."""
    decade, is_three = divmod(round(2 * math.log10(rate)) + direction, 2)
    return float(f"{3 if is_three else 1}e{decade}")


def climb(start: tuple[float, ...], merit: Callable[[tuple[float, ...]], float]) -> tuple[float, ...]:
    """Moves one rate at a time, for as long as that raises `merit`, which should be cached. Zeros stay zero."""
    best = start
    for position in (position for position, rate in enumerate(start) if rate):
        for direction in (1, -1):
            while True:
                tried = (*best[:position], neighbour(best[position], direction), *best[position + 1 :])
                if not merit(tried) > merit(best):
                    break
                best = tried
    return best
