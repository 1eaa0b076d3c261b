"""An example's inner loop as one would write it in plain JAX, in each of the hand-written ways."""

import importlib.util
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import optax

from dam_jax import meta
from experiments.speed import jax_peer


class Learner(NamedTuple):
    """As much of `meta.Learner` as the examples' exact arms use. Their losses ignore the key, and a fit is a dict."""

    way: str
    loss: Callable[..., jax.Array]
    optimizer: optax.GradientTransformation
    mask: dict[str, bool] | None

    def init(self, params: dict[str, Any]) -> dict[str, Any]:
        return params

    params = init

    def evaluate(self, params: dict[str, Any], batch: Any, key: jax.Array) -> jax.Array:
        return self.loss(params, batch, key)

    def run(self, params: dict[str, Any], batches: Any, key: jax.Array, *extra: Any, steps: int | None = None) -> Any:
        stepped = {name: value for name, value in params.items() if self.mask is None or self.mask[name]}
        frozen = {name: value for name, value in params.items() if name not in stepped}
        moving = {i: value for i, value in enumerate(extra) if isinstance(value, jax.Array)}  # the rows' weights
        fixed = [None if i in moving else value for i, value in enumerate(extra)]

        def loss(stepped: Any, shared: Any, _: None, batch: Any, fixed: Any) -> jax.Array:
            (frozen, moving), (only_batch, key, others) = shared, fixed
            given = [moving.get(i, value) for i, value in enumerate(others)]
            return self.loss(frozen | stepped, only_batch if batch is None else batch, key, *given)

        each, only = (batches, None) if steps is None else (None, batches)
        inputs = (frozen, moving), None, each, (only, key, fixed)
        stepped, values = jax_peer.scan(self.way, self.optimizer, loss, stepped, *inputs, length=steps)
        return params | stepped, meta.RunInfo(values, None, None)


def copy_of(example: ModuleType, way: str) -> ModuleType:
    """A second import of the example. With a peer's loop, it still spreads its tasks with our `value_and_grad`."""

    def learner(loss: Any, inner_lr: Any = None, *, inner_optimizer: Any = None, mask: Any = None, **_: Any) -> Learner:
        return Learner(way, loss, inner_optimizer or optax.sgd(inner_lr), mask)

    copy = importlib.util.module_from_spec(example.__spec__)
    example.__spec__.loader.exec_module(copy)
    if way != "auto":
        copy.meta = SimpleNamespace(learner=learner, value_and_grad=meta.value_and_grad)
    return copy
