"""The values of a group of losses at factored weights, and their gradients as factors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels import equations as eq
from dam_kernels.factored import trunks, updates, uses, views
from dam_kernels.factored.analysis import Site, Use
from dam_kernels.factored.interpreter import Interpreter, Leaf, Record, Taps, Weight
from dam_kernels.factored.trunks import Losses
from dam_kernels.factored.updates import Update

Gradient = list[jax.Array | tuple[Update, ...]]  # an array for an array, factors for a `Weight`


def evaluate(losses: Losses, leaves: Sequence[Sequence[Leaf]], rates: Sequence[Any], *inputs: Any) -> list[Any]:
    """Each loss at its own leaves. They share their `Weight`s, of which each sees the updates that are meant for it."""
    untapped: list[Taps] = [{}] * (len(leaves) + 1)
    return _run(losses, leaves, rates, inputs, untapped, selective=len(leaves) > 1)[0]


def gradients(
    losses: Losses, leaves: Sequence[Leaf], rates: Sequence[Any], *inputs: Any, apart: bool
) -> tuple[list[Any], list[Gradient]]:
    """Each loss's (value, aux) at `leaves`, and the gradient of their sum; or with `apart`, that of each.

    Factors all come with the first gradient. Kept apart, they are marked so that `evaluate` shows those of a loss
    only to it and to later ones. The result can be differentiated in everything, to any order.
    """
    count = len(losses.programs)
    dense = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Weight)}

    def tapped_uses(number: int, in_trunk: bool) -> dict[Site, Use]:
        found = losses.programs[number].uses.items()
        return {site: use for site, use in found if use.leaf not in dense and (site[0] < losses.trunk) == in_trunk}

    # The trunk and then each loss's tail: its uses, and the losses that pass through it.
    parts = [(tapped_uses(0, True), range(count)), *((tapped_uses(i, False), range(i, i + 1)) for i in range(count))]
    taps = [{site: _zero_tap(use, len(numbers)) for site, use in found.items()} for found, numbers in parts]

    def tapped(copies: list[dict[int, jax.Array]], taps: list[Taps]) -> tuple[Any, tuple[Any, list[Record]]]:
        each = [[copies[i if apart else 0].get(j, leaf) for j, leaf in enumerate(leaves)] for i in range(count)]
        results, records = _run(losses, each, rates, inputs, taps, selective=False)
        return [value for value, _ in results], (results, records)

    copies = [dense] * (count if apart else 1)
    values, pullback, aux = jax.vjp(tapped, copies, taps, has_aux=True)
    results, records = aux
    # Not the gradient of a sum: under `shard_map`, that would count a loss that is averaged over devices once on each.
    dense_grads, cotangents = pullback([jnp.ones_like(value) for value in values])
    steps = defaultdict(list)
    for (found, numbers), record, part in zip(parts, records, cotangents):
        for site, use in found.items():
            steps[use.leaf].append(uses.update(use, record[site], part[site], [i * apart for i in numbers]))
    return results, [
        [grads[j] if j in dense else () if i else updates.join(steps[j]) for j in range(len(leaves))]
        for i, grads in enumerate(dense_grads)
    ]


def _zero_tap(use: Use, losses: int) -> jax.Array:
    shape = (*(length for length, _ in use.scans), losses, use.tokens, views.size(use.outward))
    return lax.pcast(jnp.zeros(shape, use.output.dtype), tuple(eq.varying_axes(use.output)), to="varying")


def _run(
    losses: Losses,
    leaves: Sequence[Sequence[Leaf]],
    rates: Sequence[Any],
    inputs: Sequence[Any],
    taps: list[Taps],
    selective: bool,
) -> tuple[list[Any], list[Record]]:
    """Each loss's result. Taps and records are the trunk's, then each tail's, with a losses axis before tokens."""
    values = [eq.Values(p.body, [*own, *jax.tree.leaves(inputs)]) for p, own in zip(losses.programs, leaves)]
    records = [_run_trunk(losses, values, rates, taps[0], selective) if losses.trunk else {}]
    results = []
    for number, (program, own) in enumerate(zip(losses.programs, values)):
        tail = list(enumerate(program.body.jaxpr.eqns))[losses.trunk :]
        alone = {site: tap.squeeze(-3) for site, tap in taps[number + 1].items()}
        record = Interpreter(program, rates, number if selective else None).advance(own, tail, (), alone)
        records.append(jax.tree.map(lambda seen: jnp.expand_dims(seen, -3), record))
        results.append(jax.tree.unflatten(jax.tree.structure(program.outputs), own.read(program.body.jaxpr.outvars)))
    return results, records


def _run_trunk(losses: Losses, values: list[eq.Values], rates: Sequence[Any], taps: Taps, selective: bool) -> Record:
    """Adds the trunk's results to each loss's `values`. What the losses have in common is not stacked."""
    program, outputs = losses.programs[0], trunks.outputs(losses)
    given = {names[0]: [own[name] for own, name in zip(values, names)] for names in trunks.inputs(losses)}
    differing = [name for name, each in given.items() if any(value is not each[0] for value in each)]

    def trunk(stacked: list[jax.Array], taps: Taps, number: jax.Array) -> tuple[list[Any], Record]:
        own = eq.Values(program.body, values[0].read(program.body.jaxpr.invars))
        own.update(zip(differing, stacked))
        eqns = enumerate(program.body.jaxpr.eqns[: losses.trunk])
        record = Interpreter(program, rates, number if selective else None).advance(own, eqns, (), taps)
        return [own[names[0]] for names in outputs], record

    stacked = [jnp.stack(given[name]) for name in differing]
    results, record = jax.vmap(trunk, (0, -3, 0), (0, -3))(stacked, taps, jnp.arange(len(values), dtype=jnp.int32))
    for names, result in zip(outputs, results):
        for own, name, part in zip(values, names, result):
            own[name] = part
    return record
