"""A loop whose derivative stays within a memory budget, at any length, in forward and reverse mode.

Besides its carry the loop has a history, to which each step appends an entry, and which every later step reads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import activity, footprint, tracing
from dam_kernels.jaxprs import equations as eq
from dam_kernels.scans import appending

# (carry, history, x) -> (carry, entry, y). The history is a list of stacks of entries. A stack may end in entries that
# are not yet written: their integers are zero, and by those the step must ignore their floats.
Step = Callable[[Any, list[Any], Any], tuple[Any, Any, Any]]
_Iteration = Callable[[Any, Any], tuple[Any, Any]]

# Bounds on the length of one level of nested scans. Longer levels save more carries; more levels rematerialise more.
_MAX_LEVEL_LENGTH = 16
_MIN_LEVEL_LENGTH = 4
_MAX_SEPARATE_STACKS = 2  # with more, concatenating them costs less than reading each
_PADDING_COST = 1.15  # the factor of extra saved carries that is accepted to avoid padding


class Stacking(NamedTuple):
    """How entries are stacked. A scan's carry cannot grow, so a buffer for all of them is allocated first."""

    reserve: Callable[[Any, int], Any]  # (an entry's types, count) -> room
    write: Callable[[Any, Any, jax.Array], Any]  # (room, entry, slot) -> room
    join: Callable[[list[Any]], Any]  # several stacks -> one


_NO_ENTRIES = Stacking(lambda types, count: None, lambda room, entry, slot: None, lambda stacks: None)


def iterate(
    step: Step, carry: Any, xs: Any, length: int, *, parts: int, budget: float, stacking: Stacking = _NO_ENTRIES
) -> tuple[Any, list[Any], Any]:
    """Runs `step` on each of `length` ≥ 1 entries of `xs`. Returns the last carry, the history and the stacked ys.

    The steps are split into `parts` scans. A part with a single step is traced directly.
    """
    history: list[Any] = []
    outputs: list[Any] = []
    done = 0
    while done < length:
        count = math.ceil((length - done) / parts)
        x = jax.tree.map(lambda leaf, at=done: leaf[at], xs)
        history = [stacking.join(history)] if len(history) > _MAX_SEPARATE_STACKS else history
        first = tracing.stage(lambda carry, x, seen=history: step(carry, seen, x), carry, x) if count > 1 else None
        # A step that changes the carry's types, as by making it vary between devices, cannot be in a scan.
        if first is not None and tracing.same_types(first.types[0], tracing.types_of(carry)):
            own = jax.tree.map(lambda leaf, span=slice(done, done + count): leaf[span], xs)
            room = stacking.reserve(first.types[1], count)
            scanned = step if jax.tree.leaves(room) else lambda carry, _, x, staged=first: staged(carry, x)
            carry, entry, ys = _scan(scanned, carry, history, room, stacking, own, count, budget * count / length)
            parts = max(1, parts - 1)
        else:
            carry, entry, y = step(carry, history, x)
            ys = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), y)
            count = 1
        history, outputs, done = [*history, entry], [*outputs, ys], done + count
    return carry, history, concatenate(outputs)


