"""Unrolls the scans over a model's layers, and keeps every array that they slice or stack as one array a layer.

A scan copies each layer's slice out of the stacked weights, factors and saved values, and copies its results into
other stacks. On an accelerator that is half of a meta-gradient's time. Unrolling alone does not help, since the stacks
are still made, and added and reshaped between one scan and the next. So this rewrite goes in two steps:

1. It follows the axis of layers from the stacked weights through the whole program, forwards and backwards, and into
   the loop over inner steps. Every array that has this axis is found.
2. It runs the program again with each such array as a list. An equation between two scans runs once for each layer,
   and a scan over layers becomes one call of its body for each.

The weights are then split once, and their gradient is joined once. An equation that cannot run layer by layer gets
whole arrays, so nothing depends on what step 1 finds but speed. The rewrite comes after differentiation, so the
derivatives of a layer are still traced only once.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import axes, boundaries, checkpoints, primitives, tracing
from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.equations import Site

_Axis = tuple[Site, Any, int]  # the enclosing calls, a variable, and one of its axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Layers:
    """An array in parts. Each keeps the axis, with length one, so that an equation's parameters still fit."""

    parts: list[Any]
    axis: int = dataclasses.field(metadata={"static": True})


def unstacked(staged: tracing.Staged, weights: Sequence[Any], max_equations: int, min_repeats: int) -> tracing.Staged:
    """The same function of no arguments, with the layers of those `weights` unrolled that it closes over.

    It is left as it is if that would give the compiler more than `max_equations`, or if those would run fewer than
    `min_repeats` times each on average.
    """
    jaxpr, stacks = staged.body.jaxpr, {id(weight) for weight in weights if jax.numpy.ndim(weight) > 2}
    sources = [var for var, value in zip(jaxpr.constvars, staged.body.consts) if id(value) in stacks]
    # A mask that picks some layers leaves a scan for each range of them.
    ranges = (eqn for eqn in jaxpr.eqns if primitives.takes_ranges(eqn) and eqn.invars[0] in sources)
    sources += [var for eqn in list(ranges) for var in eqn.outvars]
    found = _layer_axes(jaxpr, sources) if sources else set()
    compiled = _count_equations(jaxpr, (), found)
    if not found or compiled > max_equations or _count_equations(jaxpr, (), None) < min_repeats * compiled:
        return staged
    return tracing.trace(lambda: staged.unflatten([_split(value, None) for value in _run(staged.body, [], (), found)]))


# Step 1.


def _layer_axes(jaxpr: core.Jaxpr, weights: Sequence[core.Var]) -> set[_Axis]:
    """The axes that are connected both to an axis of a weight and to the iterations of a scan."""
    neighbours: dict[_Axis, list[_Axis]] = defaultdict(list)
    for first, *others in _same_axes(jaxpr, ()):
        neighbours[first] += others
        for other in others:
            neighbours[other].append(first)
    found: set[_Axis] = set()
    starts: list[_Axis] = [((), var, a) for var in weights for a, n in enumerate(eq.shape_of(var)[:-2]) if n > 1]
    for start in starts:
        reached, waiting = {start}, [] if start in found else [start]
        while waiting:
            new = set(neighbours[waiting.pop()]) - reached
            reached |= new
            waiting += new
        if any(var is None for _, var, _ in reached):
            found |= reached
    return found


def _iterations(site: Site) -> _Axis:
    return site, None, 0


def _same_axes(jaxpr: core.Jaxpr, path: Site) -> Iterator[list[_Axis]]:
    for index, eqn in enumerate(jaxpr.eqns):
        site, atoms = (*path, index), [*eqn.invars, *eqn.outvars]
        if call := _as_call(eqn):
            yield from _through(call.body.jaxpr, atoms, path, site)
        for number, branch in enumerate(_branches(eqn)):
            yield from _through(branch.jaxpr, atoms[1:], path, (*site, number))
        if isinstance(call, eq.Scan):
            for pair in zip(call.body.jaxpr.invars[call.constants :], call.body.jaxpr.outvars[: call.carried]):
                yield from (_named(site, pair, (axis, axis)) for axis in range(len(_shape(pair[0]))))
        yield from (_named(path, atoms, shared) for shared in axes.shared_axes(eqn))


