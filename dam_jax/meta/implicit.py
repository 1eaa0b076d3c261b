"""Implicit MAML: the meta-gradient by the implicit function theorem, without differentiating the inner steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta.engine import inner_loop, learning_rates, leaves, update_rules
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_jax.meta.engine.options import Loss, Options, Scalar, check_steps
from dam_jax.meta.objectives import adapt
from dam_kernels import refusals
from dam_kernels.jaxprs import symmetry, tracing

_MAX_STEPS, _MAX_SOLVER_STEPS, _MAX_REFINEMENTS = 100_000, 1000, 20
_PATIENCE = 200  # steps without a smaller gradient norm, after which descent is taken to be stuck

_Linear = Callable[[Leaves], Leaves]


class Residuals(NamedTuple):
    """Each solution's estimated error, relative to its distance from the initial guess. 1 means no progress."""

    descent: jax.Array  # of the inner problem's solution
    solver: jax.Array  # of the linear system's


class _Problem(NamedTuple):
    start: Leaves
    inner_grad: _Linear  # the gradient of the regularised inner loss
    descend: Callable[[Leaves], Leaves]
    score: Callable[[Leaves], jax.Array]
    is_symmetric: bool  # whether the Hessian is provably symmetric


class _Estimate(NamedTuple):
    point: Leaves
    correction: Leaves  # the next Newton step
    error: jax.Array


