"""Turns a run of equal layers, as `outlining` leaves them, into one scan, so that a layer is compiled once.

The weights are stacked first, and the scan copies each layer's slice out again. So this suits layers with many tokens.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import boundaries, outlining, tracing
from dam_kernels.jaxprs import equations as eq

_MAX_BLOCKS_IN_A_LAYER = 4
_MIN_LAYERS = 3


class _Link(NamedTuple):
    """A block that has one result, with the boundary after it."""

    call: core.JaxprEqn
    result: core.Var
    stream: int  # which operand is the result of the link before, or -1


def rerolled(loss: tracing.Staged) -> tracing.Staged:
    jaxpr = loss.body.jaxpr
    runs = {layers[-1][-1].result: layers for chain in _chains(jaxpr) for layers in _periodic(chain)}
    if not runs:
        return loss

    def run(inputs: list[Any]) -> list[Any]:
        # The original calls are traced too, and removed as dead code unless something else reads their results.
        values = eq.Values(loss.body, inputs)
        for eqn in jaxpr.eqns:
            values.advance([eqn])
            values.update((var, _scan(runs[var], values)) for var in eqn.outvars if var in runs)
        return values.read(jaxpr.outvars)

    return loss.again(run).without_dead_code()


def _chains(jaxpr: core.Jaxpr) -> list[list[_Link]]:
    """Sequences of blocks in which each reads the previous one's result, and no earlier one's."""
    calls: dict[Any, core.JaxprEqn] = {
        eqn.outvars[0]: eqn for eqn in jaxpr.eqns if outlining.is_block(eqn) and len(eqn.outvars) == 1
    }
    marks = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == boundaries.NAME and eqn.invars[0] in calls)
    chains: list[list[_Link]] = [[]]
    for mark in marks:
        call, earlier = calls[mark.invars[0]], [link.result for link in chains[-1]]
        read = [i for i, atom in enumerate(call.invars) if any(atom is var for var in earlier)]
        if len(read) == 1 and call.invars[read[0]] is earlier[-1]:
            chains[-1].append(_Link(call, mark.outvars[0], read[0]))
        else:
            chains.append([_Link(call, mark.outvars[0], -1)])
    return [chain[1:] for chain in chains]


def _periodic(chain: Sequence[_Link]) -> Iterator[list[Sequence[_Link]]]:
    """Each stretch of equal layers, where a layer is a few blocks."""
    kinds = [(id(link.call.params["jaxpr"]), link.stream) for link in chain]
    start = 0
    while start < len(chain):
        for size in range(1, _MAX_BLOCKS_IN_A_LAYER + 1):
            starts = range(start, len(chain) - size + 1, size)
            first = kinds[start : start + size]
            equal = list(itertools.takewhile(lambda at, first=first: kinds[at : at + len(first)] == first, starts))  # type: ignore[misc]
            if len(equal) >= _MIN_LAYERS and _keeps_its_type(chain[start : start + size]):
                yield [chain[at : at + size] for at in equal]
                start = equal[-1] + size - 1
                break
        start += 1


def _keeps_its_type(layer: Sequence[_Link]) -> bool:
    return tracing.same_types(layer[0].call.invars[layer[0].stream].aval, layer[-1].result.aval)


def _scan(layers: Sequence[Sequence[_Link]], values: eq.Values) -> Any:
    stacks: list[dict[int, Any]] = []
    for links in zip(*layers):
        operands = enumerate(zip(*(link.call.invars for link in links)))
        differing = ((i, each) for i, each in operands if i != links[0].stream and len(set(map(id, each))) > 1)
        stacks.append({i: jnp.stack(values.read(each)) for i, each in differing})

    def layer(stream: Any, slices: list[dict[int, Any]]) -> tuple[Any, None]:
        for link, own in zip(layers[0], slices):
            given = own | {link.stream: stream}
            operands = [given.get(i, shared) for i, shared in enumerate(values.read(link.call.invars))]
            (stream,) = eq.run(eq.body_of(link.call.params["jaxpr"]), operands)
        return stream, None

    first = layers[0][0]
    return lax.scan(layer, values.read(first.call.invars)[first.stream], stacks, length=len(layers))[0]
