"""Keeps small dense updates from being rounded away by a cast in the loss, by tensor cores, or by 16-bit weights."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.meta.engine import targets
from dam_jax.meta.engine.fit import Fit
from dam_kernels import dithering, low_rank
from dam_kernels.jaxprs import equations


class Rounding(NamedTuple):
    """How the matmuls round one leaf. `seen` returns the leaf with stochastic rounding applied."""

    bits: int  # the mantissa bits that they keep
    platform: str | None  # set if the device does the rounding, and not a cast
    start: Any  # the leaf before any step, if it is known

    def seen(self, leaf: jax.Array) -> jax.Array:
        return leaf if leaf is self.start else dithering.dithered(leaf, self.bits, self.start, self.platform)


def roundings(fit: Fit, programs: list[low_rank.Program], stay_factored: Collection[int]) -> dict[int, Rounding]:
    """The float32 leaves that some matmul reads in low precision. Leaves that stay factored need no protection."""
    target, is_fresh = targets.current_target(), isinstance(fit.count, np.integer) and fit.count == 0
    found: dict[int, Rounding] = {}
    leaves = fit.shared
    for use in (use for program in programs for use in program.uses.values()):
        if not isinstance(use.meaning, equations.Matmul) or use.leaf in stay_factored:
            continue
        leaf, is_cast = leaves[use.leaf], use.dtype != jnp.float32
        bits = jnp.finfo(use.dtype).nmant if is_cast else target.mantissa_bits(use.meaning.precision)
        if leaf.dtype == jnp.float32 and bits < (
            found[use.leaf].bits if use.leaf in found else dithering.MANTISSA_BITS
        ):
            found[use.leaf] = Rounding(bits, None if is_cast else target.backend, leaf if is_fresh else None)
    return found


def low_precision_types(fit: Fit) -> dict[int, Any]:
    """The dtypes of the dense 16-bit leaves, for which the loop keeps master weights in float32."""
    dense = ((i, leaf) for i, leaf in enumerate(fit.weights) if i not in fit.bases)
    return {i: leaf.dtype for i, leaf in dense if leaf.dtype in (jnp.bfloat16, jnp.float16)}
