"""Stochastic rounding with a fixed dither, so that a small weight update survives a low-precision matmul.

Most pretrained weights are exactly representable in bfloat16. Rounded to nearest, W − aG is then W again wherever the
update is under half a unit in the last place. Adding a pseudo-random fraction of a unit before truncating instead moves
a proportional share of the weights by a whole unit, which preserves the update on average (Gupta et al. 2015). A weight
that was not updated stays as it is.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MANTISSA_BITS = 23  # of float32
# 2³² divided by the plastic number and by its square. Their multiples form a 2-D low-discrepancy sequence.
_STRIDES = np.uint32(0xC13FA9A9), np.uint32(0x91E10DA5)


def dithered(weight: jax.Array, bits: int, start: jax.Array | None = None, platform: str | None = None) -> jax.Array:
    """A float32 array that rounds to `bits` of mantissa without bias. Its derivative is the identity.

    Args:
        weight: In float32.
        bits: The mantissa bits that the matmul keeps.
        start: The weight before the steps. If given, only the update is dithered, and `start` rounds as usual.
        platform: If given, the weight is unchanged on any other platform, such as a CPU that only plans for a GPU.
    """
    dropped: Any = np.uint32(2 ** (MANTISSA_BITS - bits) - 1)
    if platform:
        dropped = lax.platform_dependent(default=lambda: np.uint32(0), **{platform: lambda mask=dropped: mask})

    def truncated(x: jax.Array, dither: Any) -> jax.Array:
        return lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.uint32) + dither) & ~dropped, jnp.float32)

    sides = weight.shape[-2:]
    places = sum((lax.broadcasted_iota(jnp.uint32, sides, i) * _STRIDES[i] for i in range(len(sides))), np.uint32(0))
    dither = (places >> (32 - MANTISSA_BITS + bits)) & dropped
    value, start = lax.stop_gradient((weight, start))
    if start is not None:
        value -= start - truncated(start, np.uint32(0))
    return weight + jnp.where(jnp.isfinite(value), truncated(value, dither) - value, 0)


def downcast(weight: jax.Array, dtype: Any) -> jax.Array:
    """As `astype`, but dithered where float32 goes to 16 bits."""
    is_to_16_bits = weight.dtype == jnp.float32 and dtype in (jnp.bfloat16, jnp.float16)
    return (dithered(weight, jnp.finfo(dtype).nmant) if is_to_16_bits else weight).astype(dtype)