def _through(inner: core.Jaxpr, atoms: Sequence[Any], path: Site, site: Site) -> Iterator[list[_Axis]]:
    """Connects the axes of a call's operands and results with those inside. A scan's have one more axis outside."""
    for outside, inside in zip(atoms, [*inner.invars, *inner.outvars]):
        sliced = len(_shape(outside)) - len(_shape(inside))
        if sliced and isinstance(outside, core.Var):
            yield [_iterations(site), (path, outside, 0)]
        if isinstance(outside, core.Var) and isinstance(inside, core.Var):
            yield from ([(path, outside, a + sliced), (site, inside, a)] for a in range(len(_shape(inside))))
    yield from _same_axes(inner, site)


def _branches(eqn: core.JaxprEqn) -> list[eq.Body]:
    """The branches of a `cond`, such as the one with which a long loop skips its padding."""
    return [] if eqn.effects else eq.branches(eqn)


def _as_call(eqn: core.JaxprEqn) -> eq.Call | eq.Remat | eq.Scan | None:
    found = None if eqn.effects else eq.meaning(eqn)
    return found if isinstance(found, eq.Call | eq.Remat | eq.Scan) else None


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _named(path: Site, atoms: Sequence[Any], shared: axes.Shared) -> list[_Axis]:
    return [(path, atom, axis) for atom, axis in zip(atoms, shared) if axis is not None and isinstance(atom, core.Var)]


def _count_equations(jaxpr: core.Jaxpr, path: Site, found: Collection[_Axis] | None) -> int:
    """Counts equations as if the scans in `found` were unrolled, or all scans if it is None."""
    total = len(jaxpr.eqns)
    for index, eqn in enumerate(jaxpr.eqns):
        site = (*path, index)
        scan = _as_call(eqn)
        repeats = scan.length if isinstance(scan, eq.Scan) and (found is None or _iterations(site) in found) else 1
        for number, inner in enumerate(tracing.inner_jaxprs(eqn)):
            total += repeats * _count_equations(inner, (*site, number) if _branches(eqn) else site, found)
    return total


# Step 2.


def _split(value: Any, axis: int | None) -> Any:
    """The value in parts along `axis`, or with None whole."""
    if isinstance(value, _Layers):
        if value.axis == axis:
            return value
        value = lax.concatenate(value.parts, value.axis)
    return value if axis is None else _Layers(list(lax.split(value, [1] * value.shape[axis], axis)), axis)


def _layer_axis(atom: Any, path: Site, found: Collection[_Axis]) -> int | None:
    if isinstance(atom, core.Literal):
        return None
    return next((axis for axis in range(len(_shape(atom))) if (path, atom, axis) in found), None)


def _as_wanted(values: Sequence[Any], atoms: Sequence[Any], path: Site, found: Collection[_Axis]) -> list[Any]:
    return [_split(value, _layer_axis(atom, path, found)) for value, atom in zip(values, atoms, strict=True)]


def _run(body: eq.Body, inputs: Sequence[Any], path: Site, found: Collection[_Axis]) -> list[Any]:
    jaxpr = body.jaxpr
    consts = _as_wanted(body.consts, jaxpr.constvars, path, found)
    values = eq.Values(eq.Body(jaxpr, consts), _as_wanted(inputs, jaxpr.invars, path, found))
    for index, eqn in enumerate(jaxpr.eqns):
        results = _equation(eqn, values.read(eqn.invars), (*path, index), found)
        values.update(zip(eqn.outvars, _as_wanted(results, eqn.outvars, path, found)))
    return values.read(jaxpr.outvars)


