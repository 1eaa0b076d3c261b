"""The device that `meta` plans for. It need not be present, since its figures come from its data sheet."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax

_LEVELS = {"high": 1, "tensorfloat32": 1, "highest": 2, "float32": 2}


class Target(NamedTuple):
    name: str
    platform: str  # "cpu", "gpu" or "tpu"
    memory: int  # the bytes that JAX may use
    bandwidth: float = 0  # of that memory, in bytes/s
    peaks: tuple[float, ...] = ()  # float32 matmul FLOP/s, at the precisions default, high and highest
    bits: tuple[int, ...] = (23, 23, 23)  # operand mantissa bits at those precisions; 23 means effectively all

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def host_memory(self) -> float:
        """The bytes of host memory that may be used on this machine, whatever the target."""
        return host_memory() or math.inf

    @property
    def backend(self) -> str:
        """As `lax.platform_dependent` names it."""
        return "cuda" if self.platform == "gpu" else self.platform

    def mantissa_bits(self, precision: Any) -> int:
        return self.bits[level(precision)]

    @property
    def pass_bytes(self) -> int:
        """The temporary memory for one microbatch of tasks. The rest is for weights, gradients and optimiser state."""
        return self.memory // 3


def level(precision: Any) -> int:
    """The index in `Target.peaks` of a precision, in any form that JAX accepts. For a pair, the lower one counts."""
    if isinstance(precision, tuple):
        return min(map(level, precision))
    return _LEVELS.get(str(getattr(precision, "name", precision)).lower(), 0)


def _gpu(name: str, gib: int, bandwidth: float, tf32: float | None, float32: float) -> Target:
    """By default JAX takes three quarters of a GPU's memory. TF32 came with Ampere."""
    fastest, bits = (tf32, 10) if tf32 else (float32, 23)
    return Target(name, "gpu", gib * 2**30 * 3 // 4, bandwidth, (fastest, fastest, float32), (bits, bits, 23))


def _tpu(name: str, gib: int, bandwidth: float, bfloat16: float) -> Target:
    """A TPU multiplies float32 in one, three or six passes of bfloat16."""
    return Target(name, "tpu", gib * 2**30, bandwidth, (bfloat16, bfloat16 / 3, bfloat16 / 6), (7, 23, 23))


# The GPU figures are NVIDIA's, for SXM boards and without sparsity. The TPU figures are from JAX's own table of chips.
# The named target "cpu" stands for a machine with 16 GiB.
TARGETS = {
    each.name: each
    for each in (
        Target("cpu", "cpu", 12 * 2**30),
        _gpu("t4", 16, 0.32e12, None, 8.1e12),
        _gpu("v100", 16, 0.9e12, None, 15.7e12),
        _gpu("l4", 24, 0.3e12, 60e12, 30.3e12),
        _gpu("rtx-4090", 24, 1.008e12, 82.6e12, 82.6e12),
        _gpu("a100", 80, 2.039e12, 156e12, 19.5e12),
        _gpu("a100-40gb", 40, 1.555e12, 156e12, 19.5e12),
        _gpu("h100", 80, 3.35e12, 495e12, 67e12),
        _gpu("h200", 140, 4.8e12, 495e12, 67e12),
        _gpu("b200", 180, 8e12, 1100e12, 75e12),
        _tpu("tpu-v4", 32, 1.23e12, 275e12),
        _tpu("tpu-v5e", 16, 0.82e12, 197e12),
        _tpu("tpu-v5p", 95, 2.46e12, 459e12),
        _tpu("tpu-v6e", 32, 1.64e12, 920e12),
    )
}
# Substrings of `device_kind`, and their targets. The first match wins.
_KINDS = {
    **{"H200": "h200", "H100": "h100", "A100-SXM4-40GB": "a100-40gb", "A100": "a100"},
    **{"B200": "b200", "Tesla T4": "t4", "V100": "v100", "NVIDIA L4": "l4", "RTX 4090": "rtx-4090"},
    **{"TPU v4": "tpu-v4", "TPU v5 lite": "tpu-v5e", "TPU v5e": "tpu-v5e", "TPU v5": "tpu-v5p", "TPU v6": "tpu-v6e"},
}
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"

# This is part of `jit`'s cache key, so a function that was traced for another target is traced again.
chosen = jax.make_user_context(default_value=None)


def target(name: str) -> contextlib.AbstractContextManager[None]:
    """Plans everything traced in the block for this device: its cost model, microbatch size, budget and unrolling.

    The device need not be present, and nothing is placed on it. Every target gives the same gradient on any device.

    >>> from dam_jax.meta import estimate, maml
    >>> w, x = jax.ShapeDtypeStruct((4096, 4096), "float32"), jax.ShapeDtypeStruct((64, 16, 4096), "float32")
    >>> task_loss = maml(lambda w, x, key: jnp.tanh(x @ w).sum(), inner_lr=0.1)
    >>> with target("h100"):
    ...     estimate(task_loss, w, x, x, jax.random.key(0))["auto"]["tasks_per_pass"]
    64

    Args:
        name: "cpu", "t4", "v100", "l4", "rtx-4090", "a100", "a100-40gb", "h100", "h200", "b200", "tpu-v4",
            "tpu-v5e", "tpu-v5p" or "tpu-v6e". Outside any such block, the target is the first local device.

    Returns:
        A context manager.
    """
    if name not in TARGETS:
        raise ValueError(f"the target must be one of {', '.join(TARGETS)}; got {name!r}")
    return chosen(TARGETS[name])


def current_target() -> Target:
    """The device that `meta` plans for: that of the enclosing `target` block, or else the first local one.

    >>> with target("h100"):
    ...     current_target().platform
    'gpu'

    Returns:
        A record with the device's `name`, its `platform`, and the bytes of `memory` that JAX may use on it.
    """
    if chosen.value is not None:
        return chosen.value
    device = jax.local_devices()[0]
    memory = host_memory() if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")
    return describe(device.platform, device.device_kind, memory, getattr(device, "compute_capability", ""))


@functools.cache
def host_memory() -> int | None:
    """Three quarters of the machine's memory or of its container's limit, the fraction that JAX takes of a GPU's."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
            limits.append(int(Path(path).read_bytes()))
    return round(min(limits) / 2**28) * 2**28 * 3 // 4  # identical machines differ by a few pages


def describe(platform: str, kind: str, memory: int | None, capability: str = "") -> Target:
    """The target for a local device. An unknown one keeps its name and memory, and takes a similar device's speeds."""
    if platform == "cpu":
        return TARGETS["cpu"]._replace(memory=memory or TARGETS["cpu"].memory)
    name = next((name for sign, name in _KINDS.items() if re.search(rf"{sign}(?!\d)", kind)), None)
    nearest = "t4" if re.match(r"[5-7]\.", capability) else "rtx-4090" if "RTX" in kind else "a100"
    sheet = TARGETS[name or ("tpu-v5e" if platform == "tpu" else nearest)]
    return sheet._replace(name=name or kind, memory=memory or sheet.memory)
