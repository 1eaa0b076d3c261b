"""Decides when `vmap` equals a Python loop, so that two losses can be stacked or many tasks run at once.

It does not always. It draws different random bits from most key types. It sums the cotangents of a shared value before
a custom backward rule sees them, although that rule need not be linear. And it runs a side effect only once.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from dam_kernels.jaxprs import activity, axes, primitives, tracing
from dam_kernels.jaxprs import equations as eq

_STACKABLE_NAMES = """
    bitcast_convert_type broadcast_in_dim concatenate gather iota pad pvary reshape rev
    scatter-add slice split squeeze stack tile transpose unstack
    argmax argmin cumsum reduce_and reduce_max reduce_min reduce_or reduce_sum reduce_window_max reduce_window_sum
    conv_general_dilated dot_general shared_gradient shared_product
    random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
    custom_jvp_call jit remat2 scan
"""
_STACKABLE = axes.ELEMENTWISE.union(_STACKABLE_NAMES.split())


def signatures(jaxpr: core.Jaxpr, fixed_inputs: int) -> Iterator[Hashable | None]:
    """For each equation, a value that is equal in two jaxprs only if both apply the same operation there.

    The first `fixed_inputs` inputs must play the same part in both. None stands for an equation that is not known to
    be safe to stack. Custom rules are closures, so they are equal only where they are the same object.
    """
    numbers = {var: number for number, var in enumerate(jaxpr.invars[:fixed_inputs])}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    for eqn in jaxpr.eqns:
        parameters = {key: _parameter_signature(value) for key, value in eqn.params.items()}
        atoms = tuple(map(name, (*eqn.invars, *eqn.outvars)))
        stackable = _is_stackable(eqn) and None not in parameters.values()
        yield (eqn.primitive, tuple(parameters.items()), eqn.ctx, atoms) if stackable else None
    yield tuple(map(name, (*jaxpr.outvars, *jaxpr.constvars)))


def _parameter_signature(value: Any) -> Hashable | None:
    body = eq.body_of(value)
    if not isinstance(body.jaxpr, core.Jaxpr):
        return (value,)
    inside = tuple(signatures(body.jaxpr, len(body.jaxpr.invars)))
    return None if None in inside else (inside, tuple(map(id, body.consts)))


def _is_stackable(eqn: core.JaxprEqn, rule_depth: int = 2) -> bool:
    """Whether it is safe under `vmap`. Custom rules are checked to the second derivative, as most are recursive."""
    name = eqn.primitive.name
    if name == "dynamic_slice":  # a mapped start makes it a gather, with another gradient out of bounds
        return all(isinstance(start, core.Literal) for start in eqn.invars[1:])
    if name not in _STACKABLE or eqn.effects or _draws_differently(eqn):
        return False
    if name != "custom_jvp_call" or not rule_depth:
        return True
    rule = tracing.derivative(eqn)
    return rule is not None and all(_is_stackable(inner, rule_depth - 1) for inner in tracing.walk(rule.jaxpr))


def _draws_differently(eqn: core.JaxprEqn) -> bool:
    """Of JAX's generators, only threefry gives a mapped key the bits that it would get alone."""
    types = (getattr(atom.aval, "dtype", None) for atom in eqn.invars)
    keys = [dtype for dtype in types if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)]
    return eqn.primitive.name.startswith("rng_") or any(str(dtype) != "key<fry>" for dtype in keys)


def is_a_loop_under_vmap(jaxpr: core.Jaxpr, mapped: Sequence[bool]) -> bool:
    """Whether mapping these inputs gives the values and the gradient that a Python loop would."""
    if activity.has_external_effects(jaxpr) or not all(map(primitives.is_known, tracing.walk(jaxpr))):
        return False
    if any(map(_draws_differently, tracing.walk(jaxpr))):
        needed, _ = partial_eval.dce_jaxpr(jaxpr, True)  # a key that is only passed along does no harm
        if any(map(_draws_differently, tracing.walk(needed))):
            return False
    return not has_backward_rule(jaxpr) or _mapped_outputs(jaxpr, mapped) is not None


def has_backward_rule(jaxpr: core.Jaxpr) -> bool:
    return any(map(is_or_has_backward_rule, jaxpr.eqns))


def is_or_has_backward_rule(eqn: core.JaxprEqn) -> bool:
    return any(map(primitives.may_be_a_backward_rule, (eqn, *tracing.walk_within(eqn))))


def _mapped_outputs(jaxpr: core.Jaxpr, inputs: Sequence[bool]) -> list[bool] | None:
    """The outputs that are surely mapped, or None if a custom backward rule may have a result that is not."""
    mapped = {var for var, is_mapped in zip(jaxpr.invars, inputs) if is_mapped}

    def read(atoms: Sequence[Any]) -> list[bool]:
        return [isinstance(atom, core.Var) and atom in mapped for atom in atoms]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, read(eqn.invars)
        passed = {"cond": operands[1:], "while": [], "custom_linear_solve": []}.get(name, operands)
        inside = [_mapped_outputs(inner, passed) for inner in core.jaxprs_in_params(eqn.params)]
        if None in inside:
            return None
        results = inside[0] if inside and inside[0] else [any(operands)] * len(eqn.outvars)
        if name == primitives.BACKWARD_RULE and not all(results):
            return None
        mapped.update(var for var, is_mapped in zip(eqn.outvars, results) if is_mapped)
    return read(jaxpr.outvars)
