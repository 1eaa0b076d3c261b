"""One use of a factored weight: its operands as rows of tokens, its correction, and the update that it yields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.shared_product import shared_product
from dam_kernels.low_rank import updates, views
from dam_kernels.low_rank.analysis import Use
from dam_kernels.low_rank.updates import Coefficients, Update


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


def matmul(use: Use, meaning: eq.Matmul, fed: Seen, weight: jax.Array) -> jax.Array:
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
    use: Use, fed: Seen, rows: jax.Array, steps: Sequence[Update], coefficients: Coefficients, weight_dtype: Any
) -> jax.Array:
    """Adds the low-rank correction to `rows`, the result at the shared weight, giving the result after the steps."""
    accumulator = jnp.float64 if jnp.float64 in (weight_dtype, use.output.dtype) else jnp.float32
    arithmetic = updates.Arithmetic(
        # bfloat16 has float32's range, whereas float16 would flush a small update to zero.
        operands=jnp.bfloat16 if weight_dtype == jnp.bfloat16 else accumulator,
        accumulator=accumulator,
        # A look-up is exact, so the matmul that stands in for it must not round to TF32 or bfloat16.
        precision=use.meaning.precision if isinstance(use.meaning, eq.Matmul) else lax.Precision.HIGHEST,
    )

    def with_steps(total: jax.Array) -> jax.Array:
        for step in steps:
            oriented = step.transposed() if use.flipped else step
            total = updates.add(total, fed.rows, oriented, coefficients.terms, arithmetic)
        return total

    upcast = rows.astype(accumulator)
    scale = None if coefficients.scale is None else coefficients.scale.astype(accumulator)
    if isinstance(use.meaning, eq.Matmul):
        total = with_steps(upcast if scale is None else scale * upcast)
        has_rank_one = any(step.left.shape[-3:-1] == (1, 1) for step in steps)
        return (_computed_once(total) if has_rank_one or scale is not None else total).astype(rows.dtype)
    assert fed.in_range is not None
    looked_up = (
        jnp.where(fed.in_range, upcast, 0) if use.meaning.out_of_range == "drop" else upcast
    )  # not the fill value
    change = with_steps(jnp.zeros_like(upcast) if scale is None else (scale - 1) * looked_up)
    return (upcast + _as_read(use.meaning, fed.in_range, change)).astype(rows.dtype)


def _computed_once(total: jax.Array) -> jax.Array:
    """Keeps XLA from duplicating a cheap a·b + c in each consumer, where the copies might round differently.

    The derivative of a maximum would then find no element equal to it, and be NaN. XLA never duplicates a division, and
    removes this one after fusion.
    """
    return total / lax.optimization_barrier(jnp.ones((), total.dtype))


def update(use: Use, fed: Seen, cotangents: jax.Array, terms: Sequence[int]) -> Update:
    """This use's share of the weight's gradient.

    `fed` and `cotangents` have a leading axis per enclosing scan, and then one for the losses that ran stacked,
    each with its entry in `terms`.
    """
    if isinstance(use.meaning, eq.Lookup):
        assert fed.in_range is not None
        cotangents = _as_written(use.meaning, fed.in_range, cotangents)
    layers = [depth for depth, (_, slices) in enumerate(use.scans) if slices]

    def iterations_into_blocks(factor: jax.Array) -> jax.Array:
        factor = jnp.moveaxis(factor, layers, range(len(layers)))
        return lax.collapse(factor, len(layers), -2)

    term = jnp.broadcast_to(jnp.array(terms, jnp.int32)[:, None, None], (*cotangents.shape[:-1], 1))
    step = Update(*map(iterations_into_blocks, (fed.rows, cotangents, term)))
    return step.transposed() if use.flipped else step


# Out of bounds, plain `W[ids]` clamps on a read and drops on a write, and reverse mode swaps the two. To match that in
# every mode, each row goes through its own one-row table, at an index that is out of bounds if the original was.


def _as_read(lookup: eq.Lookup, in_range: jax.Array, rows: jax.Array) -> jax.Array:
    if lookup.out_of_range != "unchecked":
        return rows if lookup.out_of_range == "clamp" else jnp.where(in_range, rows, 0)
    return rows[:, None].at[_own_tables(in_range)].get(mode="promise_in_bounds")


def _as_written(lookup: eq.Lookup, in_range: jax.Array, rows: jax.Array) -> jax.Array:
    if lookup.out_of_range != "unchecked":
        return _as_read(lookup, in_range, rows)
    flat = lax.collapse(rows, 0, -1)
    tables = jnp.zeros_like(flat)[:, None].at[_own_tables(in_range)].add(flat, mode="promise_in_bounds")
    return tables.reshape(rows.shape)


def _own_tables(in_range: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.arange(in_range.size, dtype=jnp.int32), 1 - in_range.ravel().astype(jnp.int32)
