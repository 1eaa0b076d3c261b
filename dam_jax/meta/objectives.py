"""MAML and DAML as ordinary functions of one task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta import autodiff, fast, leaves, plan
from dam_jax.meta.leaves import PyTree
from dam_jax.meta.problem import Loss, Problem, Recipe, pose
from dam_jax.meta.rules import Optimizer


class Info(NamedTuple):
    """What the losses reported on the way. Under DAML each aux is a pair (rec, style)."""

    inner_losses: jax.Array  # before each step: [steps], or [steps, 2] under DAML
    inner_aux: Any  # each leaf has a leading axis of steps
    query_aux: Any


@dataclass(frozen=True, eq=False)
class TaskLoss:
    """`(params, support, query, key, *extra)` to the query loss after adapting; with `has_aux`, (loss, Info)."""

    _recipe: Recipe

    def __call__(self, params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> Any:
        problem = pose(self._recipe, params, support, query, key, extra)
        chosen = _plan(problem, self._recipe.method)
        if chosen is None:
            results, history = autodiff.solve(problem)
        else:
            results, history = fast.solve(problem, chosen, first_order=self._recipe.method == "first_order")
        values, query_aux = zip(*results)
        value = sum(values[1:], values[0])
        if not self._recipe.has_aux:
            return value
        inner_losses, inner_aux = zip(*history)
        if len(history) == 1:
            return value, Info(inner_losses[0], inner_aux[0], query_aux[0])
        return value, Info(jnp.stack(inner_losses, axis=1), inner_aux, query_aux)


def _plan(problem: Problem, method: str) -> plan.Plan | None:
    if method == "autodiff" or problem.steps == 0:
        return None
    return plan.make(problem, only_where_it_pays=method != "factored")


def maml(
    loss: Loss,
    inner_lr: PyTree = None,
    steps: int = 1,
    *,
    query_loss: Loss | None = None,
    method: str = "auto",
    per_step: bool = False,
    has_aux: bool = False,
    mask: PyTree = True,
    inner_optimizer: Optimizer | None = None,
) -> TaskLoss:
    """The MAML objective of one task (Finn et al. 2017), differentiable through every step.

        θₖ = θₖ₋₁ − inner_lr · ∇loss(θₖ₋₁; support)        result: query_loss(θ_steps; query)

    >>> loss = lambda w, target, key: (w - target) ** 2
    >>> task_loss = maml(loss, inner_lr=0.25, steps=1)
    >>> float(jax.grad(task_loss)(0.0, 2.0, 3.0, jax.random.key(0)))
    -2.0

    Args:
        loss: `(params, batch, key, *extra) -> scalar`, any JAX function. Step k gets `fold_in(key, k)`, and the
            query `fold_in(key, steps)`.
        inner_lr: a scalar or a prefix tree of `params`. It may be traced, and so learned.
        steps: how many inner steps.
        query_loss: scores the adapted parameters; `loss` by default.
        method: "autodiff" (the definition), "factored", "auto" (the faster of those for each leaf), or the
            approximate "first_order".
        per_step: the leaves of `support` have a leading axis of `steps`, one batch for each.
        has_aux: the losses return `(scalar, aux)`, and the result is `(value, Info)`.
        mask: a prefix tree of booleans. Leaves under False take no inner step, but still get a meta-gradient.
        inner_optimizer: an Optax optimiser, instead of `inner_lr`. Every leaf then takes the dense step.
    """
    queries = (loss if query_loss is None else query_loss,)
    return TaskLoss(Recipe((loss,), queries, inner_lr, inner_optimizer, steps, method, per_step, has_aux, mask))


def daml(
    rec: Loss,
    style: Loss,
    inner_lr: PyTree = None,
    steps: int = 1,
    *,
    method: str = "auto",
    per_step: bool = False,
    has_aux: bool = False,
    mask: PyTree = True,
    inner_optimizer: Optimizer | None = None,
) -> TaskLoss:
    """The DAML objective of one task (Li et al. 2022). The options are those of `maml`.

        oldₖ = newₖ₋₁ − inner_lr · ∇rec(newₖ₋₁; support)
        newₖ = oldₖ   − inner_lr · ∇style(newₖ₋₁; support)        result: rec(old; query) + style(new; query)

    The paper's Eq. 7 starts newₖ from oldₖ₋₁, which would drop the latest reconstruction step. Both losses get
    the same keys. An `inner_optimizer` keeps a state for each loss.

    >>> rec, style = (lambda w, batch, key: (w - batch) ** 2), (lambda w, batch, key: w**2)
    >>> float(daml(rec, style, inner_lr=0.25)(1.0, 3.0, 0.0, jax.random.key(0)))
    6.25
    """
    losses = (rec, style)
    return TaskLoss(Recipe(losses, losses, inner_lr, inner_optimizer, steps, method, per_step, has_aux, mask))


def adapt(
    loss: Loss,
    params: PyTree,
    support: PyTree,
    key: jax.Array,
    *extra: Any,
    inner_lr: PyTree = None,
    steps: int = 1,
    per_step: bool = False,
    has_aux: bool = False,
    mask: PyTree = True,
    inner_optimizer: Optimizer | None = None,
) -> PyTree:
    """The parameters after the inner steps that `maml` takes with these options, as an ordinary pytree.

    For DAML's `new`, pass the sum of its two losses.

    >>> float(adapt(lambda w, target, key: (w - target) ** 2, 0.0, 2.0, jax.random.key(0), inner_lr=0.25, steps=2))
    1.5
    """
    recipe = Recipe((loss,), (), inner_lr, inner_optimizer, steps, "autodiff", per_step, has_aux, mask)
    problem = pose(recipe, params, support, None, key, extra)
    if steps <= plan.MAX_UNROLLED_STEPS:
        return problem.stepped.merge(autodiff.inner_loop(problem)[0][0])

    def step(carry: tuple[list[Any], Any], number: jax.Array) -> tuple[Any, None]:
        grads, _ = jax.grad(problem.inner[0], has_aux=True)(carry[0], number)
        return problem.rule.apply(carry[0], grads, carry[1]), None

    start = problem.leaves, problem.rule.init(problem.leaves)
    (adapted, _), _ = lax.scan(step, start, jnp.arange(steps))
    return problem.stepped.merge(adapted)


def explain(
    task_loss: Callable[..., Any], params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any
) -> dict[str, tuple[str, str]]:
    """For each leaf of `params`, by its `keystr`: ("factored" or "dense", why). Takes one task; computes nothing.

    >>> params = {"w": jnp.ones((64, 64)), "b": jnp.ones(64)}
    >>> loss = lambda p, x, key: jnp.tanh(x @ p["w"] + p["b"]).sum()
    >>> x = jnp.ones((4, 64))
    >>> explain(maml(loss, inner_lr=0.1), params, x, x, jax.random.key(0))["['w']"]
    ('factored', 'rank 4 on 64 x 64')
    """
    if not isinstance(task_loss, TaskLoss):
        raise TypeError("explain takes what maml or daml returned, not a function wrapped around it")
    recipe = task_loss._recipe
    problem = pose(recipe, params, support, query, key, extra)
    chosen = _plan(problem, recipe.method)
    plain = plan.Way("dense", "method is autodiff" if recipe.steps else "there are no inner steps")
    ways = dict(zip(problem.stepped.positions, chosen.ways if chosen else [plain] * len(problem.leaves)))

    def way(position: int, leaf: Any) -> tuple[str, str]:
        why = "is masked out" if leaves.is_differentiable(leaf) else "is not floating-point"
        name, reason = ways.get(position, ("dense", f"{why}, so never stepped"))
        return name, reason

    paths = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path): way(position, leaf) for position, (path, leaf) in enumerate(paths)}