def concatenate(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _scan(
    step: Step, carry: Any, history: list[Any], room: Any, stacking: Stacking, xs: Any, length: int, budget: float
) -> tuple[Any, Any, Any]:
    def iteration(state: tuple[Any, Any], numbered: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        (carry, room), (slot, x) = state, numbered
        carry, entry, y = step(carry, [*history, room], x)
        return (carry, stacking.write(room, entry, slot)), y

    start, numbered = (carry, room), (jnp.arange(length, dtype=jnp.int32), xs)
    first = jax.tree.map(lambda leaf: leaf[0], numbered)
    staged = _with_float32_sums(tracing.trace(iteration, start, first))
    if activity.has_external_effects(staged.body.jaxpr):  # rematerialisation would repeat them
        budget = math.inf
    carry_bytes = tracing.count_bytes(tracing.types_of(start))
    buffers = [False] * len(jax.tree.leaves(carry)) + [tracing.is_inexact(leaf) for leaf in jax.tree.leaves(room)]
    buffer_bytes = tracing.count_bytes([leaf for leaf in jax.tree.leaves(room) if tracing.is_inexact(leaf)])
    if _keeps_history_once(length, carry_bytes, buffer_bytes, budget):
        (carry, room), ys = appending.scan(staged, start, numbered, buffers, budget)
    elif _residuals_fit(staged, start, first, length, budget):
        (carry, room), ys = lax.scan(lambda state, x: staged(state, x), start, numbered)
    else:
        (carry, room), ys = _nested_scan(staged, start, numbered, length, levels(length, carry_bytes, budget))
    return carry, room, ys


def _with_float32_sums(iteration: tracing.Staged) -> tracing.Staged:
    """The same iteration. The cotangent of a 16-bit array that all steps share is then summed over them in float32."""

    def is_16_bit(value: Any) -> bool:
        return isinstance(value, jax.core.Tracer) and value.dtype in (jnp.bfloat16, jnp.float16)

    body = iteration.body
    in_float32 = {i: value.astype(jnp.float32) for i, value in enumerate(body.consts) if is_16_bit(value)}
    if not in_float32:
        return iteration
    fixed = {i: lax.stop_gradient(body.consts[i]) for i in in_float32}

    def run(inputs: list[Any]) -> list[Any]:
        consts = [
            _with_tangent_of(fixed[i], in_float32[i]) if i in in_float32 else value
            for i, value in enumerate(body.consts)
        ]
        return eq.run(body._replace(consts=consts), inputs)

    return iteration.again(run)


@jax.custom_jvp
@tracing.closes_over_nothing
def _with_tangent_of(value: jax.Array, in_float32: jax.Array) -> jax.Array:
    """`value`, with the tangent of `in_float32`. Nothing reads the latter's value, so it is never computed."""
    return value


@_with_tangent_of.defjvp
def _with_tangent_of_jvp(primals: tuple[jax.Array, jax.Array], tangents: tuple[Any, jax.Array]) -> tuple[Any, Any]:
    return _with_tangent_of(*primals), tangents[1].astype(primals[0].dtype)


def _keeps_history_once(length: int, carry_bytes: int, history_bytes: int, budget: float) -> bool:
    """The last history holds all the earlier ones, so only the rest of each step's carry has to fit."""
    return history_bytes > 0 and length * (carry_bytes - history_bytes) <= budget


def _residuals_fit(iteration: tracing.Staged, carry: Any, x: Any, length: int, budget: float) -> bool:
    """Whether all steps' residuals fit the budget. The bytes that a step writes bound them without a further trace."""
    if length * tracing.count_bytes(tracing.types_of(carry)) > budget:
        return False
    limit = budget / length
    return footprint.written_bytes(iteration.body.jaxpr) <= limit or _residual_bytes(iteration, carry, x) <= limit


def _residual_bytes(iteration: tracing.Staged, carry: Any, x: Any) -> float:
    """What one iteration keeps for its backward pass, besides the values that all iterations share."""

    def pullback(carry: Any, x: Any) -> Any:
        return jax.vjp(lambda carry: iteration(carry, x), carry)[1]

    try:
        jaxpr = tracing.trace(pullback, carry, x).body.jaxpr
    except Exception:  # it has no derivative, so nothing will be rematerialised either
        return math.inf
    kept = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}
    return tracing.count_bytes([var.aval for var in kept & tracing.dependents(jaxpr, jaxpr.invars)])


def levels(length: int, carry_bytes: int, budget: float) -> list[int]:
    """The lengths of nested scans, outermost first, that together take at least `length` steps.

    The backward pass holds one carry for each iteration of each level, and runs every step once more for each level.
    """
    if length * carry_bytes <= budget:
        return [length]
    depth = 1
    while _MAX_LEVEL_LENGTH**depth < length:
        depth += 1
    while _MIN_LEVEL_LENGTH**depth < length and sum(_factors(length, depth)) * carry_bytes > budget:
        depth += 1
    return _factors(length, depth)


def _factors(length: int, count: int) -> list[int]:
    """`count` numbers with a small sum, whose product is at least `length`.

    Padding copies the inputs, so an exact product is preferred unless its sum is much larger.
    """
    padded, left = [], length
    for remaining in range(count, 0, -1):
        padded.append(math.ceil(left ** (1 / remaining) - 1e-9))
        left = math.ceil(left / padded[-1])
    exact = _exact_factors(length, count)
    return exact if sum(exact) <= _PADDING_COST * sum(padded) else padded


@functools.cache
def _exact_factors(length: int, count: int) -> list[int]:
    if count == 1:
        return [length]
    divisors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    return min(([n, *_exact_factors(length // n, count - 1)] for n in divisors), key=sum, default=[length])


def _nested_scan(iteration: tracing.Staged, carry: Any, xs: Any, length: int, lengths: list[int]) -> tuple[Any, Any]:
    total = math.prod(lengths)

    def skip(carry: Any, _: Any) -> tuple[Any, Any]:
        return carry, jax.tree.map(tracing.zeros, iteration.types[1])

    def run(carry: Any, x: Any) -> tuple[Any, Any]:
        return iteration(carry, x)

    def run_unless_padding(carry: Any, numbered: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        return lax.cond(numbered[0] < length, run, skip, carry, numbered[1])

    def scanned(inner: _Iteration) -> _Iteration:
        return lambda carry, xs: lax.scan(jax.checkpoint(inner, prevent_cse=False), carry, xs)

    loop: _Iteration = run
    if total > length:
        positions = jnp.arange(total)
        loop, xs = run_unless_padding, (positions, jax.tree.map(lambda leaf: jnp.asarray(leaf)[positions % length], xs))
    for _ in lengths:
        loop = scanned(loop)
    carry, ys = loop(carry, jax.tree.map(lambda leaf: leaf.reshape(*lengths, *leaf.shape[1:]), xs))
    return carry, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, len(lengths))[:length], ys)
