"""Shards weights over one axis of a mesh."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def of(shape: tuple[int, ...], mesh: Mesh, axis: str | None) -> NamedSharding:
    """Shards a matrix, or each one in a stack, along its longest dimension that the mesh axis divides."""
    if axis is None or len(shape) < 2:
        return NamedSharding(mesh, PartitionSpec())
    dimensions = [
        dimension for dimension in (len(shape) - 2, len(shape) - 1) if shape[dimension] % mesh.shape[axis] == 0
    ]
    sharded = max(dimensions, key=shape.__getitem__, default=None)
    return NamedSharding(
        mesh, PartitionSpec(*(axis if dimension == sharded else None for dimension in range(len(shape))))
    )


def put(leaf: Any, wanted: NamedSharding) -> jax.Array:
    """Places a value of which every process has an identical copy. Unlike device_put, it skips the cross-host check."""
    return jax.make_array_from_callback(np.shape(leaf), wanted, lambda part: leaf[part] if any(wanted.spec) else leaf)


def fetch(leaf: Any) -> np.ndarray:
    """Gathers the whole array on this host. If other hosts hold shards of it, they must all make this call."""
    is_here = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
    return np.asarray(leaf if is_here else multihost_utils.process_allgather(leaf, tiled=True))
