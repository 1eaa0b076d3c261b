"""An example's inner loop as one would write it in plain JAX: a scan over checkpointed steps."""

import importlib.util
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import optax

from dam_jax import meta


class Learner(NamedTuple):
    """As much of `meta.Learner` as the examples' exact arms use. Their losses ignore the key, and a fit is a dict."""

    loss: Callable[..., jax.Array]
    optimizer: optax.GradientTransformation
    mask: dict[str, bool] | None

    def init(self, params: dict[str, Any]) -> dict[str, Any]:
        return params

    params = init

    def evaluate(self, params: dict[str, Any], batch: Any, key: jax.Array) -> jax.Array:
        return self.loss(params, batch, key)

    def run(self, params: dict[str, Any], batches: Any, key: jax.Array, *extra: Any, steps: int | None = None) -> Any:
        def step(carry: Any, batch: Any) -> tuple[Any, jax.Array]:
            stepped, state = carry
            batch = batch if steps is None else batches
            value, grads = jax.value_and_grad(lambda stepped: self.loss(params | stepped, batch, key, *extra))(stepped)
            changes, state = self.optimizer.update(grads, state)
            return (optax.apply_updates(stepped, changes), state), value

        stepped = {name: value for name, value in params.items() if self.mask is None or self.mask[name]}
        start, inputs = (stepped, self.optimizer.init(stepped)), batches if steps is None else None
        (stepped, _), values = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, inputs, steps)
        return params | stepped, meta.RunInfo(values, None, None)


def learner(loss: Any, inner_lr: Any = None, *, inner_optimizer: Any = None, mask: Any = None, **_: Any) -> Learner:
    return Learner(loss, inner_optimizer or optax.sgd(inner_lr), mask)


def copy_of(example: ModuleType) -> ModuleType:
    """A second import of the example, with the plain loop. It still spreads its tasks with our `value_and_grad`."""
    copy = importlib.util.module_from_spec(example.__spec__)
    example.__spec__.loader.exec_module(copy)
    copy.meta = SimpleNamespace(learner=learner, value_and_grad=meta.value_and_grad)
    return copy
