"""Rewrites a loss's large matmuls as `shared_product`, whose derivatives of every order are fast.

JAX's own rules leave three costs in the derivatives of a `dot_general`. An activation with several leading axes is
copied transposed for each weight gradient. A bfloat16 matmul with a float32 result has float32 cotangents, so its
derivatives run in float32. And on a CPU, one with a bfloat16 result runs in float32 too.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import footprint, tracing
from dam_kernels.jaxprs.shared_product import shared_product

_MIN_FLOP = 2**18  # for a smaller matmul, the copies that our layout may need would take longer


def rewritten(loss: tracing.Staged, every_type: bool) -> tracing.Staged:
    """Without `every_type`, only bfloat16 matmuls change. Jitted calls that hold a matmul are inlined on the way."""
    if loss.body.jaxpr.effects or not any(_is_large(eqn) for eqn in tracing.walk(loss.body.jaxpr)):
        return loss
    transposed: dict[int, tuple[jax.Array, jax.Array]] = {}  # by id: an array, kept alive, and its transpose

    def run(body: eq.Body, inputs: list[Any]) -> list[Any]:
        return eq.run(body, inputs, equation)

    def equation(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if _is_large(eqn) and (found := _as_shared_product(eqn, operands, transposed, every_type)) is not None:
            return [found]
        call = eq.meaning(eqn)
        if isinstance(call, eq.Call | eq.Remat | eq.Scan) and tracing.has_matmuls(eqn):
            types = _downcast_operands(call)
            return eq.run_within(call, [x if to is None else x.astype(to) for x, to in zip(operands, types)], run)
        results = eq.bind(eqn, operands)
        if eqn.primitive.name == "transpose" and eqn.params["permutation"] == (1, 0):
            transposed[id(results[0])] = results[0], operands[0]
        elif eqn.primitive.name == "convert_element_type" and id(operands[0]) in transposed:
            transposed[id(results[0])] = results[0], eq.bind(eqn, [transposed[id(operands[0])][1]])[0]
        return results

    return loss.again(lambda inputs: run(loss.body, inputs)).without_dead_code()


def _is_large(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in eq.MATMULS and footprint.flop_of(eqn) >= _MIN_FLOP


def _as_shared_product(eqn: core.JaxprEqn, operands: list[Any], transposed: Any, every_type: bool) -> Any:
    """None if the equation is to stay as it is."""
    matmul = eq.as_dot_general(eqn)
    if matmul is None or not (every_type or eq.dtype_of(eqn.invars[0]) == jnp.bfloat16):
        return None
    (contracted, batch), stacked = matmul.axes, len(matmul.axes[1][0])
    free = [[a for a in range(x.ndim) if a not in (*contracted[i], *batch[i])] for i, x in enumerate(operands)]
    sides = [[x.shape[axis] for axis in axes] for x, axes in zip(operands, free)]
    # The operand with more free axes has the tokens. Where that does not tell, as in `W @ x` under vmap, the matrix
    # is taken to be the larger.
    is_left = (len(free[0]), -operands[0].size) < (len(free[1]), -operands[1].size)
    own, other = (0, 1) if is_left and not stacked and contracted[1] == (operands[1].ndim - 1,) else (1, 0)
    width, leading = math.prod(operands[0].shape[a] for a in contracted[0]), [operands[0].shape[a] for a in batch[0]]

    rows = operands[other].transpose(*batch[other], *free[other], *contracted[other])
    rows = rows.reshape(*leading, *(sides[other] or [1]), width)
    matrix, inward, outward = operands[own], contracted[own], free[own]
    if id(matrix) in transposed and not stacked:
        matrix, inward, outward = transposed[id(matrix)][1], tuple(1 - a for a in inward), [1 - a for a in outward]
    axis = int(matrix.ndim - 1 in inward)
    matrix = matrix.transpose(*batch[own], *((*outward, *inward) if axis else (*inward, *outward)))
    matrix = matrix.reshape(*leading, *((-1, width) if axis else (width, -1)))

    result = shared_product(rows, matrix, axis, matmul.precision, eq.dtype_of(eqn.outvars[0]), stacked)
    result = result.reshape(*leading, *sides[other], *sides[own])
    first = len(sides[other])
    return result if own else lax.transpose(result, [*range(first, result.ndim), *range(first)])


def _downcast_operands(call: eq.Call | eq.Remat | eq.Scan) -> Sequence[Any]:
    """For each operand, the lower precision that all its consumers inside the call cast it to, or None.

    With the cast moved outside, a weight is cast once for all steps and backward passes. A scan's constants are left
    alone, since their cotangents are summed over its iterations and need the higher precision.
    """
    jaxpr = call.body.jaxpr
    wanted: dict[Any, set[Any]] = {atom: {None} for atom in jaxpr.outvars if isinstance(atom, core.Var)}
    for eqn in jaxpr.eqns:
        inner = eq.meaning(eqn)
        types: Sequence[Any] = [eq.dtype_of(eqn.outvars[0]) if eq.is_downcast(eqn) else None] * len(eqn.invars)
        if isinstance(inner, eq.Call | eq.Remat | eq.Scan) and tracing.has_matmuls(eqn):
            types = _downcast_operands(inner)
        for atom, dtype in zip(eqn.invars, types):
            if isinstance(atom, core.Var):
                wanted.setdefault(atom, set()).add(dtype)
    first = call.constants + call.carried if isinstance(call, eq.Scan) else 0
    found = [wanted.get(var, {None}) if eq.shape_of(var) else {None} for var in jaxpr.invars]
    return [next(iter(each)) if i >= first and len(each) == 1 else None for i, each in enumerate(found)]
