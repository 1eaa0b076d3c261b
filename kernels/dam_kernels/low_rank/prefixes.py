"""Finds how far several losses compute the same thing on different data, as DAML's two do before their heads.

That shared prefix can run once, on the losses' inputs stacked: each weight is read once, and compiled once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import mapping, tracing
from dam_kernels.low_rank.analysis import Program


class LossGroup(NamedTuple):
    """Programs of the same leaves and inputs, whose first `prefix_length` equations differ only in their data."""

    programs: Sequence[Program]
    prefix_length: int = 0


def together(programs: Sequence[Program]) -> LossGroup:
    if len(programs) < 2:
        return LossGroup(programs)
    length = 0
    signatures = [mapping.signatures(program.body.jaxpr, program.leaf_count) for program in programs]
    for _, first, *others in zip(programs[0].body.jaxpr.eqns, *signatures):
        if first is None or any(other != first for other in others):
            break
        length += 1
    while any(site[0] < length for site in programs[0].uses):
        rows = outputs(LossGroup(programs, length))
        unfit = set().union(*(_unfit(p, length, [row[i] for row in rows]) for i, p in enumerate(programs)))
        if not unfit:
            return LossGroup(programs, length)
        length = min(i for p in programs for i, eqn in enumerate(p.body.jaxpr.eqns) if unfit.intersection(eqn.outvars))
    return LossGroup(programs)


def _unfit(program: Program, length: int, results: list[core.Var]) -> set[core.Var]:
    """The results of the shared prefix that must not be stacked.

    One kind is a view of a weight, which would be stacked like an activation. The other is a result with no cotangent:
    stacking would give it real zeros, which become NaN if they meet a NaN that the loss never used.
    """
    if weights := program.views.intersection(results):
        return weights
    jaxpr = program.body.jaxpr
    active = [var for var in results if tracing.is_inexact(var.aval)]
    others = [var for var in (*jaxpr.invars, *results) if var not in active]

    def cotangents(primals: list[jax.Array], fixed: list[jax.Array]) -> list[jax.Array]:
        def tail(primals: list[jax.Array]) -> jax.Array:
            values = eq.Values(program.body, fixed[: len(jaxpr.invars)])
            values.update(zip([*others, *active], [*fixed, *primals]))
            values.advance(jaxpr.eqns[length:])
            return values.read(jaxpr.outvars)[0]

        return jax.grad(tail)(primals)

    try:
        backward = tracing.trace(cotangents, *([var.aval for var in group] for group in (active, others)))
    except Exception:  # a result that no gradient reaches may feed something that has no derivative
        return set(active)
    return {var for var, is_zero in zip(active, tracing.known_zeros(backward.body.jaxpr)) if is_zero}


def inputs(losses: LossGroup) -> list[tuple[core.Var, ...]]:
    """What the shared prefix reads: each entry has every program's own name for one value."""
    made = set(_results(losses.programs[0], losses.prefix_length))
    operands = [
        [atom for eqn in p.body.jaxpr.eqns[: losses.prefix_length] for atom in eqn.invars] for p in losses.programs
    ]
    return list(dict.fromkeys(row for row in zip(*operands) if isinstance(row[0], core.Var) and row[0] not in made))


def outputs(losses: LossGroup) -> list[tuple[core.Var, ...]]:
    """Likewise, the shared prefix's results that any program goes on to use."""
    needed = {var for program in losses.programs for var in _needed_later(program, losses.prefix_length)}
    results = zip(*(_results(program, losses.prefix_length) for program in losses.programs))
    return [row for row in results if needed.intersection(row)]


def _results(program: Program, length: int) -> list[core.Var]:
    return [var for eqn in program.body.jaxpr.eqns[:length] for var in eqn.outvars]


def _needed_later(program: Program, length: int) -> set[core.Var]:
    jaxpr = program.body.jaxpr
    later = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns[length:] for atom in eqn.invars)]
    return {atom for atom in later if isinstance(atom, core.Var)}.intersection(_results(program, length))
