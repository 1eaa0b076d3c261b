"""Reverse mode for `lax.while_loop`, which JAX lacks because the number of iterations is not static.

ODE solvers and equilibrium layers avoid that limit with a custom rule, but the rule itself contains such loops, and a
meta-gradient must differentiate it. A line search has them too. Here the backward pass first counts the iterations, and
then rematerialises them from a few checkpoints. That is the transpose of the loop's forward mode, so it assumes nothing
about the rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import activity, primitives, tracing, transposition
from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.rewriting import Rewrite
from dam_kernels.jaxprs.transposition import Arrays, Some, replaced

# Up to 16² iterations, each runs five times in all. Past that, the time grows with the square of their number.
_CHECKPOINTS, _LEVELS = 16, 2


def _is_loop(eqn: core.JaxprEqn) -> bool:
    return eq.as_while(eqn) is not None and not activity.has_external_effects(eqn)


def _reversible(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    return transposition.call(_Loop(eqn), operands, partial(activity.active_results, eqn))


REVERSIBLE = Rewrite(_is_loop, _reversible)


def are_in_a_rule(loss: tracing.Staged) -> bool:
    """Whether the loss's gradient has such a loop from a custom derivative rule."""
    calls = filter(primitives.may_be_a_backward_rule, tracing.walk(loss.body.jaxpr))
    # Some rules can be traced only for the inputs that are really differentiated, so also look in the primal function.
    has_own_loop = any(_is_loop(inner) for eqn in calls for inner in tracing.walk_within(eqn))
    return has_own_loop or any(REVERSIBLE.applies_to(rule.jaxpr) for rule in loss.rules)


@dataclass(frozen=True, eq=False, repr=False)  # see `Staged` for why it has no repr
class _Loop:
    """A `transposition.Function`."""

    eqn: core.JaxprEqn

    def __call__(self, inputs: Arrays) -> Arrays:
        return eq.bind(self.eqn, inputs)

    def mapped(self, inputs: Sequence[bool]) -> tuple[transposition.Function, Sequence[bool]]:
        return _Mapped(self, [0 if flag else None for flag in inputs]), inputs

    def pullback(self, inputs: Arrays, active: Sequence[int], cotangents: Some) -> Some:
        loop = eq.as_while(self.eqn)
        assert loop is not None
        of_test, of_step, start = loop.parts(inputs)
        first_carried = len(of_test) + len(of_step)
        # Values that only the loop condition reads, such as a residual's norm, may have an infinite derivative.
        needed = activity.needed_by(self.eqn, [i in cotangents for i in range(len(start))])
        active = [i for i in active if needed[i]]
        constants = {i: inputs[i] for i in active if len(of_test) <= i < first_carried}
        flags = activity.active_results(self.eqn, [i in active for i in range(len(inputs))])
        carried = [i for i, is_active in enumerate(flags) if is_active and tracing.is_inexact(jax.typeof(start[i]))]
        carried = [i for i in carried if needed[first_carried + i]]

        def step(carry: Arrays) -> Arrays:
            return loop.advanced(inputs, carry, eq.run)

        def step_back(carry: Arrays, so_far: tuple[Some, Some]) -> tuple[Some, Some]:
            def of_active(own_constants: Some, own_carry: Some) -> Some:
                after = loop.advanced(replaced(inputs, own_constants), replaced(carry, own_carry), REVERSIBLE.run)
                return {i: after[i] for i in carried}

            terms, before = jax.vjp(of_active, constants, {i: carry[i] for i in carried})[1](so_far[1])
            return jax.tree.map(jnp.add, so_far[0], terms), before

        count, _ = lax.while_loop(
            lambda state: loop.condition(inputs, state[1]).any(),
            lambda state: (state[0] + 1, step(state[1])),
            (jnp.int32(0), start),
        )
        sums = {i: jnp.zeros_like(tracing.upcast(value)) for i, value in constants.items()}
        last = {i: cotangents.get(i, jnp.zeros_like(start[i])) for i in carried}
        sums, first = _reverse(step, step_back, start, count, (sums, last), _LEVELS)
        found = {i: total.astype(constants[i].dtype) for i, total in sums.items()}
        return found | {first_carried + i: cotangent for i, cotangent in first.items() if first_carried + i in active}


def _reverse(
    step: Callable[..., Any], step_back: Callable[..., Any], start: Arrays, count: Any, cotangents: Any, levels: int
) -> Any:
    """Takes `cotangents` back through the `count` iterations that follow `start`."""

    def advanced(carry: Arrays, by: jax.Array) -> Arrays:
        return lax.fori_loop(jnp.int32(0), by, lambda _, carry: step(carry), carry)

    def backwards(length: jax.Array, one: Callable[[jax.Array, Any], Any]) -> Any:
        return lax.fori_loop(jnp.int32(0), length, lambda i, so_far: one(length - 1 - i, so_far), cotangents)

    if not levels:
        return backwards(count, lambda i, so_far: step_back(advanced(start, i), so_far))
    span = jnp.maximum(1, -(-count // _CHECKPOINTS))
    spans = -(-count // span)

    def keep(i: jax.Array, kept: Arrays) -> Arrays:
        following = advanced([stack[i - 1] for stack in kept], span)
        return [stack.at[i].set(value) for stack, value in zip(kept, following)]

    kept = lax.fori_loop(jnp.int32(1), spans, keep, [lax.broadcast(value, (_CHECKPOINTS,)) for value in start])

    def one_span(i: jax.Array, so_far: Any) -> Any:
        length = jnp.minimum(span, count - i * span)
        return _reverse(step, step_back, [stack[i] for stack in kept], length, so_far, levels - 1)

    return backwards(spans, one_span)


@dataclass(frozen=True, eq=False, repr=False)  # see `Staged` for why it has no repr
class _Mapped:
    """Any `transposition.Function` under `vmap`."""

    one: transposition.Function
    axes: list[int | None]

    def __call__(self, inputs: Arrays) -> Arrays:
        return jax.vmap(self.one, (self.axes,))(inputs)

    def mapped(self, inputs: Sequence[bool]) -> tuple[transposition.Function, Sequence[bool]]:
        return _Mapped(self, [0 if flag else None for flag in inputs]), inputs

    def pullback(self, inputs: Arrays, active: Sequence[int], cotangents: Some) -> Some:
        each = jax.vmap(lambda own, given: self.one.pullback(own, active, given), (self.axes, 0))(inputs, cotangents)
        return {i: found.sum(0) if self.axes[i] is None else found for i, found in each.items()}
