"""Activity analysis, which finds the values that can have a tangent or a cotangent; and a jaxpr's side effects."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing

_ZERO_DERIVATIVE = ("stop_gradient", "floor", "ceil", "round", "sign")
# JAX does not export these classes. An effect that is not listed here counts as externally visible.
_OWN_REFS, _AXIS_NAMES = "InternalMutableArrayEffect", "NamedAxisEffect"
_PRINTING = ("DebugEffect", "OrderedDebugEffect")


def active_outputs(jaxpr: core.Jaxpr, inputs: Sequence[bool], consts: Sequence[bool] = ()) -> list[bool]:
    """Which outputs may have a tangent if these inputs do. Other tangents must stay symbolic zeros: 0·∞ is NaN."""
    active = {var for var, is_active in (*zip(jaxpr.invars, inputs), *zip(jaxpr.constvars, consts)) if is_active}

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [isinstance(atom, core.Var) and atom in active for atom in atoms]

    for eqn in jaxpr.eqns:
        results = zip(eqn.outvars, active_results(eqn, read(eqn.invars)))
        active.update(var for var, is_active in results if is_active and tracing.is_inexact(var.aval))
    return read(jaxpr.outvars)


def active_results(eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
    """As `active_outputs`, for one equation."""
    if has_refs(eqn) or has_external_effects(eqn):  # what is written in one place may be read in any other
        return [True] * len(eqn.outvars)
    if not any(operands) or eqn.primitive.name in _ZERO_DERIVATIVE:
        return [False] * len(eqn.outvars)
    match eq.meaning(eqn) if eqn.primitive.name in ("jit", "remat2", "scan") else None:
        case eq.Call(body) | eq.Remat(body, _):
            return active_outputs(body.jaxpr, operands)
        case eq.Scan(body, constants, carried):
            return _through_a_loop(body.jaxpr, operands, constants, carried)
    if loop := eq.as_while(eqn):
        _, of_step, start = loop.parts(operands)
        return _through_a_loop(loop.step.jaxpr, [*of_step, *start], len(of_step), len(start))
    if branches := eq.branches(eqn):
        return [any(each) for each in zip(*(active_outputs(branch.jaxpr, operands[1:]) for branch in branches))]
    return [True] * len(eqn.outvars)


def _through_a_loop(step: core.Jaxpr, inputs: list[bool], constants: int, carried: int) -> list[bool]:
    outputs, before = active_outputs(step, inputs), inputs[constants : constants + carried]
    carry = [first or later for first, later in zip(before, outputs)]
    if carry == before:
        return [*carry, *outputs[carried:]]
    return _through_a_loop(step, [*inputs[:constants], *carry, *inputs[constants + carried :]], constants, carried)


def needed(jaxpr: core.Jaxpr, outputs: Sequence[bool]) -> tuple[list[bool], list[bool]]:
    """Which constants and inputs may get a cotangent if these outputs do. The others must stay symbolic zeros."""
    wanted = {atom for atom, is_wanted in zip(jaxpr.outvars, outputs) if is_wanted and isinstance(atom, core.Var)}
    for eqn in reversed(jaxpr.eqns):
        results = [var in wanted and tracing.is_inexact(var.aval) for var in eqn.outvars]
        wanted.update(eq.variables([atom for atom, flag in zip(eqn.invars, needed_by(eqn, results)) if flag]))
    return [var in wanted for var in jaxpr.constvars], [var in wanted for var in jaxpr.invars]


def needed_by(eqn: core.JaxprEqn, results: list[bool]) -> list[bool]:
    """As `needed`, for one equation's operands."""
    if has_refs(eqn) or has_external_effects(eqn):
        return [True] * len(eqn.invars)
    if not any(results) or eqn.primitive.name in _ZERO_DERIVATIVE:
        return [False] * len(eqn.invars)
    match eq.meaning(eqn) if eqn.primitive.name in ("jit", "remat2", "scan") else None:
        case eq.Call(body) | eq.Remat(body, _):
            return needed(body.jaxpr, results)[1]
        case eq.Scan(body, constants, carried):
            return _back_through_a_loop(body.jaxpr, results, constants, carried)
    if loop := eq.as_while(eqn):
        of_step = _back_through_a_loop(loop.step.jaxpr, results, loop.step_constants, len(results))
        return [*[False] * loop.test_constants, *of_step]
    if branches := eq.branches(eqn):
        return [False, *map(any, zip(*(needed(branch.jaxpr, results)[1] for branch in branches)))]
    return [True] * len(eqn.invars)


def _back_through_a_loop(step: core.Jaxpr, outputs: list[bool], constants: int, carried: int) -> list[bool]:
    _, inputs = needed(step, outputs)
    carry = [last or earlier for last, earlier in zip(outputs[:carried], inputs[constants:])]
    if carry == outputs[:carried]:
        return [*inputs[:constants], *carry, *inputs[constants + carried :]]
    return _back_through_a_loop(step, [*carry, *outputs[carried:]], constants, carried)


def _effects(program: core.Jaxpr | core.JaxprEqn) -> set[str]:
    return {type(effect).__name__ for effect in program.effects}


def has_refs(program: core.Jaxpr | core.JaxprEqn) -> bool:
    """Whether it makes a `jax.Ref` of its own."""
    return _OWN_REFS in _effects(program)


def uses_named_axes(program: core.Jaxpr | core.JaxprEqn) -> bool:
    return _AXIS_NAMES in _effects(program)


def prints(program: core.Jaxpr | core.JaxprEqn) -> bool:
    return bool(_effects(program).intersection(_PRINTING))


def has_external_effects(program: core.Jaxpr | core.JaxprEqn) -> bool:
    """Whether it matters how often it runs, as it does if it writes a `jax.Ref` that was made outside."""
    return bool(_effects(program) - {_OWN_REFS, _AXIS_NAMES, *_PRINTING})
