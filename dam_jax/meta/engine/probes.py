"""Lets `explain`, `check`, `estimate` and `benchmark` reach the inner loops within any function, even a jitted one."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import jax

from dam_jax.meta.engine.cost_model import Work
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.loop_types import LeafMethod
from dam_jax.meta.engine.policies import Choice, Schedule

Report = Callable[[Fit, list[LeafMethod]], None]


class Overrides(NamedTuple):
    method: str | None = None  # replaces the method of every loop
    report: Report | None = None  # called with each outermost loop's per-leaf methods
    report_microbatch: Callable[[int], None] | None = None  # called with the number of tasks per microbatch
    choose: Callable[[dict[int, Work], list[Schedule]], Choice] | None = None  # replaces the cost model, to measure it


# This is part of `jit`'s cache key, so a function that was traced before is traced again.
overrides = jax.make_user_context(default_value=Overrides())

_inside_a_loop = ContextVar("inside_a_loop", default=False)


def report_microbatch(tasks: int) -> None:
    if overrides.value.report_microbatch:
        overrides.value.report_microbatch(tasks)


@contextlib.contextmanager
def one_loop(counts: bool) -> Iterator[Report]:
    """Yields the loop's reporting callback. Loops nested in its losses are traced many times, so they do not report."""
    report = overrides.value.report if counts and not _inside_a_loop.get() else None
    token = _inside_a_loop.set(True)
    try:
        yield report or (lambda fit, methods: None)
    finally:
        _inside_a_loop.reset(token)
