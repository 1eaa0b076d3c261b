"""Implicit MAML: the meta-gradient from the inner problem's solution, not from the path to it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta import leaves, rules
from dam_jax.meta.leaves import Leaves, PyTree
from dam_jax.meta.objectives import adapt
from dam_jax.meta.options import Loss, Options, Scalar, check_count


def implicit_maml(
    loss: Loss, inner_lr: PyTree, steps: int, *, proximal: Scalar, solver_steps: int, query_loss: Loss | None = None
) -> Callable[..., jax.Array]:
    """The objective of implicit MAML (Rajeswaran et al. 2019), whose memory does not grow with `steps`.

        φ = argmin loss(φ; support) + proximal / 2 · |φ − θ|²        result: query_loss(φ; query)

    `steps` of descent from θ find φ, and conjugate gradients solve for (I + ∇²loss(φ) / proximal)⁻¹ ∇query_loss(φ).
    That is the gradient in θ as far as both have converged, which needs the matrix to be positive definite.

    >>> task_loss = implicit_maml(lambda w, y, key: (w - y) ** 2, 0.2, 50, proximal=2.0, solver_steps=1)
    >>> round(float(jax.grad(task_loss)(0.0, 2.0, 3.0, jax.random.key(0))), 4)
    -2.0

    Args:
        loss: `(params, batch, key, *extra) -> scalar`. Step k gets `fold_in(key, k)`; the Hessian and the query
            get `fold_in(key, steps)`.
        inner_lr: as in `learner`. It gets no gradient, since the solution does not depend on it.
        steps: how many steps of descent.
        proximal: how strongly φ is held to θ.
        solver_steps: the most steps of conjugate gradients.
        query_loss: scores φ; `loss` by default.

    Returns:
        `task_loss(params, support, query, key, *extra)`, as `maml` does.
    """
    Options(inner_lr=inner_lr)
    check_count("steps", steps)
    check_count("solver_steps", solver_steps, least=1)
    if isinstance(proximal, int | float) and not proximal > 0:
        raise ValueError(f"proximal must be above 0; got {proximal}")

    def task_loss(params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> jax.Array:
        moving, last_key = leaves.differentiable(params), jax.random.fold_in(key, steps)
        start = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in moving.of(params)]
        if any(map(jnp.iscomplexobj, start)):
            raise TypeError("implicit_maml takes real parameters only")

        def held(point: PyTree, batch: PyTree, key: jax.Array) -> jax.Array:
            distance = rules.squared_norm([now - first for now, first in zip(moving.of(point), start)])
            return loss(point, batch, key, *extra) + proximal / 2 * distance

        def descend(_: Any, point: Leaves) -> Leaves:
            return moving.of(adapt(held, moving.merge(point), support, key, inner_lr=inner_lr, steps=steps))

        def conjugate_gradients(hessian: Callable[[Leaves], Leaves], target: Leaves) -> Leaves:
            precision = max(float(jnp.finfo(leaf.dtype).eps) for leaf in start)
            return jax.scipy.sparse.linalg.cg(hessian, target, tol=precision, maxiter=solver_steps)[0]

        def solve(hessian: Callable[[Leaves], Leaves], target: Leaves) -> Leaves:
            # Declared linear, so that reverse mode solves again and does not look inside.
            return lax.custom_linear_solve(hessian, target, conjugate_gradients, symmetric=True)

        slope = jax.grad(lambda point: held(moving.merge(point), support, last_key))
        solution = lax.custom_root(slope, start, descend, solve)
        return (loss if query_loss is None else query_loss)(moving.merge(solution), query, last_key, *extra)

    return task_loss
