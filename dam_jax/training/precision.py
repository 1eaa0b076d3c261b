"""Two properties of a meta-training step: its matmul precision, and the share of it that uses low-rank updates."""

from collections.abc import Callable
from typing import Any

import jax

from dam_jax import meta


def of_inner_steps(setting: str, method: str) -> str:
    """Raises "high" to "highest" for the "autodiff" method on a GPU.

    There "high" means TF32, which can round a small inner update away. The other methods prevent that by dithering.
    """
    return "highest" if (setting, method, meta.current_target().platform) == ("high", "autodiff", "gpu") else setting


def factored_share(task_loss: Callable[..., Any], params: Any, support: Any, query: Any, *rest: Any) -> float:
    """The fraction of the parameters whose inner updates stay low-rank. The batches have a leading task axis."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (params, *rest))
    task = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (support, query))
    methods = meta.explain(task_loss, shapes[0], *task, *shapes[1:])
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    return sum(size for size, (method, _) in zip(sizes, methods.values()) if method == "factored") / sum(sizes)
