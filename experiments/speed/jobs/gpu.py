"""Checks the fast path's gradients on the device that JAX sees, before anything is timed there.

    python -m experiments.speed.jobs.gpu

The truth is plain `grad` of `grad` in float64. The weights are exact in bfloat16, the hard case for small steps.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dam_jax import meta
from experiments import common
from experiments.speed import decoder
from experiments.speed.jobs import workloads

SIZES, TASKS, TOKENS, RATE = decoder.Sizes(3, 128, 2, 256, 512), 2, 16, 1e-3
# Each way's method and precision, the largest error, and the least that it must keep of the steps' part.
CHECKS = {
    "factored, float32": ("factored", "highest", 1e-3, 0.99),
    "dense, float32": ("dense", "highest", 1e-3, 0.99),
    "dense, tensor cores": ("dense", "default", 3e-2, 0.9),
}


def _gradient(way: str) -> Any:
    def gradient(params: Any, tokens: jax.Array, rate: jax.Array) -> Any:
        options = {"inner_optimizer": optax.sgd(rate)} if way == "dense" else {"inner_lr": rate, "method": way}
        task_loss = meta.maml(decoder.Decoder(SIZES.heads).loss, **options)
        return meta.value_and_grad(task_loss)(params, tokens, tokens, jax.random.key(0))[1]

    return jax.jit(gradient)


def _whole_and_steps_part(way: str, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    params = optax.tree.cast(optax.tree.cast(workloads.filled(decoder.shapes(SIZES, False)), jnp.bfloat16), dtype)
    tokens, gradient = np.random.default_rng(0).integers(0, SIZES.words, (TASKS, TOKENS + 1), np.int32), _gradient(way)
    whole, unmoved = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient(params, tokens, rate))], dtype=float)
        for rate in (RATE, 0.0)
    )
    return whole, whole - unmoved


def check() -> dict[str, Any]:
    with jax.enable_x64():
        truth, part = _whole_and_steps_part("autodiff", np.float64)
    found = {}
    for name, (way, precision, max_error, min_kept) in CHECKS.items():
        with jax.default_matmul_precision(precision):
            whole, own = _whole_and_steps_part(way, np.float32)
        error, kept = float(np.linalg.norm(whole - truth) / np.linalg.norm(truth)), float(own @ part / (part @ part))
        found[name] = {"error": error, "steps_part_kept": kept, "passed": error < max_error and kept > min_kept}
    return {"backend": jax.default_backend(), "device": jax.devices()[0].device_kind, "checks": found}


def table(result: dict[str, Any]) -> str:
    rows = [
        [name, f"{own['error']:.1e}", f"{own['steps_part_kept']:.2%}", "passed" if own["passed"] else "FAILED"]
        for name, own in result["checks"].items()
    ]
    return common.table(["Inner steps", "Relative error", "Steps' part kept", "Check"], rows)


def prepare(path: Path) -> float:
    """Checks in a process of its own, which gives the device back. Returns the seconds that it took."""
    started, stored = time.monotonic(), common.load(path)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(path.with_suffix(".cache").resolve()))
    if stored.get("backend", "cpu") == "cpu" or not all(own["passed"] for own in stored["checks"].values()):
        printed = subprocess.check_output([sys.executable, "-m", __name__], cwd=common.RESULTS.parents[1], text=True)
        stored |= json.loads(printed.splitlines()[-1])
        common.save(path, stored)
    print(table(stored))
    if stored["backend"] == "cpu":
        raise SystemExit("JAX sees no accelerator, so nothing is timed")
    if not all(own["passed"] for own in stored["checks"].values()):
        raise SystemExit(f"a gradient is wrong on {stored['device']}, so nothing is timed")
    return time.monotonic() - started


if __name__ == "__main__":
    print(json.dumps(check()))
