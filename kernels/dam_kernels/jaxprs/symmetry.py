"""Proves that a loss's Hessian, as JAX computes it, is symmetric. Forward-over-reverse HVPs need that.

It is if every equation's derivative rule is the true derivative of some function. `stop_gradient` is such an equation:
its result is a constant to derivatives of every order, so a straight-through estimator that is built on it is x plus a
constant. A custom rule may be anything, so it is accepted only where it acts on one array, element by element.
"""

from typing import Any

import jax
from jax.extend import core

from dam_kernels.jaxprs import activity, axes, tracing
from dam_kernels.jaxprs import equations as eq

_TRUE_DERIVATIVES = axes.ELEMENTWISE.union(
    """
    acos acosh asin asinh atan atanh cbrt digamma lgamma reduce_precision
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev scatter scatter-add
    slice split squeeze stack tile transpose unstack sort top_k
    cumlogsumexp cummax cummin cumprod cumsum reduce_max reduce_min reduce_prod reduce_sum reduce_window_sum
    conv_general_dilated dot_general shared_gradient shared_product
    optimization_barrier psum_invariant pvary reshard sharding_constraint
    new_ref get swap addupdate freeze
    closed_call cond jit remat2 scan
    """.split()  # noqa: SIM905
)


def obstacle(jaxpr: core.Jaxpr) -> str | None:
    """What keeps the proof from going through, or None."""
    if activity.has_external_effects(jaxpr) or activity.prints(jaxpr):
        return "a side effect"
    for eqn in tracing.walk(jaxpr):
        name = eqn.primitive.name
        floats = [[atom for atom in atoms if tracing.is_inexact(atom.aval)] for atoms in (eqn.invars, eqn.outvars)]
        if not all(eq.is_ordinary_float(atom) for atoms in floats for atom in atoms):
            return "a complex or 8-bit type"
        if name == "custom_jvp_call":
            if all(floats) and not _is_elementwise_rule(eqn):
                return "a custom derivative rule"
        elif name not in _TRUE_DERIVATIVES and (all(floats) or eqn.effects):
            return "a custom derivative rule" if name == "custom_vjp_call" else name
    return None


def _is_elementwise_rule(eqn: core.JaxprEqn) -> bool:
    """Whether a custom rule is elementwise, like `jax.nn.relu`'s. It is then the derivative of some scalar function.

    The primal value that the rule returns must have that derivative too, as it does if the rule calls its own function.
    """
    arrays = [atom for atom in eqn.invars if isinstance(atom, core.Var)]
    if len(arrays) != 1 or [eq.shape_of(var) for var in eqn.outvars] != [eq.shape_of(arrays[0])]:
        return False

    def function(x: jax.Array) -> jax.Array:
        return eq.bind(eqn, [x if isinstance(atom, core.Var) else atom.val for atom in eqn.invars])[0]

    def as_the_rule_gives_it(x: jax.Array) -> jax.Array:
        return jax.jvp(function, (x,), (x,))[0]

    def derivative(of: Any) -> eq.Body:
        return tracing.without_dead_code(lambda x, t: jax.jvp(of, (x,), (t,))[1], *[arrays[0].aval] * 2).body

    try:
        first, second = derivative(function), derivative(as_the_rule_gives_it)
    except Exception:  # the rule has no derivative of its own
        return False
    is_same = not first.consts and not second.consts and str(first.jaxpr) == str(second.jaxpr)
    return is_same and all(map(_keeps_elements_apart, tracing.walk(first.jaxpr)))


def _keeps_elements_apart(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "broadcast_in_dim":
        return not eq.shape_of(eqn.invars[0])
    return eqn.primitive.name in axes.ELEMENTWISE or eqn.primitive.name in ("jit", "custom_jvp_call", "pvary")
