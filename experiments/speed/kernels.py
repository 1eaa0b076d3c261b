"""Where one compiled step spends its time, by kernel."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_SHOWN = 8
_CONTAINERS = ("while", "call", "conditional")  # their time is that of the kernels inside


def profile(step: Callable[[], Any]) -> dict[str, dict[str, float]]:
    """The milliseconds and launches of the costliest kinds of kernel, and of "all". Threads are summed."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
        milliseconds: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        for plane in planes:
            for event in (event for line in plane.lines for event in line.events if _is_kernel(plane, line, event)):
                for kind in ("all", re.sub(r"[._\d]+$", "", event.name)[:60]):
                    milliseconds[kind] += event.duration_ns / 1e6
                    launches[kind] += 1
    return {kind: {"ms": round(ms, 2), "launches": launches[kind]} for kind, ms in milliseconds.most_common(1 + _SHOWN)}


def _is_kernel(plane: Any, line: Any, event: Any) -> bool:
    if jax.default_backend() != "cpu":
        return plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops"))
    return "hlo_op" in dict(event.stats) and not event.name.startswith(_CONTAINERS)
