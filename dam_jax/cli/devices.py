"""Tells the user which devices a command works on, and whether the machine has a GPU that JAX cannot see."""

import functools
import logging
import os
import shutil
import subprocess
from pathlib import Path

import jax

from dam_jax.training import machine

_log = logging.getLogger(__name__)


@functools.cache
def announce() -> None:
    """Logs the devices, once in each process."""
    _log.info("devices: %s", machine.describe())
    if jax.default_backend() == "cpu" and _has_gpu():
        hidden = [name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ]
        advice = "".join(f"check {name}, or " for name in hidden) + "install dam-jax with its cuda12 or cuda13 extra"
        _log.warning("warning: this machine has a GPU, but JAX cannot see it; %s", advice)


def _has_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    try:  # under WSL there are no such files
        tool = shutil.which("nvidia-smi")
        return tool is not None and subprocess.run([tool, "-L"], capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False