def _equation(eqn: core.JaxprEqn, operands: list[Any], site: Site, found: Collection[_Axis]) -> list[Any]:
    atoms, path = [*eqn.invars, *eqn.outvars], site[:-1]
    if all(_layer_axis(atom, path, found) is None for atom in atoms):
        return eq.bind(eqn, operands)
    match call := _as_call(eqn):
        case eq.Scan() if _iterations(site) in found:
            return _unrolled(call, operands)
        case eq.Scan():
            return _scan(call, operands, site, found)
        case eq.Call(body):
            return _run(body, operands, site, found)
        case eq.Remat(body, options):
            # The barrier keeps XLA from merging the rematerialised values with the original ones (CSE).
            tied = lax.optimization_barrier(operands) if checkpoints.is_rematerialising(eqn) else operands
            return jax.checkpoint(lambda inputs: _run(body, inputs, site, found), **options)(tied)
    if branches := _branches(eqn):

        def take(number: int, inputs: list[Any]) -> list[Any]:
            return _as_wanted(_run(branches[number], inputs, (*site, number), found), eqn.outvars, path, found)

        return lax.switch(operands[0], [partial(take, number) for number in range(len(branches))], operands[1:])
    for shared in axes.shared_axes(eqn):
        if _named(path, atoms, shared)[-1] in found:
            return _layer_by_layer(eqn, operands, shared)
    return eq.bind(eqn, [_split(operand, None) for operand in operands])


def _layer_by_layer(eqn: core.JaxprEqn, operands: list[Any], shared: axes.Shared) -> list[Any]:
    inputs = [_split(operand, axis) for operand, axis in zip(operands, shared)]
    one, output_axes = axes.on_one_slice(eqn, shared), [axis for axis in shared[len(operands) :] if axis is not None]
    count = eq.shape_of(eqn.outvars[0])[output_axes[0]]
    each = [eq.bind(one, [x.parts[i] if isinstance(x, _Layers) else x for x in inputs]) for i in range(count)]
    if primitives.sums_cotangents(eqn):  # or XLA fuses a chain of these into one late sum, and keeps every term
        each = [lax.optimization_barrier(results) for results in each]
    return [_Layers(list(parts), axis) for parts, axis in zip(zip(*each), output_axes, strict=True)]


def _unrolled(scan: eq.Scan, operands: list[Any]) -> list[Any]:
    first_sliced = scan.constants + scan.carried
    whole = [_split(operand, None) for operand in operands[:first_sliced]]
    constants, carry = whole[: scan.constants], whole[scan.constants :]
    sliced = [_split(operand, 0).parts for operand in operands[first_sliced:]]
    rematerialises = any(map(checkpoints.is_around_matmuls, tracing.walk(scan.body.jaxpr)))

    @jax.jit  # so that it is traced and lowered once
    def layer(constants: list[Any], carry: list[Any], parts: list[Any]) -> tuple[list[Any], list[Any]]:
        if rematerialises:  # prevents CSE of the rematerialised layer, as the scan did
            carry, parts = lax.optimization_barrier((carry, parts))
        outputs = eq.run(scan.body, [*constants, *carry, *(lax.squeeze(part, [0]) for part in parts)])
        return outputs[: scan.carried], [lax.expand_dims(output, [0]) for output in outputs[scan.carried :]]

    stacked = {}
    for i in range(scan.length)[:: -1 if scan.options["reverse"] else 1]:
        carry, stacked[i] = layer(constants, carry, [parts[i] for parts in sliced])
        carry = [*map(boundaries.after_call, carry)]
    return [*carry, *(_Layers(list(parts), 0) for parts in zip(*(stacked[i] for i in range(scan.length))))]


def _scan(scan: eq.Scan, operands: list[Any], site: Site, found: Collection[_Axis]) -> list[Any]:
    """Runs a scan that is not unrolled, such as the one over inner steps, with its arrays split by layer."""
    first_sliced, inputs = scan.constants + scan.carried, scan.body.jaxpr.invars
    whole = _as_wanted(operands[:first_sliced], inputs[:first_sliced], site, found)

    def shifted(values: Sequence[Any], by: int) -> list[Any]:
        return [_Layers(x.parts, x.axis + by) if isinstance(x, _Layers) else x for x in values]

    def iteration(given: list[Any]) -> list[Any]:
        outputs = _run(scan.body, [*given[:first_sliced], *shifted(given[first_sliced:], -1)], site, found)
        carry = _as_wanted(outputs[: scan.carried], inputs[scan.constants : first_sliced], site, found)
        return [*carry, *outputs[scan.carried :]]

    sliced = [_split(x, None) if isinstance(x, _Layers) and x.axis == 0 else x for x in operands[first_sliced:]]
    outputs = eq.run_scan(scan, [*whole, *sliced], iteration)
    return [*outputs[: scan.carried], *shifted(outputs[scan.carried :], 1)]
