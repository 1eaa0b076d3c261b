"""Hoists the matmuls with a shared matrix's tangent out of a loop's derivative.

Each step multiplies a few rows by that tangent, so the backward pass would write the matrix's whole gradient at every
step. The rows are known before the loop, so one matmul can serve all steps, and the gradient is written once.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import outlining
from dam_kernels.jaxprs.equations import Site

Matmuls = dict[Site, jax.Array]


class Known(enum.Enum):
    """What is known of a value before the loop."""

    PRIMAL = enum.auto()
    SHARED_TANGENT = enum.auto()  # the same at every step


_Early = tuple[Any, Known] | None


def early_matmuls(body: eq.Body, inputs: Sequence[_Early], path: Site = ()) -> Matmuls:
    """The matmuls and look-ups in a linear jaxpr that need only the given inputs, and read a shared tangent."""
    known: dict[core.Var, _Early] = dict(zip(body.jaxpr.invars, inputs))
    known |= {var: (value, Known.PRIMAL) for var, value in zip(body.jaxpr.constvars, body.consts)}
    matmuls: Matmuls = {}
    for index, eqn in enumerate(body.jaxpr.eqns):
        operands = [
            (atom.val, Known.PRIMAL) if isinstance(atom, core.Literal) else known.get(atom) for atom in eqn.invars
        ]
        ready = [operand[0] for operand in operands if operand]
        tangents = [operand[0] for operand in operands if operand and operand[1] is Known.SHARED_TANGENT]
        if not tangents or eqn.effects:
            continue
        match eq.meaning(eqn):
            case eq.Rearrange() if len(ready) == len(operands):
                known[eqn.outvars[0]] = eq.bind(eqn, ready)[0], Known.SHARED_TANGENT
            # The results of all steps are kept, so each must be smaller than the matrix that it saves writing.
            case eq.Matmul() | eq.Lookup() if len(ready) == len(operands):
                if math.prod(eq.shape_of(eqn.outvars[0])) < tangents[0].size:
                    matmuls[(*path, index)] = eq.bind(eqn, ready)[0]
            case eq.Call(inner):
                matmuls |= early_matmuls(inner, operands, (*path, index))
            case eq.Scan() as scan:
                matmuls |= _in_scan(scan, operands, (*path, index))
    return matmuls


def _in_scan(scan: eq.Scan, operands: Sequence[_Early], site: Site) -> Matmuls:
    sliced = operands[scan.constants + scan.carried :]

    def iteration(_: None, slices: list[Any]) -> tuple[None, Matmuls]:
        own = [whole and (part, whole[1]) for part, whole in zip(slices, sliced)]
        return None, early_matmuls(scan.body, [*operands[: scan.constants], *[None] * scan.carried, *own], site)

    return lax.scan(iteration, None, [whole and whole[0] for whole in sliced], length=scan.length)[1]


def run(body: eq.Body, inputs: Sequence[Any], matmuls: Matmuls) -> list[Any]:
    """Runs the jaxpr, taking the results of `matmuls` as given."""
    values, blocks = eq.Values(body, inputs), dict[Any, Callable[..., list[Any]]]()
    for index, eqn in enumerate(body.jaxpr.eqns):
        operands = values.read(eqn.invars)
        within = {site[1:]: matmul for site, matmul in matmuls.items() if site[0] == index}
        match eq.meaning(eqn) if within else None:
            case None:
                results = eq.bind(eqn, operands)
            case eq.Call(inner) if outlining.is_block(eqn):
                block = outlining.as_block(lambda given, known, inner=inner: run(inner, given, known))
                results = blocks.setdefault(id(inner.jaxpr), block)(operands, within)
            case eq.Call(inner):
                results = run(inner, operands, within)
            case eq.Scan() as scan:
                results = _run_scan(scan, operands, within)
            case _:
                results = [within[()]]
        values.update(zip(eqn.outvars, results, strict=True))
    return values.read(body.jaxpr.outvars)


def _run_scan(scan: eq.Scan, operands: list[Any], matmuls: Matmuls) -> list[Any]:
    first_sliced = scan.constants + scan.carried

    def iteration(carry: list[Any], sliced: tuple[list[Any], Matmuls]) -> tuple[list[Any], list[Any]]:
        outputs = run(scan.body, [*operands[: scan.constants], *carry, *sliced[0]], sliced[1])
        return outputs[: scan.carried], outputs[scan.carried :]

    start, sliced = operands[scan.constants : first_sliced], (operands[first_sliced:], matmuls)
    carry, stacked = lax.scan(iteration, start, sliced, length=scan.length, **scan.options)
    return [*carry, *stacked]
