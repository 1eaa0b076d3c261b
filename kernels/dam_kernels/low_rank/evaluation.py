"""The values of a group of losses at factored weights, and their gradients as factors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing
from dam_kernels.jaxprs.equations import Site
from dam_kernels.low_rank import cancellation, prefixes, updates, uses, views
from dam_kernels.low_rank.analysis import Program, Use
from dam_kernels.low_rank.interpreter import Interpreter, Leaf, Record, Taps, Weight
from dam_kernels.low_rank.prefixes import LossGroup
from dam_kernels.low_rank.updates import Coefficients, Update


class Point(NamedTuple):
    """Where a loss is evaluated."""

    leaves: Sequence[Leaf]
    coefficients: dict[int, Coefficients]  # of each leaf that is a `Weight`


class Gradients(NamedTuple):
    dense: list[dict[int, jax.Array]]  # by term, then by leaf
    factors: dict[int, tuple[Update, ...]]  # by leaf; each row names its term


def evaluate(losses: LossGroup, points: Sequence[Point], *inputs: Any) -> list[Any]:
    """Each loss at its own point. The points share their `Weight`s, but not the coefficients."""
    untapped: list[Taps] = [{}] * (len(points) + 1)
    return _run(losses, points, inputs, untapped)[0]


def gradients(
    losses: LossGroup, point: Point, *inputs: Any, apart: bool, guards_cancellation: bool
) -> tuple[list[Any], Gradients]:
    """Each loss's (value, aux) at `point`, and the gradient of their sum as term 1; or with `apart`, a term for each.

    A tap is a zero that is added to the output of a weight's use. Its cotangent is the factor D. The result can be
    differentiated in everything, to any order. With `guards_cancellation`, it stays accurate where the rows cancel.
    """
    count = len(losses.programs)
    dense = {index: leaf for index, leaf in enumerate(point.leaves) if not isinstance(leaf, Weight)}

    def tapped_uses(number: int, in_prefix: bool) -> dict[Site, Use]:
        found = losses.programs[number].uses.items()
        return {
            site: use for site, use in found if use.leaf not in dense and (site[0] < losses.prefix_length) == in_prefix
        }

    # The shared prefix and then each loss's tail: its uses, and the losses that pass through it.
    parts = [(tapped_uses(0, True), range(count)), *((tapped_uses(i, False), range(i, i + 1)) for i in range(count))]
    taps = [{site: _zero_tap(use, len(numbers)) for site, use in found.items()} for found, numbers in parts]

    def tapped(copies: list[dict[int, jax.Array]], taps: list[Taps]) -> tuple[Any, tuple[Any, list[Record]]]:
        points = [point._replace(leaves=[copy.get(j, leaf) for j, leaf in enumerate(point.leaves)]) for copy in copies]
        results, records = _run(losses, points if apart else points * count, inputs, taps)
        return [value for value, _ in results], (results, records)

    values, pullback, aux = jax.vjp(tapped, [dense] * (count if apart else 1), taps, has_aux=True)
    results, records = aux
    # Not the gradient of a sum: under `shard_map`, that would count a loss that is averaged over devices once on each.
    backward = tracing.trace(lambda: pullback([jnp.ones_like(value) for value in values]))
    dense_grads, cotangents = backward()
    _, are_zero = backward.unflatten(tracing.known_zeros(backward.body.jaxpr))
    steps = defaultdict(list)
    for (found, numbers), record, cotangent, is_zero in zip(parts, records, cotangents, are_zero):
        for site, use in found.items():
            if not is_zero[site]:  # a use that the loss ignores may have seen NaN
                terms = [1 + i * apart for i in numbers]
                steps[use.leaf].append(uses.update(use, record[site], cotangent[site], terms))
    factors = {leaf: updates.join(steps[leaf]) for leaf in point.coefficients}
    return results, Gradients(dense_grads, cancellation.guarded(factors) if guards_cancellation else factors)


def as_constants(losses: LossGroup) -> LossGroup:
    """The same losses, through whose closed-over values no derivative passes."""
    closed_over = {id(value): value for program in losses.programs for value in program.body.consts}
    stopped = {name: lax.stop_gradient(value) for name, value in closed_over.items()}

    def constant(program: Program) -> Program:
        body = program.body._replace(consts=[stopped[id(value)] for value in program.body.consts])
        return program._replace(staged=tracing.Staged(body, program.staged.outputs))

    return losses._replace(programs=[constant(program) for program in losses.programs])


def _zero_tap(use: Use, losses: int) -> jax.Array:
    shape = (*(length for length, _ in use.scans), losses, use.tokens, views.size(use.outward))
    return lax.pcast(jnp.zeros(shape, use.output.dtype), tuple(eq.varying_axes(use.output)), to="varying")


def _run(
    losses: LossGroup, points: Sequence[Point], inputs: Sequence[Any], taps: list[Taps]
) -> tuple[list[Any], list[Record]]:
    """Each loss's result. Taps and records are the prefix's, then each tail's, with a losses axis before tokens."""
    data = jax.tree.leaves(inputs)
    values = [eq.Values(program.body, [*point.leaves, *data]) for program, point in zip(losses.programs, points)]
    records = [_run_prefix(losses, values, points, taps[0]) if losses.prefix_length else {}]
    results = []
    for program, point, own, own_taps in zip(losses.programs, points, values, taps[1:]):
        tail = list(enumerate(program.body.jaxpr.eqns))[losses.prefix_length :]
        alone = {site: tap.squeeze(-3) for site, tap in own_taps.items()}
        record = Interpreter(program, point.coefficients).advance(own, tail, (), alone)
        records.append(jax.tree.map(lambda seen: jnp.expand_dims(seen, -3), record))
        results.append(program.staged.unflatten(own.read(program.body.jaxpr.outvars)))
    return results, records


def _run_prefix(losses: LossGroup, values: list[eq.Values], points: Sequence[Point], taps: Taps) -> Record:
    """Adds the shared prefix's results to each loss's `values`. What the losses have in common is not stacked."""
    program, outputs = losses.programs[0], prefixes.outputs(losses)
    given = {names[0]: [own[name] for own, name in zip(values, names)] for names in prefixes.inputs(losses)}
    differing = [name for name, each in given.items() if any(value is not each[0] for value in each)]

    def prefix(stacked: list[jax.Array], coefficients: Any, taps: Taps) -> tuple[list[Any], Record]:
        own = eq.Values(program.body, values[0].read(program.body.jaxpr.invars))
        own.update(zip(differing, stacked))
        eqns = enumerate(program.body.jaxpr.eqns[: losses.prefix_length])
        record = Interpreter(program, coefficients).advance(own, eqns, (), taps)
        return [own[names[0]] for names in outputs], record

    stacked = [jnp.stack(given[name]) for name in differing]
    coefficients, axis = points[0].coefficients, None
    if any(point.coefficients is not coefficients for point in points):
        coefficients, axis = jax.tree.map(lambda *each: jnp.stack(each), *(p.coefficients for p in points)), 0
    results, record = jax.vmap(prefix, (0, axis, -3), (0, -3), axis_size=len(points))(stacked, coefficients, taps)
    for names, result in zip(outputs, results):
        for own, name, part in zip(values, names, result):
            own[name] = part
    return record
