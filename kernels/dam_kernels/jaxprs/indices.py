"""Detects out-of-bounds indexing, for which JAX silently returns the last entry or NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dam_kernels import refusals
from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.rewriting import Rewrite


def is_look_up(eqn: core.JaxprEqn) -> bool:
    """Whether it indexes with a variable. A gather with `mode="clip"` clamps on purpose, and so does not count."""
    name = eqn.primitive.name
    is_indexed = name == "dynamic_slice" or (name == "gather" and eqn.params["mode"] != lax.GatherScatterMode.CLIP)
    return is_indexed and any(isinstance(atom, core.Var) for atom in eqn.invars[1:])


def is_outside(eqn: core.JaxprEqn, operands: list[Any]) -> jax.Array:
    room = np.subtract(eq.shape_of(eqn.invars[0]), eqn.params["slice_sizes"])
    if eqn.primitive.name == "gather":
        starts, room = operands[1], room[list(eqn.params["dimension_numbers"].start_index_map)]
    else:
        starts = jnp.stack(operands[1:])
    return jnp.any((starts < 0) | (starts > room))


def refusing(message: str) -> Rewrite:
    """A rewrite that raises at run time if any index is out of bounds."""

    def checked(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        zero = refusals.zero_unless(is_outside(eqn, operands), message)
        return eq.bind(eqn, [operands[0], operands[1] + zero.astype(eq.dtype_of(eqn.invars[1])), *operands[2:]])

    return Rewrite(is_look_up, checked)


def any_outside(body: eq.Body, inputs: list[Any]) -> jax.Array:
    """Whether any index in a function or its jitted calls is out of bounds. Loops and branches are not checked."""
    found = [jnp.bool(False)]

    def equation(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if is_look_up(eqn):
            found.append(is_outside(eqn, operands))
        call = eq.meaning(eqn)
        return eq.run(call.body, operands, equation) if isinstance(call, eq.Call) else eq.bind(eqn, operands)

    eq.run(body, inputs, equation)
    return jnp.stack(found).any()
