"""Rewrites a loss so that a weight which it assembles from parts is never materialised.

- `low_rank`: x·(W + A·B) becomes x·W + (x·A)·B, so an adapter's gradient needs none of W's size.
- `layer_ranges`: a scan over frozen and stepped layers that were concatenated becomes a scan for each range. Only the
  stepped layers then get a gradient, and those before them can be hoisted.

Both run every equation unchanged, and record the parts that its result was made from. A use that they understand reads
the parts, and any other reads the result. Dead code is removed at the end.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing

_MAX_RANGES = 5  # each is compiled on its own
_KEEPS_A_WEIGHT = ("concatenate", "slice", "dynamic_slice", "split", "unstack", "stop_gradient")


class _LowRank(NamedTuple):
    """base + left·right, where left·right `[*layers, rows, columns]` is reshaped to the shape of the whole."""

    base: jax.Array | None
    left: jax.Array
    right: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Value:
    array: Any
    parts: Any = None  # a `_LowRank`, or the list of arrays that were joined along the first axis
    is_weight: bool = dataclasses.field(default=False, metadata={"static": True})  # an input, at most rearranged


_Rule = Callable[[core.JaxprEqn, list[_Value]], list[_Value] | None]


def low_rank(loss: tracing.Staged) -> tracing.Staged:
    return _again(loss, _low_rank)


def layer_ranges(loss: tracing.Staged) -> tracing.Staged:
    return _again(loss, _layer_ranges)


def _again(loss: tracing.Staged, rule: _Rule) -> tracing.Staged:
    return loss.again(lambda inputs: _arrays(_run(rule, loss.body, inputs))).without_dead_code()


def _arrays(values: Sequence[_Value]) -> list[Any]:
    return [value.array for value in values]


def _run(rule: _Rule, body: eq.Body, inputs: Sequence[Any]) -> list[_Value]:
    def wrapped(values: Sequence[Any]) -> list[_Value]:
        return [value if isinstance(value, _Value) else _Value(value, is_weight=True) for value in values]

    return wrapped(eq.run(body, inputs, lambda eqn, operands: _equation(rule, eqn, wrapped(operands))))


def _equation(rule: _Rule, eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
    if (results := rule(eqn, operands)) is not None:
        return results
    has_parts = any(operand.parts is not None for operand in operands)
    if not eqn.effects and (has_parts or any(map(_assembles, tracing.walk_within(eqn)))):
        match eq.meaning(eqn):
            case eq.Call() | eq.Remat() as call:
                return eq.run_within(call, operands, partial(_run, rule))
            case eq.Scan() as scan:
                return _scan(rule, scan, operands)
    return [_Value(result, is_weight=_is_weight(eqn, operands)) for result in eq.bind(eqn, _arrays(operands))]


def _assembles(eqn: core.JaxprEqn) -> bool:
    return is_low_rank(eqn) or _joins(eqn)


def _joins(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "concatenate" and eqn.params["dimension"] == 0 and len(eqn.invars) <= _MAX_RANGES


def joins_layers(jaxpr: core.Jaxpr) -> bool:
    return any(map(_joins, tracing.walk(jaxpr)))


def _is_weight(eqn: core.JaxprEqn, operands: list[_Value]) -> bool:
    name, arrays = eqn.primitive.name, [operand for operand in operands if jnp.ndim(operand.array)]
    is_scaled = name in ("mul", "div") and len(arrays) == 1
    keeps = is_scaled or name in _KEEPS_A_WEIGHT or isinstance(eq.meaning(eqn), eq.Rearrange)
    return keeps and all(operand.is_weight for operand in arrays)


def _scan(rule: _Rule, scan: eq.Scan, operands: list[_Value]) -> list[_Value]:
    first_sliced = scan.constants + scan.carried

    def sliceable(value: _Value) -> _Value:
        has_layers = isinstance(value.parts, _LowRank) and value.parts.left.ndim > 2
        return value if has_layers else dataclasses.replace(value, parts=None)

    def iteration(inputs: list[Any]) -> list[Any]:
        carry = map(_Value, inputs[scan.constants : first_sliced])
        return _arrays(_run(rule, scan.body, [*inputs[: scan.constants], *carry, *inputs[first_sliced:]]))

    carried, sliced = _arrays(operands[scan.constants : first_sliced]), map(sliceable, operands[first_sliced:])
    return list(map(_Value, eq.run_scan(scan, [*operands[: scan.constants], *carried, *sliced], iteration)))


# Low rank.


def is_low_rank(eqn: core.JaxprEqn) -> bool:
    """Whether it is a matmul, perhaps batched over layers, whose result is at least twice the size of both operands."""
    if eqn.primitive.name != "dot_general" or not all(map(eq.is_ordinary_float, (*eqn.invars, *eqn.outvars))):
        return False
    (contracted, _), (layers, _) = eqn.params["dimension_numbers"]
    left, right, result = (math.prod(eq.shape_of(atom)) for atom in (*eqn.invars, *eqn.outvars))
    return len(contracted) == 1 and len(layers) <= 1 and 0 < 2 * (left + right) <= result


def _low_rank(eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value] | None:
    positions = [i for i, operand in enumerate(operands) if operand.parts is not None]
    if len(positions) == 1 and isinstance(matmul := eq.meaning(eqn), eq.Matmul):
        result = _matmul_with_parts(eqn, matmul, operands, positions[0])
        return None if result is None else [_Value(result)]
    if len(positions) == 1:
        parts = _parts_after(eqn, operands, positions[0])
    else:
        is_adapter = not positions and is_low_rank(eqn) and all(operand.is_weight for operand in operands)
        parts = _factors(eqn, *_arrays(operands)) if is_adapter else None
    return None if parts is None else [_Value(eq.bind(eqn, _arrays(operands))[0], parts)]


def _factors(eqn: core.JaxprEqn, *operands: jax.Array) -> _LowRank | None:
    if eq.unknown_parameter(eqn, "dimension_numbers precision preferred_element_type"):
        return None

    def as_rows(operand: jax.Array, contracted: Sequence[int], layers: Sequence[int]) -> jax.Array:
        permuted = jnp.moveaxis(operand, [*layers, *contracted], [*range(len(layers)), -1])
        return lax.collapse(permuted, len(layers), permuted.ndim - 1).astype(eq.dtype_of(eqn.outvars[0]))

    left, right = map(as_rows, operands, *eqn.params["dimension_numbers"])
    return _LowRank(None, left, right.mT)


def _parts_after(eqn: core.JaxprEqn, operands: list[_Value], position: int) -> _LowRank | None:
    """What the result of an equation is made from, if one of its operands has parts."""
    name, parts, other = eqn.primitive.name, operands[position].parts, operands[position - 1].array
    if name in ("add", "sub", "mul", "div") and parts.base is None:
        if name in ("add", "sub") and jnp.shape(other) == eq.shape_of(eqn.invars[position]):
            if name == "add":
                return parts._replace(base=other)
            return _LowRank(other, parts.left, -parts.right) if position else parts._replace(base=-other)
        if not jnp.ndim(other) and (name == "mul" or (name == "div" and not position)):
            return parts._replace(right=parts.right * other if name == "mul" else parts.right / other)
    rearranged = eq.meaning(eqn)
    if not isinstance(rearranged, eq.Rearrange):
        return None
    before, after, layers = eq.shape_of(eqn.invars[0]), eq.shape_of(eqn.outvars[0]), parts.left.ndim - 2
    dtype, order = eq.dtype_of(eqn.outvars[0]), rearranged.permutation
    # A sum that is downcast and then upcast is quantised on purpose.
    if before[:layers] != after[:layers] or (parts.base is not None and dtype.itemsize > parts.left.dtype.itemsize):
        return None
    left, right = parts.left.astype(dtype), parts.right.astype(dtype)
    if order is not None and list(order) != sorted(order):
        cut = order[layers]
        is_swap = list(order) == [*range(layers), *range(cut, len(before)), *range(layers, cut)]
        if not is_swap or math.prod(before[layers:cut]) != left.shape[-2]:
            return None
        left, right = right.mT, left.mT
    return _LowRank(None if parts.base is None else eq.bind(eqn, [parts.base])[0], left, right)


def _matmul_with_parts(eqn: core.JaxprEqn, matmul: eq.Matmul, operands: list[_Value], position: int) -> Any:
    (base, left, right), other = operands[position].parts, operands[1 - position].array
    shape, dtype = eq.shape_of(eqn.invars[position]), eq.dtype_of(eqn.outvars[0])
    pairs = sorted(zip(matmul.contracted[position], matmul.contracted[1 - position]))
    own, others = [axis for axis, _ in pairs], [axis for _, axis in pairs]
    width = math.prod(shape[axis] for axis in own)
    if base is None or left.ndim > 2 or other.dtype != left.dtype:
        return None
    if own == list(range(len(shape) - len(own), len(shape))) and width == right.shape[1]:
        left, right = right.T, left.T
    elif own != list(range(len(own))) or width != len(left):
        return None
    rows = jnp.moveaxis(other, others, range(-len(others), 0))
    tokens, free = rows.shape[: rows.ndim - len(others)], [n for axis, n in enumerate(shape) if axis not in own]
    times = partial(jnp.matmul, precision=matmul.precision, preferred_element_type=dtype)
    change = times(times(rows.reshape(-1, width), left).astype(right.dtype), right).reshape(*tokens, *free)
    if position == 0:  # the left operand's free axes come first in the result
        change = jnp.moveaxis(change, range(len(tokens)), range(len(free), change.ndim))
    return eq.bind(eqn, [other, base] if position else [base, other])[0] + change


# Ranges of layers.


def _layer_ranges(eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value] | None:
    name = eqn.primitive.name
    if _joins(eqn) and all(operand.is_weight for operand in operands):
        return [_Value(eq.bind(eqn, _arrays(operands))[0], [part for part in _arrays(operands) if len(part)])]
    if all(operand.parts is None for operand in operands) or eqn.effects:
        return None
    match eq.meaning(eqn):
        case eq.Scan() as scan if any(operand.parts for operand in operands[scan.constants + scan.carried :]):
            return _scan_of_each_range(scan, operands)
        case eq.Rearrange(order) if name == "convert_element_type" or (name == "transpose" and order and not order[0]):
            (whole,), *parts = (eq.bind(eqn, [array]) for array in (operands[0].array, *operands[0].parts))
            return [_Value(whole, [part for (part,) in parts])]
    if name == "slice" and not any(stride > 1 for stride in eqn.params["strides"] or ()):
        starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
        if (rows := _rows(operands[0].parts, starts[0], limits[0])) is not None:
            return [_Value(lax.slice(rows, (0, *starts[1:]), (len(rows), *limits[1:])))]
    return None


def _bounds(parts: Sequence[jax.Array]) -> list[int]:
    return list(itertools.accumulate(map(len, parts), initial=0))


def _rows(parts: Sequence[jax.Array], start: int, stop: int) -> jax.Array | None:
    """If they lie within one part."""
    for part, first in zip(parts, _bounds(parts)):
        if first <= start and stop <= first + len(part):
            return part[start - first : stop - first]
    return None


def _scan_of_each_range(scan: eq.Scan, operands: list[_Value]) -> list[_Value]:
    first_sliced = scan.constants + scan.carried
    constants, carry = _arrays(operands[: scan.constants]), _arrays(operands[scan.constants : first_sliced])
    bounds = sorted({bound for operand in operands[first_sliced:] for bound in _bounds(operand.parts or ())})
    ranges = list(itertools.pairwise(bounds))
    pieces: list[Any] = [
        [_rows(operand.parts, *span) for span in ranges]
        if operand.parts
        else lax.split(operand.array, [stop - start for start, stop in ranges])
        for operand in operands[first_sliced:]
    ]
    stacked = {}
    for number, (start, stop) in list(enumerate(ranges))[:: -1 if scan.options["reverse"] else 1]:
        own = [each[number] for each in pieces]
        if stop - start == 1:  # a scan would give this layer's input a tangent and a cotangent, needed or not
            outputs = eq.run(scan.body, [*constants, *carry, *(lax.squeeze(piece, [0]) for piece in own)])
            outputs[scan.carried :] = [lax.expand_dims(output, [0]) for output in outputs[scan.carried :]]
        else:
            outputs = eq.run_scan(
                scan._replace(length=stop - start), [*constants, *carry, *own], partial(eq.run, scan.body)
            )
        carry, stacked[number] = outputs[: scan.carried], outputs[scan.carried :]
    joined = [lax.concatenate(parts, 0) for parts in zip(*(stacked[number] for number in range(len(ranges))))]
    return [_Value(array) for array in (*carry, *joined)]
