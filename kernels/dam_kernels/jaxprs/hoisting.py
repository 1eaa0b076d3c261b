"""Loop-invariant code motion: splits off the work in a loss that does not depend on certain inputs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from dam_kernels.jaxprs import activity, axes, mapping, tracing
from dam_kernels.jaxprs import equations as eq

# These are cheaper to repeat than to store, since a mask or a cast fuses with its consumer.
_CHEAP = axes.ELEMENTWISE.union(
    "broadcast_in_dim iota reshape squeeze transpose pvary jit".split()  # noqa: SIM905
)


class Split(NamedTuple):
    early: core.Jaxpr  # of the same constants and inputs, to the values that `late` needs
    late: core.Jaxpr  # those values are still unbound in it
    differentiable: list[bool]  # for each value, whether a derivative of `late` passes through it

    def stopped(self, values: Sequence[Any]) -> list[Any]:
        """Stops the gradient of the other values. A scan would give them real zero cotangents, and 0·∞ is NaN."""
        return [value if passes else jax.lax.stop_gradient(value) for value, passes in zip(values, self.differentiable)]


def once(loss: tracing.Staged) -> tracing.Staged:
    """Evaluates now whatever depends on no input. All steps' cotangents are then summed before passing through it.

    A custom backward rule need not be linear, so it is not hoisted.
    """
    jaxpr = loss.body.jaxpr
    with_rules = [var for eqn in jaxpr.eqns if mapping.is_or_has_backward_rule(eqn) for var in eqn.outvars]
    found = split(jaxpr, [*jaxpr.invars, *with_rules])
    if found is None:
        return loss
    values = found.stopped(eq.run(eq.Body(found.early, loss.body.consts), [None] * len(jaxpr.invars)))
    return tracing.Staged(closed(found.late, loss.body.consts, dict(zip(found.early.outvars, values))), loss.outputs)


def closed(jaxpr: core.Jaxpr, consts: Sequence[Any], further: dict[Any, Any] | None = None) -> eq.Body:
    """Closes a jaxpr over those of `consts` and `further` that it reads."""
    read = set(eq.variables([*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]))
    kept = {var: value for var, value in (dict(zip(jaxpr.constvars, consts)) | (further or {})).items() if var in read}
    opened = core.Jaxpr(list(kept), jaxpr.invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info)
    return eq.body_of(core.ClosedJaxpr(opened, list(kept.values())))


def split(jaxpr: core.Jaxpr, sources: Sequence[core.Var]) -> Split | None:
    """Separates the work that does not depend on `sources` from the rest. Returns None if all of it is cheap."""
    if jaxpr.effects:
        return None
    reached = tracing.dependents(jaxpr, sources)
    work = [eqn for eqn in jaxpr.eqns if not reached.intersection(eqn.outvars) and not _is_cheap(eqn)]
    made = {var for eqn in work for var in eqn.outvars}
    late = _needed(jaxpr.eqns, jaxpr.outvars, given=made)
    read = eq.variables([*(atom for eqn in late for atom in eqn.invars), *jaxpr.outvars])
    passed = [var for var in dict.fromkeys(read) if var in made]
    if not passed:
        return None
    unnamed = jaxpr.debug_info.with_unknown_names()
    early = jaxpr.replace(eqns=_needed(jaxpr.eqns, passed, given=()), outvars=passed, debug_info=unnamed)
    of_passed = jaxpr.replace(eqns=late, invars=passed, debug_info=unnamed)
    _, differentiable = activity.needed(of_passed, [True] * len(jaxpr.outvars))
    return Split(early, jaxpr.replace(eqns=late, debug_info=unnamed), differentiable)


def _needed(eqns: Sequence[core.JaxprEqn], results: Sequence[Any], given: Collection[core.Var]) -> list[core.JaxprEqn]:
    wanted, kept = set(eq.variables(results)), []
    for eqn in reversed(eqns):
        if any(var in wanted and var not in given for var in eqn.outvars):
            kept.append(eqn)
            wanted.update(eq.variables(eqn.invars))
    return kept[::-1]


def _is_cheap(eqn: core.JaxprEqn) -> bool:
    inside = (each for inner in core.jaxprs_in_params(eqn.params) for each in inner.eqns)
    is_random = eqn.primitive.name.startswith("random_")
    return (eqn.primitive.name in _CHEAP or is_random) and all(map(_is_cheap, inside))


def opened(loss: tracing.Staged, reaching: int) -> tracing.Staged:
    """Inlines each jitted call that contains hoistable matmuls: those independent of the first `reaching` inputs."""

    def calls(jaxpr: core.Jaxpr, sources: Sequence[core.Var]) -> set[int]:
        reached, found = tracing.dependents(jaxpr, sources), set()
        for eqn in jaxpr.eqns:
            call = eq.meaning(eqn) if eqn.primitive.name == "jit" and reached.intersection(eqn.outvars) else None
            if isinstance(call, eq.Call):
                inner = call.body.jaxpr
                own = [var for var, atom in zip(inner.invars, eqn.invars) if reached.intersection(eq.variables([atom]))]
                within, deeper = tracing.dependents(inner, own), calls(inner, own)
                if deeper or any(tracing.has_matmuls(e) and not within.intersection(e.outvars) for e in inner.eqns):
                    found |= {id(eqn), *deeper}
        return found

    inlined = calls(loss.body.jaxpr, loss.body.jaxpr.invars[:reaching])

    def equation(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if id(eqn) in inlined:
            return eq.run(eq.body_of(eqn.params["jaxpr"]), operands, equation)
        return eq.bind(eqn, operands)

    return loss.again(lambda inputs: eq.run(loss.body, inputs, equation)) if inlined else loss


def for_all_steps(early: eq.Body, fixed: int, inputs: Any, at_once: bool, rematerialises: bool) -> list[jax.Array]:
    """Runs the early part on each entry of `inputs`. It reads none of its first `fixed` inputs."""

    def one(own: Any) -> list[jax.Array]:
        return eq.run(early, [*[None] * fixed, *jax.tree.leaves(own)])

    if rematerialises:
        return jax.lax.map(jax.checkpoint(one, prevent_cse=False), inputs)
    mapped = [i >= fixed for i in range(len(early.jaxpr.invars))]
    if at_once and mapping.is_a_loop_under_vmap(early.jaxpr, mapped):
        return jax.vmap(one)(inputs)
    return jax.lax.map(one, inputs)
