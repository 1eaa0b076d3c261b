"""One task, reduced to what an inner loop needs: a list of leaves, and losses of (leaves, step number)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta import leaves as tree_leaves
from dam_jax.meta import rules
from dam_jax.meta.leaves import PyTree
from dam_jax.meta.rules import Leaves
from dam_kernels.equations import varying_axes

METHODS = ("auto", "factored", "autodiff", "first_order")

Loss = Callable[..., Any]  # (params, batch, key, *extra) -> scalar, or (scalar, aux)
Result = tuple[jax.Array, Any]  # (loss, aux)
StepLoss = Callable[[Leaves, Any], Result]


@dataclass(frozen=True)
class Recipe:
    """MAML has one inner loss and one query loss. DAML has two of each."""

    inner: tuple[Loss, ...]
    query: tuple[Loss, ...]
    inner_lr: PyTree
    inner_optimizer: rules.Optimizer | None
    steps: int
    method: str
    per_step: bool
    has_aux: bool
    mask: PyTree

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}; got {self.method!r}")
        if not hasattr(self.steps, "__index__") or self.steps < 0:
            raise ValueError(f"steps must be a whole number, 0 or more; got {self.steps!r}")
        if (self.inner_lr is None) == (self.inner_optimizer is None):
            raise ValueError("give either inner_lr or inner_optimizer")


class Problem(NamedTuple):
    stepped: tree_leaves.Selection
    leaves: Leaves
    rates: list[Any] | None  # None with an optimiser
    rule: rules.Rule
    inner: list[StepLoss]
    query: list[StepLoss]
    steps: int


def pose(recipe: Recipe, params: PyTree, support: PyTree, query: PyTree, key: Any, extra: tuple[Any, ...]) -> Problem:
    stepped = tree_leaves.differentiable(params, recipe.mask)
    leaves = [jnp.asarray(leaf) for leaf in stepped.of(params)]
    if recipe.per_step:
        _check_step_axis(support, recipe.steps)

    def support_at(step: Any) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[step], support) if recipe.per_step else support

    def on(loss: Loss, batch_at: Callable[[Any], PyTree]) -> StepLoss:
        def step_loss(leaves: Leaves, step: Any) -> Result:
            result = loss(stepped.merge(leaves), batch_at(step), jax.random.fold_in(key, step), *extra)
            return _as_result(result, recipe.has_aux)

        return step_loss

    inner = [on(loss, support_at) for loss in recipe.inner]
    if recipe.inner_optimizer is None:
        rates = _rates(recipe.inner_lr, stepped)
        rule = rules.gradient_descent(rates)
    else:
        rates, rule = None, rules.from_optimizer(recipe.inner_optimizer, stepped)
    leaves = _one_copy_per_device(leaves, inner, rates)
    return Problem(stepped, leaves, rates, rule, inner, [on(f, lambda _: query) for f in recipe.query], recipe.steps)


def _as_result(result: Any, has_aux: bool) -> Result:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("with has_aux=True, a loss must return (scalar, aux)")
    value, aux = result if has_aux else (result, None)
    if isinstance(value, tuple | list):
        raise TypeError("a loss must return a scalar; pass has_aux=True if it returns (scalar, aux)")
    if jnp.ndim(value):
        raise TypeError(f"a loss must return a scalar; got shape {jnp.shape(value)}")
    return jnp.asarray(value), aux


def _check_step_axis(support: PyTree, steps: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(support):
        if jnp.shape(leaf)[:1] != (steps,):
            raise ValueError(
                f"with per_step=True, support{jax.tree_util.keystr(path)} needs a leading axis of "
                f"steps={steps}; its shape is {jnp.shape(leaf)}"
            )


def _rates(inner_lr: PyTree, stepped: tree_leaves.Selection) -> list[Any]:
    rates = stepped.of(tree_leaves.spread_prefix("inner_lr", inner_lr, stepped.tree))
    for rate, leaf in zip(rates, stepped.of(stepped.tree)):
        trailing = zip(jnp.shape(rate)[::-1], jnp.shape(leaf)[::-1])
        if jnp.ndim(rate) > jnp.ndim(leaf) or any(n not in (1, wanted) for n, wanted in trailing):
            raise ValueError(f"an inner_lr of shape {jnp.shape(rate)} does not fit a leaf of shape {jnp.shape(leaf)}")
    return rates


def _one_copy_per_device(leaves: Leaves, inner: list[StepLoss], rates: list[Any] | None) -> Leaves:
    """Inside `shard_map`, marks the leaves as varying wherever the inner losses do.

    JAX sums the gradient of a replicated value over devices, so each task would adapt on every task's data.
    A loss that averages itself over an axis does not vary along it, and keeps that sum.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return leaves
    traced = jax.make_jaxpr(lambda: ([loss(leaves, 0)[0] for loss in inner], rates))()
    axes = frozenset().union(*map(varying_axes, traced.out_avals))
    return [lax.pcast(leaf, tuple(axes - varying_axes(jax.typeof(leaf))), to="varying") for leaf in leaves]
