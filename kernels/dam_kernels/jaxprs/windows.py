"""Convolutions by im2col, and max pooling by slices.

Once each task has its own kernel, `vmap` makes a grouped convolution, which XLA runs very slowly on a CPU. im2col lays
each input patch out as a row. The kernel is then an ordinary matrix, which can also be factored.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.shared_product import shared_product

# An im2col matrix over this many times the size of the input and output is rematerialised in the backward pass.
_MAX_SAVED_IM2COL = 2


def convolve(meaning: eq.Convolution, images: jax.Array, kernel: jax.Array, dtype: Any) -> jax.Array:
    """As `lax.conv_general_dilated`."""
    image_axes, kernel_axes, output_axes = meaning.numbers
    images = images.transpose(image_axes[0], *image_axes[2:], image_axes[1])  # [batch, *space, channels]
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])  # [*window, group's channels, outputs]
    window = meaning.window

    def as_matmul(images: jax.Array, kernel: jax.Array) -> jax.Array:
        taps = _taps(images, window, fill=0)
        if meaning.groups > 1:
            return _grouped_matmul(taps, kernel, meaning, dtype)
        matrix = lax.collapse(kernel, 0, -1)
        with jax.named_scope(eq.IM2COL):
            return shared_product(jnp.concatenate(taps, -1), matrix, 0, meaning.precision, dtype)

    pixels = len(images) * math.prod(window.output)
    patches = pixels * math.prod(window.shape) * images.shape[-1]
    is_large = patches > _MAX_SAVED_IM2COL * (images.size + pixels * kernel.shape[-1])
    # Each derivative consumes one checkpoint, and a meta-gradient takes two.
    result = (jax.checkpoint(jax.checkpoint(as_matmul)) if is_large else as_matmul)(images, kernel)
    return jnp.moveaxis(result, range(result.ndim), (output_axes[0], *output_axes[2:], output_axes[1]))


def _grouped_matmul(taps: Sequence[jax.Array], kernel: jax.Array, meaning: eq.Convolution, dtype: Any) -> jax.Array:
    pixels, (inputs, outputs) = taps[0].shape[:-1], kernel.shape[-2:]
    grouped = [tap.reshape(*pixels, meaning.groups, inputs) for tap in taps]
    kernels = kernel.reshape(len(taps), inputs, meaning.groups, outputs // meaning.groups)
    if inputs == 1:  # depthwise: the contraction is too short for a matmul
        accumulator = jnp.promote_types(dtype, jnp.float32)
        result = functools.reduce(
            jnp.add, (tap.astype(accumulator) * own[0].astype(accumulator) for tap, own in zip(grouped, kernels))
        )
    else:
        patches, matrices = jnp.concatenate(grouped, -1), lax.collapse(kernels, 0, 2)
        result = jnp.einsum(
            "...gi,igo->...go", patches, matrices, precision=meaning.precision, preferred_element_type=dtype
        )
    return result.reshape(*pixels, outputs).astype(dtype)


def max_pool(meaning: eq.MaxPool, array: jax.Array) -> jax.Array:
    """As `lax.reduce_window` with `lax.max`, whose gradient goes to the first of equal values."""

    def larger(first: jax.Array, second: jax.Array) -> jax.Array:
        return lax.select((first >= second) | jnp.isnan(first), first, second)

    return functools.reduce(larger, _taps(array[None], meaning.window, fill=-jnp.inf))[0]


def _taps(array: jax.Array, window: eq.Window, fill: float) -> list[jax.Array]:
    """For each position in the window, in row-major order, its input at every output. Axis 0 has no window."""
    padding = [(0, 0, 0)] * array.ndim
    for i, (low, _) in enumerate(window.padding):
        # Exactly as far as the last window reaches, in whole strides.
        reach = window.output[i] + (window.shape[i] - 1) * window.dilation[i] // window.strides[i]
        dilated = (array.shape[i + 1] - 1) * window.input_dilation[i] + 1
        padding[i + 1] = low, reach * window.strides[i] - dilated - low, window.input_dilation[i] - 1
    taps = [lax.pad(array, jnp.array(fill, array.dtype), padding) if any(map(any, padding)) else array]
    for i in range(len(window.shape)):
        taps = [part for tap in taps for part in _along_axis(tap, i, window)]
    return taps


def _along_axis(array: jax.Array, i: int, window: eq.Window) -> list[jax.Array]:
    """The taps along one axis. It is first split by phase, since a strided slice's cotangent would be mostly zeros."""
    axis, stride, phases = i + 1, window.strides[i], [array]
    if stride > 1:
        by_phase = array.reshape(*array.shape[:axis], -1, stride, *array.shape[axis + 1 :])
        phases = [phase.squeeze(axis + 1) for phase in lax.split(by_phase, [1] * stride, axis + 1)]
    starts = [divmod(place * window.dilation[i], stride) for place in range(window.shape[i])]
    return [lax.slice_in_dim(phases[phase], start, start + window.output[i], axis=axis) for start, phase in starts]
