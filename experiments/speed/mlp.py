"""A model that is not ours: a plain MLP, written with no thought of factoring. A "token" is one row of its input."""

from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

WIDTH, DEPTH = 1024, 4


def arguments(tasks: int, rows: int, seed: int = 0) -> tuple[Any, Any, Any, jax.Array, None]:
    """(params, support, query, key, critic). A batch has each loss's inputs."""
    rng = np.random.default_rng(seed)
    params = {f"w{i}": rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for i in range(DEPTH)}
    params |= {f"b{i}": np.zeros(WIDTH, np.float32) for i in range(DEPTH)}
    support, query = (tuple(batch) for batch in rng.standard_normal((2, 2, tasks, rows, WIDTH), np.float32))
    return params, support, query, jax.random.key(seed), None


def losses(library: Any) -> SimpleNamespace:
    """`library` is `jax.numpy` or `torch`."""

    def network(params: Any, x: Any) -> Any:
        for i in range(DEPTH):
            x = library.tanh(x @ params[f"w{i}"] + params[f"b{i}"])
        return x

    def rec(params: Any, batch: Any, *_: Any) -> Any:
        return ((network(params, batch[0]) - batch[0]) ** 2).mean()

    def style(params: Any, batch: Any, *_: Any) -> Any:
        return ((network(params, batch[1]) - 1) ** 2).mean()

    return SimpleNamespace(rec=rec, style=style, both=lambda *arguments: rec(*arguments) + style(*arguments))
