"""The definition of the inner loop. `jax.grad` of this is grad of grad; every other method is tested against it."""

from typing import Any

import jax
import jax.numpy as jnp

from dam_jax.meta.problem import Problem, Result
from dam_jax.meta.rules import Leaves


def solve(problem: Problem) -> tuple[list[Result], list[Result]]:
    """Each query loss at its adapted point, and each inner loss at every step."""
    points, history = inner_loop(problem)
    return [loss(point, problem.steps) for loss, point in zip(problem.query, points)], history


def inner_loop(problem: Problem) -> tuple[list[Leaves], list[Result]]:
    """A step takes every loss's gradient at one point, and applies them in turn: DAML's (old, new)."""
    points = [problem.leaves for _ in problem.inner]
    states = [problem.rule.init(problem.leaves) for _ in problem.inner]
    history: list[list[Result]] = [[] for _ in problem.inner]
    for step in range(problem.steps):
        start = moved = points[-1]
        for i, loss in enumerate(problem.inner):
            result, grads = jax.value_and_grad(loss, has_aux=True)(start, step)
            moved, states[i] = problem.rule.apply(moved, grads, states[i])
            points[i] = moved
            history[i].append(result)
    return points, [stack(results) for results in history]


def stack(results: list[Any]) -> Any:
    return jax.tree.map(lambda *steps: jnp.stack(steps), *results) if results else (jnp.zeros(0), None)
