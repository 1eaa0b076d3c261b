"""The precision of a step that differentiates through inner steps, and how much of it is factored."""

from collections.abc import Callable
from typing import Any

import jax

from dam_jax import meta


def of_inner_steps(setting: str, method: str) -> str:
    """On a GPU "high" is TF32, whose rounding may swallow a dense step. Only "autodiff" does not dither it."""
    return "highest" if (setting, method, meta.current_target().platform) == ("high", "autodiff", "gpu") else setting


def factored_share(task_loss: Callable[..., Any], params: Any, support: Any, query: Any, *rest: Any) -> float:
    """The fraction of parameter elements in factored leaves, for batches with a task axis."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (params, *rest))
    task = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (support, query))
    ways = meta.explain(task_loss, shapes[0], *task, *shapes[1:])
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    return sum(size for size, (way, _) in zip(sizes, ways.values()) if way == "factored") / sum(sizes)
