"""Copies arrays between the devices and the host, including random keys and sharded weights."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.models.weights import sharding


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_numpy(leaf: Any) -> np.ndarray:
    return sharding.fetch(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def to_host(leaf: Any) -> np.ndarray:
    """Returns a copy. On a CPU, a view would keep the device's buffer alive."""
    return np.array(_as_numpy(leaf))


def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """The abstract type, with a sharding only if the array is committed to its devices."""
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=leaf.sharding if getattr(leaf, "committed", 0) else None
    )


def to_device(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    return all_to_device([array], [like])[0]


def all_to_host(leaves: Sequence[Any]) -> list[np.ndarray]:
    """Starts all the transfers first, so that on an accelerator they overlap."""
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
            leaf.copy_to_host_async()
    return list(map(to_host, leaves))


def all_to_device(arrays: Sequence[np.ndarray], types: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    """`types` may be longer than `arrays`; the extra entries are ignored."""

    def typed(array: np.ndarray, like: jax.ShapeDtypeStruct) -> Any:
        if _is_key(like):
            return jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
        # NumPy loads bfloat16 from a file as raw bytes.
        viewed = array.view(like.dtype) if array.dtype.kind == "V" else array
        return (
            viewed
            if like.sharding is None or like.sharding.is_fully_addressable
            else sharding.put(viewed, like.sharding)
        )

    return jax.device_put(list(map(typed, arrays, types)), [like.sharding for like in types[: len(arrays)]])


def restored_like(tree: Any, arrays: Sequence[np.ndarray]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, all_to_device(arrays, list(map(type_of, leaves))))


def stacked_zeros(count: int, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Zeros of the type `like`, with a new unsharded leading axis of size `count`."""
    placed = like.sharding
    if isinstance(placed, jax.NamedSharding):
        placed = placed.update(spec=jax.P(None, *placed.spec))
    return jnp.zeros((count, *like.shape), like.dtype, device=placed)


def offload(tree: Any) -> Callable[[], Any]:
    """Moves this process's shards to the host and frees the device arrays. Returns a function that restores them."""

    def offload_leaf(leaf: Any) -> Callable[[], Any]:
        if not isinstance(leaf, jax.Array) or _is_key(leaf):
            return lambda: leaf
        like, distinct = type_of(leaf), {str(shard.index): shard.data for shard in leaf.addressable_shards}
        shards = {index: np.array(shard) for index, shard in distinct.items()}
        leaf.delete()
        if like.sharding is None:
            return lambda: to_device(next(iter(shards.values())), like)
        return lambda: jax.make_array_from_callback(like.shape, like.sharding, lambda index: shards[str(index)])

    restorers = jax.tree.map(offload_leaf, tree)
    return lambda: jax.tree.map(lambda restore: restore(), restorers)


def checksum(tree: Any, previous: int = 0) -> int:
    """The CRC-32 of the bytes of all leaves, continued from the checksum `previous`."""
    for leaf in jax.tree.leaves(tree):
        previous = zlib.crc32(_as_numpy(leaf).tobytes(), previous)
    return previous
