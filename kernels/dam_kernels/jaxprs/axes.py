"""Finds the axes along which an equation treats every slice alike, so that it can be run slice by slice.

A primitive that is not listed here is taken to have no such axis.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import core

from dam_kernels.jaxprs import equations as eq

# The position of one such axis in each operand and then each result. None marks an operand that all slices share.
Shared = tuple[int | None, ...]

ELEMENTWISE = frozenset(
    """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor
    call_boundary
    ge gt integer_pow is_finite le log log1p logistic lt max min mul name ne neg not or pow rem round rsqrt select_n
    shift_left shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)


def _shapes(eqn: core.JaxprEqn) -> list[tuple[int, ...]]:
    return [eq.shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)]


def _in_place(eqn: core.JaxprEqn, is_untouched: Callable[[int], bool] = lambda axis: True) -> Iterator[Shared]:
    """Axes that keep their position. Scalars and axes of length one are broadcast."""
    shapes = _shapes(eqn)
    for axis, size in enumerate(shapes[-1]):
        if is_untouched(axis):
            yield tuple(axis if shape and shape[axis] == size else None for shape in shapes)


def _whole(eqn: core.JaxprEqn) -> Iterator[Shared]:
    """For a slice, an update or a concatenation: the axes that have the same length in every array."""
    shapes = [shape for shape in _shapes(eqn) if shape]
    return _in_place(eqn, lambda axis: len({shape[axis] for shape in shapes}) == 1)


def _without(eqn: core.JaxprEqn, removed: Any) -> Iterator[Shared]:
    kept = [axis for axis in range(len(eq.shape_of(eqn.invars[0]))) if axis not in removed]
    return ((axis, *[after] * len(eqn.outvars)) for after, axis in enumerate(kept))


def _stack(eqn: core.JaxprEqn) -> Iterator[Shared]:
    for axis in range(len(eq.shape_of(eqn.invars[0]))):
        yield *[axis] * len(eqn.invars), axis + (axis >= eqn.params["axis"])


def _broadcast(eqn: core.JaxprEqn) -> Iterator[Shared]:
    before, after = _shapes(eqn)
    sources = {to: axis for axis, to in enumerate(eqn.params["broadcast_dimensions"]) if before[axis] == after[to]}
    return ((sources.get(axis), axis) for axis in range(len(after)))


def _reshape(eqn: core.JaxprEqn) -> Iterator[Shared]:
    before, after = _shapes(eqn)
    places = {(math.prod(after[:axis]), size): axis for axis, size in enumerate(after)}
    for axis, size in enumerate(before):
        if (math.prod(before[:axis]), size) in places:
            yield axis, places[math.prod(before[:axis]), size]


def _gather(eqn: core.JaxprEqn) -> Iterator[Shared]:
    numbers, shape = eqn.params["dimension_numbers"], eq.shape_of(eqn.invars[0])
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    for axis, after in zip((axis for axis in range(len(shape)) if axis not in dropped), numbers.offset_dims):
        if eqn.params["slice_sizes"][axis] == shape[axis]:
            yield axis, None, after


def _scatter(eqn: core.JaxprEqn) -> Iterator[Shared]:
    numbers, (shape, _, update, _) = eqn.params["dimension_numbers"], _shapes(eqn)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    for axis, own in zip((axis for axis in range(len(shape)) if axis not in dropped), numbers.update_window_dims):
        if update[own] == shape[axis]:
            yield axis, None, own, axis


def _batch(eqn: core.JaxprEqn) -> Iterator[Shared]:
    return ((left, right, axis) for axis, (left, right) in enumerate(zip(*eqn.params["dimension_numbers"][1])))


def _stacked(eqn: core.JaxprEqn) -> Iterator[Shared]:
    return ((axis,) * 3 for axis in range(eqn.params["stacked"]))


# Each rule, with the parameters that it understands.
_RULES: dict[str, tuple[Callable[[core.JaxprEqn], Iterator[Shared]], str]] = {
    **dict.fromkeys(ELEMENTWISE, (_in_place, "new_dtype weak_type y name rounding_method accuracy")),
    "bitcast_convert_type": (lambda eqn: _in_place(eqn) if len(set(_shapes(eqn))) == 1 else iter(()), "new_dtype"),
    "transpose": (lambda eqn: ((axis, to) for to, axis in enumerate(eqn.params["permutation"])), "permutation"),
    "broadcast_in_dim": (_broadcast, "shape broadcast_dimensions"),
    "reshape": (_reshape, "new_sizes"),
    "squeeze": (lambda eqn: _without(eqn, eqn.params["dimensions"]), "dimensions"),
    "reduce_sum": (lambda eqn: _without(eqn, eqn.params["axes"]), "axes"),
    "unstack": (lambda eqn: _without(eqn, [eqn.params["axis"]]), "axis"),
    "stack": (_stack, "axis"),
    "concatenate": (lambda eqn: (s for s in _whole(eqn) if s[-1] != eqn.params["dimension"]), "dimension"),
    "split": (lambda eqn: (s for s in _whole(eqn) if s[-1] != eqn.params["axis"]), "axis sizes"),
    "pad": (lambda eqn: _in_place(eqn, lambda axis: not any(eqn.params["padding_config"][axis])), "padding_config"),
    "slice": (_whole, "start_indices limit_indices strides"),
    "dynamic_slice": (_whole, "slice_sizes"),
    "dynamic_update_slice": (_whole, ""),
    "gather": (_gather, "dimension_numbers slice_sizes mode fill_value unique_indices indices_are_sorted"),
    **dict.fromkeys(
        ("scatter", "scatter-add"),
        (_scatter, "dimension_numbers mode unique_indices indices_are_sorted update_jaxpr update_consts"),
    ),
    "dot_general": (_batch, "dimension_numbers precision preferred_element_type"),
    **dict.fromkeys(("shared_product", "shared_gradient"), (_stacked, "axis stacked precision dtype")),
}
# The parameter that states a shape: of the result, or for these last two of a slice of the first operand.
_SHAPES = {"broadcast_in_dim": ("shape", -1), "reshape": ("new_sizes", -1), "slice": ("limit_indices", -1)}
_SHAPES |= {"dynamic_slice": ("slice_sizes", 0), "gather": ("slice_sizes", 0)}


def shared_axes(eqn: core.JaxprEqn) -> list[Shared]:
    rule, understood = _RULES.get(eqn.primitive.name, (None, ""))
    return [] if rule is None or eqn.effects or eq.unknown_parameter(eqn, understood) else list(rule(eqn))


def on_one_slice(eqn: core.JaxprEqn, shared: Shared) -> core.JaxprEqn:
    """The equation for operands whose shared axis has length one. Only its primitive and parameters are updated."""
    if eqn.primitive.name not in _SHAPES:
        return eqn
    name, position = _SHAPES[eqn.primitive.name]
    shape = tuple(1 if axis == shared[position] else size for axis, size in enumerate(eqn.params[name]))
    return eqn.replace(params=eqn.params | {name: shape})
