"""The devices of a run, and process-wide settings that make them fast."""

import ctypes
import functools
import mmap
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from dam_jax import meta

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_THREADS_FOR_COLLECTIVES = 32
_STATM = Path("/proc/self/statm")  # its second number is the resident pages


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks. Call it before the first computation; it affects the whole process.

    XLA allocates a CPU step's scratch buffers on every call. By default glibc serves them with a fresh mmap, and the
    kernel then spends seconds of every step on page faults.
    """
    if _has_glibc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # only the main arena can hold blocks above 64 MB
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory_if_short() -> None:
    """Returns glibc's free blocks to the system once the process holds half of `host_memory`.

    Under `keep_freed_memory`, steps of different shapes fragment the heap, and each gap is as large as a step's scratch
    buffers. With a large model the gaps would exhaust the memory.
    """
    if _has_glibc() and int(_STATM.read_text().split()[1]) * mmap.PAGESIZE > host_memory() / 2:
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def spare_cpu_threads() -> None:
    """Enlarges XLA's thread pool, for weights sharded over CPU devices. Call it before the first computation.

    By default the pool has one thread per core or device, and a collective blocks its thread. If the collectives inside
    a loop overlap with those after it, every thread can block, and the process deadlocks.
    """
    os.environ.setdefault("PJRT_NPROC", str(max(_THREADS_FOR_COLLECTIVES, os.cpu_count() or 1)))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dam-jax"


def cache_compilations() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless JAX_COMPILATION_CACHE_DIR names another.

    With several processes only the first writes the cache, so it stays off unless the user names a shared folder.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with XLA's memory-optimised CPU scheduler. The default one starts all independent branches at once."""
    on_cpu = jax.default_backend() == "cpu"
    tuned = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if on_cpu else None
    return jax.jit(function, compiler_options=tuned, **options)


def mesh() -> Mesh | None:
    """A mesh of all devices, or None if there is one.

    Its axis is Explicit, so `meta` can see how weights are sharded.
    """
    return Mesh(np.array(jax.devices()), ("tasks",), (AxisType.Explicit,)) if jax.device_count() > 1 else None


def device_memory() -> int:
    """The bytes that JAX may use on one device."""
    return meta.current_target().memory


def host_memory() -> float:
    return meta.current_target().host_memory


def describe() -> str:
    count = jax.device_count()
    return jax.devices()[0].device_kind + (f" x {count}" if count > 1 else "")