@dataclass(frozen=True, eq=False)
class ImplicitTaskLoss:
    """`(params, support, query, key, *extra)` to the query loss at the inner problem's solution."""

    _loss: Loss
    _query_loss: Loss
    _inner_lr: PyTree
    _proximal: Scalar
    _steps: int | None
    _solver_steps: int | None
    _tolerance: float | None

    def __call__(self, params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> jax.Array:
        problem = self._problem(params, support, query, key, extra)

        def descend(_: Any, start: Leaves) -> Leaves:
            if self._steps is not None:
                return problem.descend(start)
            advice = "try another inner_lr, a larger proximal or a larger tolerance, or give steps"
            return self._accepted(self._minimum(problem, problem.descend(start), _MAX_REFINEMENTS), "descent", advice)

        def linear_solve(hessian: _Linear, target: Leaves) -> Leaves:
            if self._solver_steps is not None:
                return self._solve(problem, hessian, target, self._solver_steps)
            advice = "try a larger proximal or a larger tolerance, or give solver_steps"
            solver = "conjugate gradients" if problem.is_symmetric else "BiCGSTAB"
            return self._accepted(self._solution(problem, hessian, target), solver, advice)

        # `custom_linear_solve` makes reverse mode solve the transposed system, and not differentiate the solver.
        solvers = {"solve": linear_solve, "transpose_solve": linear_solve}
        solve = partial(lax.custom_linear_solve, **solvers, symmetric=problem.is_symmetric)
        return problem.score(lax.custom_root(problem.inner_grad, problem.start, descend, solve))

    def residuals(self, params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> Residuals:
        """Solves one task as its gradient would, and returns both residuals. It never raises for a large one."""
        problem = self._problem(params, support, query, key, extra)
        found = self._minimum(problem, problem.descend(problem.start), _MAX_REFINEMENTS * (self._steps is None))
        (_, pull_back), target = jax.vjp(problem.inner_grad, found.point), jax.grad(problem.score)(found.point)
        return Residuals(found.error, self._solution(problem, lambda vector: pull_back(vector)[0], target).error)

    def _problem(self, params: PyTree, support: PyTree, query: PyTree, key: jax.Array, extra: Any) -> _Problem:
        active = leaves.differentiable(params)
        start = [jnp.asarray(leaf) for leaf in active.of(params)]
        if any(map(jnp.iscomplexobj, start)):
            raise TypeError("implicit_maml takes real parameters only")

        def regularised(point: PyTree, batch: PyTree, key: jax.Array) -> jax.Array:
            distance = update_rules.squared_norm([now - first for now, first in zip(active.of(point), start)])
            return self._loss(point, batch, key, *extra) + self._proximal / 2 * distance

        def inner_grad(point: Leaves) -> Leaves:
            return jax.grad(
                lambda point: regularised(active.merge(point), support, jax.random.fold_in(key, self._steps or 0))
            )(point)

        def descend(point: Leaves) -> Leaves:
            if self._steps is None:
                return self._to_tolerance(inner_grad, active.merge(point))
            return active.of(
                adapt(regularised, active.merge(point), support, key, inner_lr=self._inner_lr, steps=self._steps)
            )

        query_key = jax.random.fold_in(key, 1 if self._steps is None else self._steps)

        def score(point: Leaves) -> jax.Array:
            return self._query_loss(active.merge(point), query, query_key, *extra)

        traced = tracing.trace(lambda point: regularised(active.merge(point), support, key), start)
        return _Problem(start, inner_grad, descend, score, not symmetry.obstacle(traced.body.jaxpr))

    def _to_tolerance(self, inner_grad: _Linear, params: PyTree) -> Leaves:
        fit = inner_loop.init(Options(inner_lr=self._inner_lr), params)
        learning_rates.check(self._inner_lr, fit, steps=1)
        first = inner_grad(fit.weights)
        enough = self._solver_tolerance(first) * self._scale(fit.weights, first)

        def condition(state: Any) -> jax.Array:
            count, _, grads, _, since_lowest = state
            return (
                (_norm(grads) > enough) & jnp.isfinite(_norm(grads)) & (count < _MAX_STEPS) & (since_lowest < _PATIENCE)
            )

        def step(state: Any) -> Any:
            count, point, grads, lowest, since_lowest = state
            each = zip(point, grads, learning_rates.at_step(self._inner_lr, fit, count))
            point = [tracing.typed_like(leaf - lr * grad, leaf) for leaf, grad, lr in each]
            grads = inner_grad(point)
            # The norm need not fall monotonically, so a stall counts only once the norm is already small.
            is_stuck = (_norm(grads) >= lowest) & (lowest < jnp.sqrt(enough * _norm(first)))
            return count + 1, point, grads, jnp.minimum(lowest, _norm(grads)), jnp.where(is_stuck, since_lowest + 1, 0)

        return lax.while_loop(condition, step, (jnp.int32(0), fit.weights, first, _norm(first), jnp.int32(0)))[1]

    def _solve(self, problem: _Problem, hessian: _Linear, target: Leaves, steps: int | None = None) -> Leaves:
        tolerance = (
            _precision(target) if steps is not None and self._tolerance is None else self._solver_tolerance(target)
        )
        solver = jax.scipy.sparse.linalg.cg if problem.is_symmetric else jax.scipy.sparse.linalg.bicgstab
        size = jnp.where(_norm(target) > 0, _norm(target), 1)  # the solvers square it, which may underflow
        found, _ = solver(hessian, _scaled(1 / size, target), tol=tolerance, maxiter=steps or _MAX_SOLVER_STEPS)
        return _scaled(size, found)

    def _minimum(self, problem: _Problem, reached: Leaves, refinements: int) -> _Estimate:
        """Refines the result of descent. Under bad conditioning, the gradient can be small far from the solution."""
        floor = _precision(reached) ** 0.5 * _norm(problem.start)  # in case the start is already a solution
        return self._refined(
            problem, partial(jax.linearize, problem.inner_grad), problem.start, reached, floor, refinements
        )

    def _solution(self, problem: _Problem, hessian: _Linear, target: Leaves) -> _Estimate:
        found = self._solve(problem, hessian, target, self._solver_steps)
        zeros, refinements = list(map(jnp.zeros_like, target)), _MAX_REFINEMENTS * (self._solver_steps is None)
        return self._refined(problem, lambda x: (_minus(hessian(x), target), hessian), zeros, found, 0.0, refinements)

    def _refined(
        self, problem: _Problem, linearised: Any, start: Leaves, reached: Leaves, floor: Any, refinements: int
    ) -> _Estimate:
        """Takes Newton steps towards a zero of the residual while they shrink. The next step estimates the error.

        `linearised` returns a point's residual and its Jacobian. The residual that the next step would leave counts as
        error too, divided by `proximal`, which is the smallest curvature if the loss is convex.
        """

        def estimate(point: Leaves) -> _Estimate:
            residual, jacobian = linearised(point)
            correction = self._solve(problem, jacobian, residual)
            error = _norm(correction) + _norm(_minus(residual, jacobian(correction))) / self._proximal
            distance = jnp.maximum(_norm(_minus(point, start)) + _norm(correction), floor)
            return _Estimate(point, correction, _ratio(error, distance))

        def refine(state: tuple[Any, _Estimate]) -> tuple[Any, _Estimate]:
            left, last = state
            new = estimate(_minus(last.point, last.correction))
            is_better = _norm(new.correction) < _norm(last.correction)
            return jnp.where(is_better, left - 1, 0), jax.tree.map(partial(jnp.where, is_better), new, last)

        first, tolerance = (jnp.int32(refinements), estimate(reached)), self._solver_tolerance(reached)
        return lax.while_loop(lambda state: (state[0] > 0) & (state[1].error > tolerance), refine, first)[1]

    def _solver_tolerance(self, like: Leaves) -> float:
        """The solvers' own tolerance. It is below the accepted one, since they only estimate the residual."""
        return _precision(like) ** (2 / 3) if self._tolerance is None else self._tolerance / 2

    def _scale(self, start: Leaves, first_grad: Leaves) -> jax.Array:
        """The first gradient's norm, unless the start is a solution already, up to rounding."""
        return jnp.maximum(_norm(first_grad), _precision(start) ** 0.5 * self._proximal * _norm(start))

    def _accepted(self, found: _Estimate, search: str, advice: str) -> Leaves:
        limit = self._tolerance or _precision(found.point) ** (1 / 3)
        message = f"implicit_maml's {search} did not converge to a residual of {limit:.1g}; {advice}"
        zero = refusals.zero_unless(~(found.error <= limit), message)
        return [tracing.typed_like(leaf + zero, leaf) for leaf in found.point]


def _precision(arrays: Leaves) -> float:
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in arrays)


def _norm(arrays: Leaves) -> jax.Array:
    return jnp.sqrt(update_rules.squared_norm(arrays))


def _ratio(norm: jax.Array, scale: jax.Array) -> jax.Array:
    return norm / jnp.where(scale == 0, 1, scale)


def _minus(first: Leaves, second: Leaves) -> Leaves:
    return [tracing.typed_like(a - b, a) for a, b in zip(first, second)]


def _scaled(factor: jax.Array, arrays: Leaves) -> Leaves:
    return [tracing.typed_like(factor * leaf, leaf) for leaf in arrays]


def implicit_maml(
    loss: Loss,
    inner_lr: PyTree,
    steps: int | None = None,
    *,
    proximal: Scalar,
    solver_steps: int | None = None,
    tolerance: float | None = None,
    query_loss: Loss | None = None,
) -> ImplicitTaskLoss:
    """The objective of implicit MAML (Rajeswaran et al. 2019), whose memory does not grow with the steps.

        φ = argmin loss(φ; support) + proximal / 2 · |φ − θ|²        result: query_loss(φ; query)

    Gradient descent from θ finds φ. The meta-gradient is then (I + ∇²loss(φ) / proximal)⁻¹ ∇query_loss(φ), which
    conjugate gradients (CG) solve for. It is right only if both have converged, and under bad conditioning a small
    residual does not show that. So Newton steps refine both solutions and estimate their errors, and too large an error
    raises an exception. If a custom derivative rule may make the Hessian asymmetric, BiCGSTAB replaces CG.

    >>> task_loss = implicit_maml(lambda w, y, key: (w - y) ** 2, 0.2, proximal=2.0)
    >>> task = 0.0, 2.0, 3.0, jax.random.key(0)
    >>> round(float(jax.grad(task_loss)(*task)), 3), bool(max(task_loss.residuals(*task)) < 1e-4)
    (-2.0, True)

    Args:
        loss: `(params, batch, key, *extra) -> scalar`. The inner problem gets `fold_in(key, 0)` throughout, and the
            query `fold_in(key, 1)`.
        inner_lr: as in `learner`. It gets no gradient, since the solution does not depend on it.
        steps: take exactly this many descent steps, converged or not. Step k then gets `fold_in(key, k)`, and the
            Hessian and the query get `fold_in(key, steps)`.
        proximal: the strength of the proximal regularisation, the paper's λ.
        solver_steps: take at most this many steps of conjugate gradients, converged or not.
        tolerance: the largest of the `Residuals` that is accepted. By default both solvers aim at 2e-5 in float32
            and 4e-11 in float64. If rounding stops them short of that, 5e-3 and 6e-6 are accepted.
        query_loss: scores φ; `loss` by default.

    Returns:
        `task_loss(params, support, query, key, *extra)`, as `maml` does. Its method `residuals` takes the same
        arguments, and returns the `Residuals` of that task.
    """
    Options(inner_lr=inner_lr)
    if steps is not None:
        check_steps("steps", steps)
    if solver_steps is not None:
        check_steps("solver_steps", solver_steps, least=1)
    for name, value in (("proximal", proximal), ("tolerance", tolerance)):
        if isinstance(value, int | float) and not value > 0:
            raise ValueError(f"{name} must be above 0; got {value}")
    return ImplicitTaskLoss(loss, query_loss or loss, inner_lr, proximal, steps, solver_steps, tolerance)
