"""The devices and processes of a run, and the settings that make them fast."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks. Call it before the first computation; it affects the whole process.

    XLA allocates a CPU step's scratch space anew each time. By default that is a fresh mapping, and the kernel
    then spends seconds of every step handing out zeroed pages.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # only the main arena can hold blocks above 64 MB
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dam-jax"


def cache_compilations() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless JAX_COMPILATION_CACHE_DIR names another."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a whole step. XLA's default CPU schedule would start every independent branch at once."""
    on_cpu = jax.default_backend() == "cpu"
    tuned = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if on_cpu else None
    return jax.jit(function, compiler_options=tuned, **options)


def mesh() -> Mesh | None:
    """All devices of all processes along one axis; None if there is only one."""
    return Mesh(np.array(jax.devices()), ("tasks",)) if jax.device_count() > 1 else None


def replicate(tree: Any) -> Any:
    """Puts on every device what each process holds an equal copy of."""
    devices = mesh()
    if devices is None:
        return jax.device_put(tree, jax.devices()[0])
    everywhere = NamedSharding(devices, PartitionSpec())

    def place(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and leaf.sharding == everywhere:
            return leaf
        # Unlike device_put, this does not send the array between hosts to check that they agree.
        return jax.make_array_from_callback(np.shape(leaf), everywhere, lambda _: leaf)

    return jax.tree.map(place, tree)


def is_writer() -> bool:
    """Of several processes, only the first writes the run folder. Orbax coordinates its own files."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def highest(*values: int) -> list[int]:
    """Of each value over the processes, so that all decide alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def vote(values: Callable[[], Sequence[int]]) -> Callable[[], list[int]]:
    """Starts `highest(*values())` without waiting for the devices, and returns a function that gives its result."""
    devices = mesh()
    if devices is None or jax.process_count() == 1:
        return lambda: list(values())
    rows = np.tile(np.array(values(), np.int32), (jax.local_device_count(), 1))
    spread = jax.make_array_from_process_local_data(NamedSharding(devices, PartitionSpec("tasks")), rows)
    result = jax.jit(_column_maxima, out_shardings=NamedSharding(devices, PartitionSpec()))(spread)
    return lambda: result.addressable_data(0).tolist()


def _column_maxima(rows: jax.Array) -> jax.Array:
    return rows.max(0)


def describe() -> str:
    count = jax.device_count()
    return jax.devices()[0].device_kind + (f" x {count}" if count > 1 else "")


# What to call when work starts on the devices. The command line adds one; the library itself probes and prints nothing.
ANNOUNCERS: set[Callable[[], None]] = set()


def announce() -> None:
    """Work calls this once its input has been checked, so that a mistake still gets a single line."""
    for announcer in ANNOUNCERS:
        announcer()
