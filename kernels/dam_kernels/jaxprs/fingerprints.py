"""A hashable value that is equal for two jaxprs of one process only if they and their derivatives are the same."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing

_RULE_DEPTH = 3  # most custom rules call their own function, so the recursion needs a limit


def of(jaxpr: core.Jaxpr, rule_depth: int = _RULE_DEPTH) -> Hashable:
    """Parameters that are not understood are compared by identity, so the jaxpr must outlive the result."""
    numbers = {var: number for number, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    equations = tuple(
        (eqn.primitive, _parameters(eqn, rule_depth), eqn.ctx, *map(name, (*eqn.invars, *eqn.outvars)))
        for eqn in jaxpr.eqns
    )
    return equations, tuple(map(name, jaxpr.invars)), tuple(map(name, jaxpr.outvars))


def _parameters(eqn: core.JaxprEqn, rule_depth: int) -> Hashable:
    params = dict(eqn.params)
    if eqn.primitive.name == "custom_jvp_call":  # its rule is a new closure at each call, so that is traced
        rule = tracing.derivative(eqn) if rule_depth else None
        if not rule_depth or (rule is not None and not rule.consts):
            params["jvp_jaxpr_fun"] = rule and of(rule.jaxpr, rule_depth - 1)
            return tuple((key, own if key == "jvp_jaxpr_fun" else _value(own, 0)) for key, own in params.items())
    return tuple((key, _value(own, rule_depth)) for key, own in params.items())


def _value(value: Any, rule_depth: int) -> Hashable:
    if isinstance((body := eq.body_of(value)).jaxpr, core.Jaxpr):
        return of(body.jaxpr, rule_depth), tuple(map(id, body.consts))
    if type(value) in (tuple, list):
        return tuple(_value(each, rule_depth) for each in value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
