"""DAML as plain `grad` of `grad`, with every saving that is not factoring.

With one inner step this is `method="autodiff"`. Earlier steps take one gradient of the summed losses, and past four
they run in a scan that recomputes them. It shares our model, our `value_and_grad` and our compiler options.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax


def daml(losses: Any, rate: float, steps: int) -> Callable[..., jax.Array]:
    def task_loss(params: Any, support: Any, query: Any, *rest: Any) -> jax.Array:
        def descend(point: Any, loss: Callable[..., jax.Array], at: Any) -> Any:
            return optax.tree.add_scale(point, -rate, jax.grad(loss)(at, support, *rest))

        def early_step(point: Any, _: None = None) -> tuple[Any, None]:
            return descend(point, lambda *inputs: losses.rec(*inputs) + losses.style(*inputs), point), None

        if steps > 4:
            params, _ = jax.lax.scan(jax.checkpoint(early_step, prevent_cse=False), params, length=steps - 1)
        else:
            for _ in range(steps - 1):
                params, _ = early_step(params)
        old = descend(params, losses.rec, params)
        return losses.rec(old, query, *rest) + losses.style(descend(old, losses.style, params), query, *rest)

    return task_loss
