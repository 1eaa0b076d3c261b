"""Replaces the infinite derivatives of square roots, powers and quotients with zero.

Adam takes √(g²), and clipping divides by a norm. Where the gradient g is zero, as for an unused row of an embedding,
their derivative is 0·∞. All values and all finite derivatives are unchanged.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing
from dam_kernels.jaxprs.rewriting import Rewrite

_SINGULAR_OPERAND = {"sqrt": 0, "rsqrt": 0, "pow": 0, "div": 1}


def _is_singular(eqn: core.JaxprEqn) -> bool:
    position = _SINGULAR_OPERAND.get(eqn.primitive.name)
    is_variable = position is not None and isinstance(eqn.invars[position], core.Var)
    return is_variable and tracing.is_inexact(eqn.outvars[0].aval)


def _inverse(x: jax.Array) -> jax.Array:
    """1/x, but 0 at 0, and with finite derivatives there."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


@jax.custom_jvp
@tracing.closes_over_nothing
def _sqrt(x: jax.Array) -> jax.Array:
    return lax.sqrt(x)


@_sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = _sqrt(*primals)
    return root, tangents[0] * (0.5 * _inverse(root))


@jax.custom_jvp
@tracing.closes_over_nothing
def _quotient(x: jax.Array, divisor: jax.Array) -> jax.Array:
    return lax.div(x, divisor)


def _quotient_jvp(primals: tuple[jax.Array, jax.Array], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    x, divisor = primals
    inverse, of_x, of_divisor = _inverse(divisor), *tangents
    terms = [] if isinstance(of_x, SymbolicZero) else [of_x]
    terms += [] if isinstance(of_divisor, SymbolicZero) else [of_divisor * (-x * inverse)]
    quotient = _quotient(x, divisor)
    return quotient, jnp.broadcast_to(sum(terms[1:], terms[0]) * inverse, quotient.shape)


_quotient.defjvp(_quotient_jvp, symbolic_zeros=True)


def _with_finite_derivative(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name in ("sqrt", "div"):  # Adam's, which run on every weight at every step
        return [(_sqrt if name == "sqrt" else _quotient)(*operands)]
    singular = operands[0] == 0
    if name == "pow":
        singular &= jnp.real(operands[1]) < 1
    (value,) = eq.bind(eqn, lax.stop_gradient(operands))
    (regular,) = eq.bind(eqn, [jnp.where(singular, 1, operands[0]), *operands[1:]])
    return [jnp.where(singular, value, regular)]


FINITE_DERIVATIVES = Rewrite(_is_singular, _with_finite_derivative)


def _multiplies(eqn: core.JaxprEqn) -> bool:
    is_listed = eqn.primitive.name in ("mul", "div", "integer_pow", "square", "sqrt", "dot_general")
    return is_listed and tracing.is_inexact(eqn.outvars[0].aval)


def _constant_unless_finite(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    (value,) = eq.bind(eqn, lax.stop_gradient(operands))
    is_finite = jnp.stack([jnp.isfinite(each).all() for each in (value, *operands)]).all()
    (regular,) = eq.bind(eqn, [jnp.where(is_finite, operand, 1) for operand in operands])
    return [jnp.where(is_finite, regular, value)]


# A line search computes candidates that are infinite or NaN, and then picks another. Their cotangent is zero, and must
# stay so.
DISCARDED_CANDIDATES = Rewrite(_multiplies, _constant_unless_finite)
