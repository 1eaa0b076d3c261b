"""Coordination between the processes of a multi-host run. With a single process it costs nothing."""

import itertools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dam_jax.errors import InputError

_MAX_WAIT_MS = 7 * 24 * 3600 * 1000  # long, since a dead process is detected by its missing heartbeat
_barriers = itertools.count()


def is_writer() -> bool:
    """Of several processes, only the first writes the run folder. Orbax coordinates its own files."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    """A barrier at the coordinator. A barrier on the devices would hit the timeout of their collectives."""
    if jax.process_count() > 1:
        import orbax.checkpoint as ocp

        ocp.multihost.get_barrier_sync_fn()(key=f"dam {next(_barriers)} {name}", timeout_ms=_MAX_WAIT_MS)


def highest(*values: int) -> list[int]:
    """The maximum of each value over the processes, so that all of them make the same decision."""
    if jax.process_count() == 1:
        return list(values)
    wait_for_all("before comparing")
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def require_same(described: Mapping[str, Any]) -> None:
    """Stops every process if any differs in one of these JSON values."""
    sums = [zlib.crc32(json.dumps(value, sort_keys=True).encode()) >> 1 for value in described.values()]
    extremes = highest(*sums, *(-each for each in sums))
    for name, maximum, negated_minimum in zip(described, extremes, extremes[len(sums) :]):
        if maximum != -negated_minimum:
            raise InputError(f"the processes of this run differ in their {name}; give each the same command and files")


def on_the_writer(work: Callable[[], None], what: str) -> None:
    """Runs `work` in the first process. The others wait for it, and raise if it fails."""
    try:
        if is_writer():
            work()
    except Exception:
        highest(1)
        raise
    if highest(0)[0]:
        raise InputError(f"process 0 could not {what}; its own message says why")


def with_compile_barrier(step: Any) -> Callable[..., Any]:
    """Adds a barrier after each compilation, so that no collective times out while another process still compiles."""
    if jax.process_count() == 1:
        return step
    compiled: dict[Any, Any] = {}

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        types = structure, *((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
        if types not in compiled:
            compiled[types] = step.lower(*arguments).compile()
            wait_for_all("after compiling")
        return compiled[types](*arguments)

    return call


def highest_async(values: Callable[[], Sequence[int]]) -> Callable[[], list[int]]:
    """Starts `highest(*values())` asynchronously, and returns a function that waits for the result."""
    if jax.process_count() == 1:
        return lambda: list(values())
    devices = Mesh(np.array(jax.devices()), ("all",))
    rows = np.tile(np.array(values(), np.int32), (jax.local_device_count(), 1))
    spread = jax.make_array_from_process_local_data(NamedSharding(devices, PartitionSpec("all")), rows)
    result = jax.jit(_column_maxima, out_shardings=NamedSharding(devices, PartitionSpec()))(spread)
    return lambda: result.addressable_data(0).tolist()


def _column_maxima(rows: jax.Array) -> jax.Array:
    return rows.max(0)
