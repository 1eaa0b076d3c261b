"""Maps a function over blocks, so that first and second derivatives keep only one block's intermediates."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def check_size(block: int) -> None:
    if not isinstance(block, int) or block < 1:
        raise ValueError(f"block must be an integer, 1 or more; got {block!r}")


def map_blocks(function: Callable[[Any], jax.Array], blocks: Any) -> jax.Array:
    """As `lax.map`, under two checkpoints, since each backward pass consumes one.

    The loop already keeps XLA from merging a rematerialised value with the original, so `prevent_cse` is rarely needed.
    """
    is_alone = len(jax.tree.leaves(blocks)[0]) == 1  # XLA removes a loop of one iteration
    rematerialised = jax.checkpoint(jax.checkpoint(function, prevent_cse=is_alone), prevent_cse=is_alone)
    return lax.map(rematerialised, blocks)
