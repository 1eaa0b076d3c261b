"""Finds the residual blocks of a traced network whose layers are a Python loop, and makes each a jitted call.

Equal blocks share one jaxpr, which JAX then differentiates and lowers once. `boundaries` keeps XLA from undoing that.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from dam_kernels.jaxprs import boundaries, fingerprints, tracing
from dam_kernels.jaxprs import equations as eq

BLOCK = "residual_block"  # the name of such a call
_MIN_BLOCKS = 6  # a shallower network gains more from fusion across its blocks
_VIEWS = ("broadcast_in_dim", "iota", "reshape", "squeeze", "transpose", "copy", "convert_element_type")


class Block(NamedTuple):
    before: list[core.JaxprEqn]  # work that depends on no matmul, such as masks and casts, and may be shared
    jaxpr: core.Jaxpr  # its last result is the residual stream


def outlined(loss: tracing.Staged) -> tracing.Staged:
    """Takes a loss whose calls have been inlined, as by `matmuls.rewritten`."""
    blocks, rest = blocks_of(loss.body.jaxpr)
    if not blocks:
        return loss
    functions: dict[Hashable, Callable[..., list[Any]]] = {}

    def run(inputs: list[Any]) -> list[Any]:
        values = eq.Values(loss.body, inputs)
        for before, jaxpr in blocks:
            values.advance(before)
            function = functions.setdefault(fingerprints.of(jaxpr), jitted(eq.Body(jaxpr, ())))
            *others, stream = function(values.read(jaxpr.invars))
            values.write(jaxpr.outvars, [*others, boundaries.after_call(stream)])
        values.advance(rest)
        return values.read(loss.body.jaxpr.outvars)

    return loss.again(run).without_dead_code()


def jitted(body: eq.Body) -> Callable[..., list[Any]]:
    return as_block(lambda inputs: eq.run(body, inputs))


def as_block(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = BLOCK
    return jax.jit(function)


def is_block(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == BLOCK


def calls_in(jaxpr: core.Jaxpr) -> list[core.Jaxpr]:
    """Each block of an outlined jaxpr."""
    return [eq.body_of(eqn.params["jaxpr"]).jaxpr for eqn in jaxpr.eqns if is_block(eqn)]


def blocks_of(jaxpr: core.Jaxpr) -> tuple[list[Block], list[core.JaxprEqn]]:
    """The blocks in their order, or none for a shallow network; and the equations after them."""
    ends = [] if jaxpr.effects else list(_ends(jaxpr))
    if len(ends) < _MIN_BLOCKS:
        return [], list(jaxpr.eqns)
    reached = tracing.dependents(jaxpr, [var for eqn in jaxpr.eqns if tracing.has_matmuls(eqn) for var in eqn.outvars])
    views = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if _is_view(eqn) and eqn.outvars[0] not in reached}
    last_read = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eq.variables(eqn.invars)}
    last_read |= dict.fromkeys(eq.variables(jaxpr.outvars), len(jaxpr.eqns))
    blocks = []
    for start, end in zip([0, *ends], ends):
        inside = [eqn for eqn in jaxpr.eqns[start:end] if reached.intersection(eqn.outvars)]
        before = [eqn for eqn in jaxpr.eqns[start:end] if not reached.intersection(eqn.outvars)]
        results = [var for eqn in inside for var in eqn.outvars if last_read.get(var, 0) >= end]
        if results:
            blocks.append(Block(before, part_of(jaxpr, _with_views(inside, views), results)))
        else:  # nothing reads it
            return [], list(jaxpr.eqns)
    return blocks, list(jaxpr.eqns[ends[-1] :])


def _is_view(eqn: core.JaxprEqn) -> bool:
    """Whether it is free when fused with its consumer. Across a call boundary it would cost a copy."""
    return eqn.primitive.name in _VIEWS and not eq.is_downcast(eqn)


def _with_views(eqns: Sequence[core.JaxprEqn], views: dict[Any, core.JaxprEqn]) -> list[core.JaxprEqn]:
    found: dict[int, core.JaxprEqn] = {}

    def add(eqn: core.JaxprEqn) -> None:
        for var in eq.variables(eqn.invars):
            if var in views:
                add(views[var])
        found.setdefault(id(eqn), eqn)

    for eqn in eqns:
        add(eqn)
    return list(found.values())


def part_of(whole: core.Jaxpr, eqns: list[core.JaxprEqn], results: list[core.Var]) -> core.Jaxpr:
    """Some equations as a jaxpr of their own, whose inputs are all that they read from others."""
    made = {var for eqn in eqns for var in eqn.outvars}
    inputs = dict.fromkeys(var for eqn in eqns for var in eq.variables(eqn.invars) if var not in made)
    return core.Jaxpr([], list(inputs), results, eqns, whole.effects, whole.debug_info.with_unknown_names())


def _ends(jaxpr: core.Jaxpr) -> Iterator[int]:
    """The position after each addition x + f(x) with a matmul in f, and after each checkpoint that holds one."""
    own_bit: dict[Any, int] = {var: 1 << i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    ancestors, matmuls = dict(own_bit), 0  # as bits of an integer
    for position, eqn in enumerate(jaxpr.eqns):
        operands, bit = eq.variables(eqn.invars), 1 << len(own_bit)
        if eqn.primitive.name == "add" and len(operands) == 2 and eq.shape_of(operands[0]) == eq.shape_of(operands[1]):
            for skip, branch in (operands, operands[::-1]):
                if ancestors[branch] & own_bit[skip] and ancestors[branch] & ~ancestors[skip] & matmuls:
                    yield position + 1
        elif isinstance(remat := eq.meaning(eqn), eq.Remat) and _has_a_block(remat.body.jaxpr):
            yield position + 1
        matmuls |= bit * tracing.has_matmuls(eqn)
        # A cast or a scaling of the stream is still the stream.
        arrays = [var for var in operands if eq.shape_of(var)]
        is_same = len(arrays) == 1 and eqn.primitive.name in ("convert_element_type", "mul", boundaries.NAME)
        inherited = bit
        for var in operands:
            inherited |= ancestors[var]
        for var in eqn.outvars:
            own_bit[var], ancestors[var] = own_bit[arrays[0]] if is_same else bit, inherited


def _has_a_block(jaxpr: core.Jaxpr) -> bool:
    return next(_ends(jaxpr), None) is not None
