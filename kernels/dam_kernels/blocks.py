"""Runs a function block by block, so that no derivative up to the second keeps more than one block's arrays."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def check_size(block: int) -> None:
    if not isinstance(block, int) or block < 1:
        raise ValueError(f"block must be a whole number, 1 or more; got {block!r}")


def map_blocks(function: Callable[[Any], jax.Array], blocks: Any) -> jax.Array:
    """As `lax.map`. Each backward pass uses up one checkpoint, and the loop itself keeps XLA from undoing them."""
    is_alone = len(jax.tree.leaves(blocks)[0]) == 1  # XLA would dissolve that loop
    rematerialised = jax.checkpoint(jax.checkpoint(function, prevent_cse=is_alone), prevent_cse=is_alone)
    return lax.map(rematerialised, blocks)
