"""A scan whose carry includes buffers that it only appends to, and whose derivative keeps no copy of them.

JAX would save the buffers at every step. But the final buffers contain all earlier ones, and a step ignores unwritten
entries whatever their value. So the derivative reads the final buffers at every step. The rule is a custom JVP, which
JAX transposes, so both modes work to any order.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from dam_kernels.fallbacks import attempt
from dam_kernels.jaxprs import activity, tracing
from dam_kernels.jaxprs import equations as eq
from dam_kernels.scans import deferral

Arrays = list[Any]


class _Inputs(NamedTuple):
    """Of the whole scan, or of one step."""

    consts: Arrays
    carry: Arrays
    xs: Arrays


_Step = Callable[[_Inputs], tuple[Arrays, Arrays]]


def scan(iteration: tracing.Staged, carry: Any, xs: Any, appended: Sequence[bool], budget: float) -> tuple[Any, Any]:
    """`lax.scan(iteration, carry, xs)`. `appended` marks the buffers among the leaves of `carry`.

    If the activations of all steps exceed `budget` bytes, the derivative rematerialises each step.
    """
    jaxpr = iteration.body.jaxpr

    def step(given: _Inputs) -> tuple[Arrays, Arrays]:
        outputs = eq.run(eq.Body(jaxpr, given.consts), [*given.carry, *given.xs])
        return outputs[: len(given.carry)], outputs[len(given.carry) :]

    @tracing.closes_over_nothing
    def plain(given: _Inputs) -> tuple[Arrays, Arrays]:
        return lax.scan(lambda carry, x: step(_Inputs(given.consts, carry, x)), given.carry, given.xs)

    def jvp(primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> Any:
        (given,), changes = primals, dict(enumerate(jax.tree.leaves(tangents)))
        changes = {i: x for i, x in changes.items() if tracing.is_inexact(x) and not isinstance(x, SymbolicZero)}
        with attempt("the derivative that keeps no copy of the factors"):
            return _jvp(step, given, _with_dependent_carry(jaxpr, given, changes), appended, budget)
        active = {i: jax.tree.leaves(given)[i] for i in changes}
        return jax.jvp(lambda active: plain(_replaced(given, active)), (active,), (changes,))

    function = jax.custom_jvp(plain)
    function.defjvp(jvp, symbolic_zeros=True)
    last, ys = function(_Inputs(list(iteration.body.consts), jax.tree.leaves(carry), jax.tree.leaves(xs)))
    return iteration.unflatten([*last, *ys])


def _replaced(given: _Inputs, primals: dict[int, Any]) -> _Inputs:
    leaves, structure = jax.tree.flatten(given)
    return jax.tree.unflatten(structure, [primals.get(i, leaf) for i, leaf in enumerate(leaves)])


def _with_dependent_carry(jaxpr: core.Jaxpr, given: _Inputs, changes: dict[int, Any]) -> dict[int, Any]:
    """Adds a zero tangent for each part of the carry that comes to depend on an active input."""
    flags = [i in changes for i in range(len(jaxpr.constvars) + len(jaxpr.invars))]
    reached = activity.active_outputs(jaxpr, flags[len(given.consts) :], flags[: len(given.consts)])
    added = {
        i: tracing.zeros(jax.typeof(value))
        for i, (value, is_active) in enumerate(zip(given.carry, reached), len(given.consts))
        if is_active and i not in changes
    }
    return _with_dependent_carry(jaxpr, given, changes | added) if added else changes


class _Linearized(NamedTuple):
    """A step that also returns its derivative: a pytree whose leaves are the residuals."""

    staged: tracing.Staged
    residuals: list[Any]  # atoms
    buffers: dict[core.Var, int]  # with their places in the carry
    stacked: list[core.Var]  # the residuals that must be kept for every step


def _linearize(step: _Step, first: _Inputs, active: Collection[int], appended: Sequence[bool]) -> _Linearized:
    def of_active(given: _Inputs, primals: dict[int, Any]) -> Any:
        carry, ys = step(_replaced(given, primals))
        active_carry = [value if i in active else None for i, value in enumerate(carry, len(given.consts))]
        return (active_carry, [y if tracing.is_inexact(jax.typeof(y)) else None for y in ys]), (carry, ys)

    def with_derivative(given: _Inputs) -> Any:
        primals = {i: leaf for i, leaf in enumerate(jax.tree.leaves(given)) if i in active}
        _, derivative, outputs = jax.linearize(partial(of_active, given), primals, has_aux=True)
        return outputs, derivative

    staged = tracing.trace(with_derivative, first)
    jaxpr = staged.body.jaxpr
    residuals = jaxpr.outvars[len(jax.tree.leaves(staged.outputs[0])) :]
    carried = enumerate(jaxpr.invars[len(first.consts) :][: len(first.carry)])
    buffers = {var: i for i, var in carried if appended[i]}
    changing = tracing.dependents(jaxpr, jaxpr.invars[len(first.consts) :])
    stacked = [atom for atom in residuals if isinstance(atom, core.Var) and atom in changing and atom not in buffers]
    return _Linearized(staged, residuals, buffers, list(dict.fromkeys(stacked)))


def _jvp(step: _Step, given: _Inputs, changes: dict[int, Any], appended: Sequence[bool], budget: float) -> Any:
    """`changes` holds the tangents of the active inputs, by their position among all inputs."""
    first = given._replace(xs=[x[0] for x in given.xs])
    linear = _linearize(step, first, changes, appended)
    if len(given.xs[0]) * tracing.count_bytes([var.aval for var in linear.stacked]) > budget:
        linear = _linearize(jax.checkpoint(step, prevent_cse=False), first, changes, appended)
    outputs, fixed, stacks = _forward(linear, given)

    def or_no_change(output: jax.Array, change: jax.Array | None) -> Any:
        return SymbolicZero(jax.typeof(output).to_tangent_aval()) if change is None else change

    return outputs, jax.tree.map(or_no_change, outputs, _tangents(linear, fixed, stacks, changes, given))


def _forward(linear: _Linearized, given: _Inputs) -> tuple[Any, dict[core.Var, Any], Arrays]:
    """The scan's outputs, the residuals that serve all steps, and a stack of each of the others."""
    body = linear.staged.body
    fixed = dict(zip([*body.jaxpr.constvars, *body.jaxpr.invars], [*body.consts, *given.consts]))
    changing = tracing.dependents(body.jaxpr, body.jaxpr.invars[len(given.consts) :])
    inside = []
    for eqn in body.jaxpr.eqns:
        if eqn.effects or changing.intersection(eq.variables(eqn.invars)):
            inside.append(eqn)
        else:
            operands = [atom.val if isinstance(atom, core.Literal) else fixed[atom] for atom in eqn.invars]
            fixed.update(zip(eqn.outvars, eq.bind(eqn, operands)))

    def iteration(carry: Arrays, x: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        values = eq.Values(body, [*given.consts, *carry, *x])
        values.update(fixed)
        values.advance(inside)
        (carry, ys), _ = linear.staged.unflatten(values.read(body.jaxpr.outvars))
        return carry, (ys, values.read(linear.stacked))

    last, stacked = lax.scan(iteration, given.carry, given.xs)
    ys, stacks = stacked
    return (last, ys), fixed | {var: last[i] for var, i in linear.buffers.items()}, stacks


def _tangents(
    linear: _Linearized, fixed: dict[core.Var, Any], stacks: Arrays, changes: dict[int, Any], given: _Inputs
) -> tuple[Arrays, Arrays]:
    """The tangents of the last carry and of the ys, with None for those that are inactive."""
    first_carry, first_x = len(given.consts), len(given.consts) + len(given.carry)
    shared = {i: change for i, change in changes.items() if i < first_carry}
    start = [changes.get(i) for i in range(first_carry, first_x)]
    sliced = {i: change for i, change in changes.items() if i >= first_x}

    def residuals(kept: Arrays) -> Arrays:
        known = fixed | dict(zip(linear.stacked, kept))
        return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in linear.residuals]

    def by_position(carry: Arrays, x: dict[int, Any]) -> dict[int, Any]:
        return shared | {i: change for i, change in enumerate(carry, first_carry) if change is not None} | x

    def derivative(residuals: Arrays, changes: dict[int, Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(linear.staged.outputs[1]), residuals)(changes)

    one_kept, one_x = jax.tree.map(lambda stack: stack[0], (stacks, sliced))
    staged = tracing.trace(derivative, residuals(one_kept), by_position(start, one_x))

    def early(kept: Arrays) -> deferral.Matmuls:
        primal = [(value, deferral.Known.PRIMAL) for value in residuals(kept)]
        tangent = [(shared[i], deferral.Known.SHARED_TANGENT) if i in shared else None for i in sorted(changes)]
        return deferral.early_matmuls(staged.body, [*primal, *tangent])

    def iteration(carry: Arrays, inputs: tuple[Arrays, dict[int, Any], deferral.Matmuls]) -> Any:
        kept, x, matmuls = inputs
        arguments = jax.tree.leaves((residuals(kept), by_position(carry, x)))
        return staged.unflatten(deferral.run(staged.body, arguments, matmuls))

    length = len(given.xs[0])
    inputs = stacks, sliced, jax.vmap(early, axis_size=length)(stacks)
    # Removing dead code drops the shared tangents from the steps' inputs, so no step returns zero cotangents for them.
    return tracing.without_dead_code(lambda: lax.scan(iteration, start, inputs, length=length))()
