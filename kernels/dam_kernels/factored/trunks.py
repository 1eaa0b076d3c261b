"""Finds how far several losses compute the same thing on different data, as DAML's two do before their heads.

That trunk can run once, on the losses' inputs stacked: each weight is read once, and compiled once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import core

from dam_kernels import equations as eq
from dam_kernels.factored.analysis import Program


class Losses(NamedTuple):
    """Programs of the same leaves and inputs, whose first `trunk` equations differ only in their constants."""

    programs: Sequence[Program]
    trunk: int = 0


def together(programs: Sequence[Program]) -> Losses:
    if len(programs) < 2:
        return Losses(programs)
    length = 0
    for _, first, *others in zip(programs[0].body.jaxpr.eqns, *(eq.spellings(p.body.jaxpr) for p in programs)):
        if first is None or any(other != first for other in others):
            break
        length += 1
    # A view of a weight must not leave the trunk, or it would be stacked like an activation.
    while any(var in program.views for program in programs for var in _needed_later(program, length)):
        length -= 1
    reads_a_weight = any(site[0] < length for site in programs[0].uses)
    return Losses(programs, length if reads_a_weight else 0)


def inputs(losses: Losses) -> list[tuple[core.Var, ...]]:
    """What the trunk reads: each entry has every program's own name for one value."""
    made = set(_results(losses.programs[0], losses.trunk))
    operands = [[atom for eqn in p.body.jaxpr.eqns[: losses.trunk] for atom in eqn.invars] for p in losses.programs]
    return list(dict.fromkeys(row for row in zip(*operands) if isinstance(row[0], core.Var) and row[0] not in made))


def outputs(losses: Losses) -> list[tuple[core.Var, ...]]:
    """Likewise, the trunk's results that any program goes on to use."""
    needed = {var for program in losses.programs for var in _needed_later(program, losses.trunk)}
    results = zip(*(_results(program, losses.trunk) for program in losses.programs))
    return [row for row in results if needed.intersection(row)]


def _results(program: Program, length: int) -> list[core.Var]:
    return [var for eqn in program.body.jaxpr.eqns[:length] for var in eqn.outvars]


def _needed_later(program: Program, length: int) -> set[core.Var]:
    jaxpr = program.body.jaxpr
    later = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns[length:] for atom in eqn.invars)]
    return {atom for atom in later if isinstance(atom, core.Var)}.intersection(_results(program, length))
