"""One use of a factored weight: its operands as rows of tokens, its correction, and the update that it yields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels import equations as eq
from dam_kernels.factored import updates, views
from dam_kernels.factored.analysis import Use
from dam_kernels.factored.updates import Update
from dam_kernels.shared_product import shared_product


class Seen(NamedTuple):
    """What a use fed to the weight: X."""

    rows: jax.Array  # [tokens, width], or [tokens, 1] of clamped indices
    in_range: jax.Array | None = None  # [tokens, 1], for a look-up


def seen(use: Use, other_operand: jax.Array, weight_dtype: Any) -> Seen:
    width = views.size(use.inward)
    if isinstance(use.meaning, eq.Lookup):
        indices = jnp.asarray(other_operand).astype(int).reshape(use.tokens, 1)
        clamped = jnp.clip(indices, 0, width - 1)
        return Seen(clamped, clamped == indices)
    contracted = use.meaning.contracted[1 - use.operand]
    rows = jnp.moveaxis(other_operand, contracted, range(-len(contracted), 0)).reshape(use.tokens, width)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        rows = rows.astype(weight_dtype)
    return Seen(views.to_canonical(rows, use.inward))


def product(use: Use, meaning: eq.Product, fed: Seen, weight: jax.Array) -> jax.Array:
    """X times the shared weight, as `[tokens, width]`."""
    contracted = list(meaning.contracted[use.operand])
    free = [axis for axis in range(weight.ndim) if axis not in contracted]
    inward, outward = views.size(use.inward), views.size(use.outward)
    # Contract whichever end the axes already lie at, so that the usual layouts copy no weight.
    axis = int(free + contracted == sorted(free + contracted))
    order, shape = (free + contracted, (outward, inward)) if axis else (contracted + free, (inward, outward))
    rows = views.from_canonical(fed.rows, use.inward)
    result = shared_product(rows, weight.transpose(order).reshape(shape), axis, meaning.precision, use.output.dtype)
    return views.to_canonical(result, use.outward)


def as_rows(use: Use, output: jax.Array, weight_ndim: int) -> jax.Array:
    """The equation's own result as `[tokens, width]`."""
    tokens_first = output.transpose(_tokens_first(use, weight_ndim))
    return views.to_canonical(tokens_first.reshape(use.tokens, views.size(use.outward)), use.outward)


def as_output(use: Use, rows: jax.Array, weight_ndim: int) -> jax.Array:
    """Undoes `as_rows`."""
    order = _tokens_first(use, weight_ndim)
    tokens_first = views.from_canonical(rows, use.outward).reshape([use.output.shape[axis] for axis in order])
    return tokens_first.transpose([order.index(axis) for axis in range(len(order))])


def _tokens_first(use: Use, weight_ndim: int) -> list[int]:
    """The output's axes, with those that came from the weight moved to the end."""
    ndim = use.output.ndim
    if isinstance(use.meaning, eq.Lookup):
        weight_axes = list(use.meaning.slice_axes)
    else:
        count = weight_ndim - len(use.meaning.contracted[use.operand])
        weight_axes = list(range(count) if use.operand == 0 else range(ndim - count, ndim))
    return [axis for axis in range(ndim) if axis not in weight_axes] + weight_axes


def corrected(
    use: Use, fed: Seen, rows: jax.Array, steps: Sequence[Update], rate: Any, reader: Any, weight_dtype: Any
) -> jax.Array:
    """This use's result `rows`, after the steps that loss number `reader` sees; with None, after all."""
    accumulator = jnp.float64 if jnp.float64 in (weight_dtype, use.output.dtype) else jnp.float32
    is_product = isinstance(use.meaning, eq.Product)
    arithmetic = updates.Arithmetic(
        # bfloat16 has float32's range; the other narrow types would flush a small step to zero.
        operands=jnp.bfloat16 if weight_dtype == jnp.bfloat16 else accumulator,
        accumulator=accumulator,
        # A look-up is exact, so the product that stands in for it must not round to TF32 or bfloat16.
        precision=use.meaning.precision if isinstance(use.meaning, eq.Product) else lax.Precision.HIGHEST,
    )
    total = rows.astype(accumulator) if is_product else jnp.zeros(rows.shape, accumulator)
    for step in steps:
        rates = jnp.asarray(rate, accumulator)
        if reader is not None:
            rates = jnp.where(step.first_reader.ravel() <= reader, rates, 0)
        total = updates.subtract(total, fed.rows, step.transposed() if use.flipped else step, rates, arithmetic)
    if not is_product:
        total = rows.astype(accumulator) + _outside_range(use, fed, total, undefined=lax.stop_gradient(total))
    return total.astype(rows.dtype)


def update(use: Use, fed: Seen, cotangents: jax.Array, first_readers: Sequence[int]) -> Update:
    """This use's share of the weight's gradient.

    `fed` and `cotangents` have a leading axis per enclosing scan, and then one for the losses that ran stacked,
    each with its entry in `first_readers`.
    """
    if isinstance(use.meaning, eq.Lookup):
        cotangents = _outside_range(use, fed, cotangents, undefined=cotangents - lax.stop_gradient(cotangents))
    layers = [depth for depth, (_, slices) in enumerate(use.scans) if slices]

    def iterations_into_blocks(factor: jax.Array) -> jax.Array:
        factor = jnp.moveaxis(factor, layers, range(len(layers)))
        return lax.collapse(factor, len(layers), -2)

    readers = jnp.broadcast_to(jnp.array(first_readers, jnp.int32)[:, None, None], (*cotangents.shape[:-1], 1))
    step = Update(*map(iterations_into_blocks, (fed.rows, cotangents, readers)))
    return step.transposed() if use.flipped else step


def _outside_range(use: Use, fed: Seen, rows: jax.Array, undefined: jax.Array) -> jax.Array:
    """Treats the rows of out-of-range indices as the look-up's mode does.

    Plain `W[ids]` clamps when it reads and drops when it writes, and differentiation swaps the two. So there a
    row has a value without a derivative, or a derivative without a value: the caller passes which as `undefined`.
    """
    assert isinstance(use.meaning, eq.Lookup) and fed.in_range is not None
    if use.meaning.out_of_range == "clamp":
        return rows
    return jnp.where(fed.in_range, rows, 0 if use.meaning.out_of_range == "drop" else undefined)
