"""The inner loop of every method but `autodiff`: factored steps for the planned leaves, dense ones for the rest."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_jax.meta import rules
from dam_jax.meta.plan import MAX_UNROLLED_STEPS, Plan
from dam_jax.meta.problem import Problem, Result
from dam_jax.meta.rules import Leaves
from dam_kernels import factored

# Up to this many updates are applied one by one. Past it, copying them into one costs less than the extra products.
_MAX_SEPARATE_UPDATES = 2
_MAX_STACKED_DENSE_SHARE = 0.25  # of all elements


class _State(NamedTuple):
    """What differs between tasks. The shared matrices stay outside, so that no scan carries or batches them."""

    moving: Leaves  # a dense leaf's value, or a factored leaf's updates
    optimizer: list[Any]  # one state per inner loss


def solve(problem: Problem, plan: Plan, first_order: bool) -> tuple[list[Result], list[Result]]:
    """As `autodiff.solve`."""
    is_factored = [way.name == "factored" for way in plan.ways]
    rates = problem.rates or []

    def weights(moving: Leaves) -> Leaves:
        triples = zip(is_factored, problem.leaves, moving)
        return [factored.Weight(shared, _compact(own)) if thin else own for thin, shared, own in triples]

    def apply(moving: Leaves, grads: Leaves, state: Any) -> tuple[Leaves, Any]:
        if not any(is_factored):
            return problem.rule.apply(moving, grads, state)
        each = zip(is_factored, moving, grads, rates)
        return [own + grad if thin else rules.descend(own, grad, rate) for thin, own, grad, rate in each], state

    def step(state: _State, number: Any, last: bool = False) -> tuple[_State, list[Leaves], list[Result]]:
        # Plain descent on two losses is descent on their sum, until DAML's `old` is needed.
        apart = last or problem.rates is None
        losses = one_weight_each(plan.inner) if apart else plan.inner
        results, each = factored.gradients(losses, weights(state.moving), rates, jnp.int32(number), apart=apart)
        moved, points, optimizer = state.moving, [], list(state.optimizer)
        for i, grads in enumerate(lax.stop_gradient(each) if first_order else each):
            moved, optimizer[i] = apply(moved, grads, optimizer[i])
            points.append(moved)
        return _State(moved, optimizer), points, results

    def one_weight_each(losses: factored.Losses) -> factored.Losses:
        """Where each loss has dense leaves of its own, stacking the losses copies those, so they must be small."""
        sizes = [leaf.size for leaf in problem.leaves]
        dense = sum(size for size, thin in zip(sizes, is_factored) if not thin)
        return losses if dense <= _MAX_STACKED_DENSE_SHARE * sum(sizes) else losses._replace(trunk=0)

    moving = [() if thin else leaf for thin, leaf in zip(is_factored, problem.leaves)]
    state = _State(moving, [problem.rule.init(problem.leaves) for _ in plan.inner])
    history = []

    def unrolled(state: _State, number: int) -> tuple[_State, list[Leaves]]:
        with jax.named_scope("inner_step"):
            state, points, results = step(state, number, last=number == problem.steps - 1)
        history.append(jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), results))
        return state, points

    if problem.steps <= MAX_UNROLLED_STEPS:
        for number in range(problem.steps):
            state, points = unrolled(state, number)
    else:
        # The first step stays outside the scan because all tasks still share its weights; the last because
        # only it must keep DAML's `old`.
        state, _ = unrolled(state, 0)
        state, middle = _middle_steps(step, state, is_factored, problem.steps - 1)
        history.append(middle)
        state, points = unrolled(state, problem.steps - 1)

    with jax.named_scope("query"):
        final = weights(state.moving)
        each = [[one if thin else own for thin, one, own in zip(is_factored, final, point)] for point in points]
        results = factored.evaluate(one_weight_each(plan.query), each, rates, jnp.int32(problem.steps))
    return results, jax.tree.map(lambda *parts: jnp.concatenate(parts), *history)


def _compact(updates: tuple[factored.Update, ...]) -> tuple[factored.Update, ...]:
    kinds = [update.kind for update in updates]
    return factored.join(updates) if any(kinds.count(kind) > _MAX_SEPARATE_UPDATES for kind in kinds) else updates


def _middle_steps(
    step: Callable[[_State, Any], tuple[_State, Any, list[Result]]], state: _State, is_factored: list[bool], end: int
) -> tuple[_State, list[Result]]:
    """Steps 1 to `end` − 1, in a scan. Factored leaves get room for all their updates up front."""

    def with_room(updates: tuple[factored.Update, ...]) -> tuple[factored.Update, ...]:
        return tuple(factored.reserve(update, end) for update in factored.join(updates))

    def into_room(updates: tuple[factored.Update, ...], rooms: int, slot: jax.Array) -> tuple[factored.Update, ...]:
        return tuple(factored.write(*pair, slot) for pair in zip(updates[:rooms], factored.join(updates[rooms:])))

    def iteration(before: _State, number: jax.Array) -> tuple[_State, list[Result]]:
        after, _, results = step(before, number)
        each = zip(is_factored, before.moving, after.moving)
        return after._replace(
            moving=[into_room(new, len(old), number) if thin else new for thin, old, new in each]
        ), results

    state = state._replace(moving=[with_room(own) if thin else own for thin, own in zip(is_factored, state.moving)])
    return _scan_in_segments(iteration, state, jnp.arange(1, end, dtype=jnp.int32))


def _scan_in_segments(iteration: Callable[..., Any], carry: Any, numbers: jax.Array) -> tuple[Any, Any]:
    """`lax.scan` whose derivative needs memory for about √n iterations, and recomputes each of them once."""
    # An iteration being differentiated holds about twice what a saved carry does.
    ideal = max(1, round(math.sqrt(len(numbers) / 2)))
    # A length that leaves no remainder saves compiling the iteration again.
    length = next((n for n in (ideal, ideal - 1, ideal + 1) if n and len(numbers) % n == 0), ideal)
    whole = len(numbers) // length * length

    def segment(carry: Any, numbers: jax.Array) -> tuple[Any, Any]:
        return lax.scan(iteration, carry, numbers)

    carry, outputs = lax.scan(jax.checkpoint(segment, prevent_cse=False), carry, numbers[:whole].reshape(-1, length))
    outputs = jax.tree.map(lambda leaf: leaf.reshape(whole, *leaf.shape[2:]), outputs)
    if whole == len(numbers):
        return carry, outputs
    carry, rest = lax.scan(jax.checkpoint(iteration, prevent_cse=False), carry, numbers[whole:])
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, rest)
