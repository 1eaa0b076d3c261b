"""Reports which leaves an inner loop factors, and why."""

from collections.abc import Callable
from typing import Any

import jax

from dam_jax.meta.engine import leaves, probes
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import Leaves
from dam_jax.meta.engine.loop_types import LeafMethod
from dam_jax.meta.engine.options import check_count


class _Found(BaseException):
    """Stops tracing early. It is not an `Exception`, because the fallbacks would catch that."""


def explain(task_loss: Callable[..., Any], *args: Any, loop: int = 0, **kwargs: Any) -> dict[str, tuple[str, str]]:
    """Says which leaves get low-rank updates, and why. It traces `task_loss(*args, **kwargs)` and computes nothing.

    >>> import jax.numpy as jnp
    >>> from dam_jax.meta import maml
    >>> params = {"w": jnp.ones((64, 64)), "b": jnp.ones(64)}
    >>> loss = lambda p, x, key: jnp.tanh(x @ p["w"] + p["b"]).sum()
    >>> x = jnp.ones((4, 64))
    >>> explain(maml(loss, inner_lr=0.1), params, x, x, jax.random.key(0))["['w']"]
    ('factored', 'rank 4 on 64 x 64')

    Args:
        task_loss: any function that calls `Learner.run`, `adapt`, or what `maml` or `daml` returned.
        *args: its arguments. A `jax.ShapeDtypeStruct` may stand for any array.
        loop: which of its inner loops to report, counted from 0 in the order of tracing.
        **kwargs: its keyword arguments.

    Returns:
        For each leaf of that loop's `params`, by its `keystr`: ("factored" or "dense", why).
    """
    check_count("loop", loop)
    reports = []

    def report(fit: Fit, methods: list[LeafMethod]) -> None:
        reports.append(_by_name(fit, methods))
        if len(reports) > loop:
            raise _Found

    shapes = leaves.arrays((args, kwargs), leaves.is_shape)

    def call(arrays: Leaves) -> None:
        given, named = shapes.merge(arrays)
        task_loss(*given, **named)

    try:
        with probes.overrides(probes.overrides.value._replace(report=report)):
            jax.eval_shape(call, shapes.of(shapes.tree))
    except _Found:
        return reports[loop]
    raise ValueError(f"loop={loop} is out of range: the function runs {len(reports)} inner loops")


def _by_name(fit: Fit, methods: list[LeafMethod]) -> dict[str, tuple[str, str]]:
    layout = fit.layout
    masked = leaves.differentiable(fit.frozen).positions
    reasons = {layout.frozen[i]: "is masked out" for i in masked}
    reasons |= {i: "is a constant of an Equinox module" for i, value in layout.constants if isinstance(value, float)}
    parts = {i: f", in the {sum(rows)} of {len(rows)} layers that are stepped" for i, rows in layout.rows}
    found = {i: (method.name, method.reason + parts.get(i, "")) for i, method in zip(layout.stepped, methods)}
    return {
        name: found.get(i, ("dense", f"{reasons.get(i, 'is not floating-point')}, so never stepped"))
        for i, name in enumerate(leaves.names(layout.structure))
    }
