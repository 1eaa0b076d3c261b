"""Rewrites a loss with equivalent operations that are faster when each task has its own weights.

A convolution becomes a matmul by im2col. A matmul with concatenated weights, as in a fused recurrent cell, becomes one
matmul with each part. In both cases the weights can then be factored.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing, windows

_WINDOWED = {"conv_general_dilated", "reduce_window_max"}


class _Role(enum.Enum):
    SHARED = enum.auto()  # does not depend on the leaves
    DERIVED = enum.auto()
    WEIGHT = enum.auto()  # a leaf, perhaps rearranged


class _Value(NamedTuple):
    """One array, or several weights whose concatenation along `axis` is deferred until something needs it."""

    parts: Sequence[Any]
    role: _Role
    axis: int = 0

    @property
    def array(self) -> Any:
        return self.parts[0] if len(self.parts) == 1 else lax.concatenate(self.parts, self.axis)


def has_windows(staged: tracing.Staged) -> bool:
    return any(eqn.primitive.name in _WINDOWED for eqn in tracing.walk(staged.body.jaxpr))


def canonicalised(staged: tracing.Staged, im2col: bool) -> Callable[..., Any]:
    """The staged function of `(leaves, *inputs)`, rewritten. Without `im2col`, convolutions and pooling are kept."""

    def function(leaves: Sequence[Any], *inputs: Any) -> Any:
        given = [*_values(leaves, _Role.WEIGHT), *_values(jax.tree.leaves(inputs), _Role.SHARED)]
        return staged.unflatten(_arrays(_run(staged.body, given, im2col)))

    return function


def _values(arrays: Sequence[Any], role: _Role) -> list[_Value]:
    return [_Value([array], role) for array in arrays]


def _arrays(values: Sequence[_Value]) -> list[Any]:
    return [value.array for value in values]


def _run(body: eq.Body, inputs: Sequence[_Value], im2col: bool) -> list[_Value]:
    def wrapped(values: Sequence[Any]) -> list[_Value]:
        return [value if isinstance(value, _Value) else _Value([value], _Role.SHARED) for value in values]

    return wrapped(eq.run(body, inputs, lambda eqn, operands: _equation(eqn, wrapped(operands), im2col)))


def _equation(eqn: core.JaxprEqn, operands: list[_Value], im2col: bool) -> list[_Value]:
    roles = {operand.role for operand in operands}
    role = _Role.SHARED if roles <= {_Role.SHARED} else _Role.DERIVED
    joined = [i for i, operand in enumerate(operands) if len(operand.parts) > 1]
    name = eqn.primitive.name
    if name == "concatenate" and roles == {_Role.WEIGHT} and len(eq.shape_of(eqn.outvars[0])) > 1:
        return [_Value(_arrays(operands), _Role.WEIGHT, eqn.params["dimension"])]
    if im2col and role is _Role.DERIVED:
        match eq.windowed(eqn):
            case eq.Convolution() as convolution if operands[1].role is not _Role.SHARED:
                images, kernel = _arrays(operands)
                return _values([windows.convolve(convolution, images, kernel, eq.dtype_of(eqn.outvars[0]))], role)
            case eq.MaxPool() as pool:
                return _values([windows.max_pool(pool, operands[0].array)], role)
    match eq.meaning(eqn):
        case eq.Matmul() as matmul if name == "dot_general" and len(joined) == 1:
            return _values([_matmul_with_each(eqn, matmul, operands, joined[0])], role)
        case eq.Rearrange() if name == "convert_element_type" and joined:
            return [operands[0]._replace(parts=[eq.bind(eqn, [part])[0] for part in operands[0].parts])]
        case eq.Rearrange() | eq.Pvary() if not joined:
            role = operands[0].role
        case eq.Call() | eq.Remat() | eq.Scan() as call if joined or _may_change(call.body):
            return _call(call, operands, im2col)
    return _values(eq.bind(eqn, _arrays(operands)), role)


def _may_change(body: eq.Body) -> bool:
    return any(eqn.primitive.name in (*_WINDOWED, "concatenate") for eqn in tracing.walk(body.jaxpr))


def _call(call: eq.Call | eq.Remat | eq.Scan, operands: list[_Value], im2col: bool) -> list[_Value]:
    if isinstance(call, eq.Call):
        return _run(call.body, operands, im2col)
    if isinstance(call, eq.Remat):

        def rematerialised(parts: list[Sequence[Any]]) -> list[Any]:
            inputs = [operand._replace(parts=own) for operand, own in zip(operands, parts)]
            return _arrays(_run(call.body, inputs, im2col))

        return _values(
            jax.checkpoint(rematerialised, **call.options)([value.parts for value in operands]), _Role.DERIVED
        )

    constants, carried = operands[: call.constants], operands[call.constants : call.constants + call.carried]
    sliced = operands[call.constants + call.carried :]

    def iteration(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        own = [_Value([array], whole.role) for array, whole in zip(slices, sliced)]
        outputs = _arrays(_run(call.body, [*constants, *_values(carry, _Role.DERIVED), *own], im2col))
        return outputs[: call.carried], outputs[call.carried :]

    carry, stacked = lax.scan(iteration, _arrays(carried), _arrays(sliced), length=call.length, **call.options)
    return _values([*carry, *stacked], _Role.DERIVED)


def _matmul_with_each(eqn: core.JaxprEqn, matmul: eq.Matmul, operands: list[_Value], position: int) -> jax.Array:
    weights, other = operands[position], operands[1 - position].array
    contracted, other_contracted = matmul.contracted[position], matmul.contracted[1 - position]

    def times(weight: Any, other: Any) -> jax.Array:
        return eq.bind(eqn, [weight, other] if position == 0 else [other, weight])[0]

    if weights.axis in contracted:
        sizes = [part.shape[weights.axis] for part in weights.parts]
        shares = lax.split(other, sizes, other_contracted[contracted.index(weights.axis)])
        return functools.reduce(jnp.add, map(times, weights.parts, shares))
    # The left operand's free axes come first in the result.
    free_before = sum(axis not in contracted for axis in range(weights.axis))
    others_before = jnp.ndim(other) - len(other_contracted) if position == 1 else 0
    return lax.concatenate([times(part, other) for part in weights.parts], others_before + free_before)
