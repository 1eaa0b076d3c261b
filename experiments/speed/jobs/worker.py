"""One contender at one job, in a process of its own. It prints its result as JSON.

python -m experiments.speed.jobs.worker CONTENDER JOB
"""

import json
import sys
from typing import Any

import jax

from experiments import common
from experiments.speed import peaks
from experiments.speed.jobs.catalogue import Job


def measure(name: str, job: Job) -> dict[str, Any]:
    is_torch, jit = name.startswith("torch_"), jax.jit
    if is_torch:
        jax.config.update("jax_platforms", "cpu")  # JAX only makes the inputs
    if name != "imported":
        from dam_jax.training import machine

        machine.keep_freed_memory()
        jit = machine.jit
    if is_torch:
        from experiments.speed.jobs import in_torch

        timed = in_torch.run(name, job)
    else:
        from experiments.speed.jobs import in_jax

        timed = in_jax.run(name, job, jit)
    held = peaks.device_bytes(is_torch) or common.peak_resident_bytes()
    return {
        "seconds": [round(each, 6) for each in timed.seconds],
        "compile_seconds": round(timed.compile_seconds, 1),
        "norm": timed.norm,
        "peak_bytes": held,
        "matmul_peak": peaks.matmul(is_torch, job.dtype),
        "on_accelerator": peaks.on_accelerator(is_torch),
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Job.named(sys.argv[2]))))
