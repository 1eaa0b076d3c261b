"""Times one DAML meta-gradient beside its peers. Needs no download. The result replaces that point in the JSON file.

    python -m experiments.speed                      the headline point, against PyTorch autograd
    python -m experiments.speed --tasks 16 --sentences 1 --contenders auto torch_func jax_scan

Each contender lives in its own process and takes its turn while the others wait, so that drift in the machine's
speed hits all alike. A contender whose name ends in `_stock` runs with the C library's default allocator; the
rest get the allocator setting that `dam` uses.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from experiments import common

CONTENDERS = ("auto", "factored", "jax_vmap", "jax_scan", "torch_autograd", "torch_func", "torch_torchopt")
RATE = 1e-4


class Point(NamedTuple):
    model: str
    tasks: int
    sentences: int
    tokens: int
    inner_steps: int


def prepare(name: str, point: Point, rate: float = RATE) -> tuple[Callable[[], Any], dict[str, Any]]:
    """A function that takes one step and returns (loss, gradient by tensor name), and facts about its compilation."""
    import jax

    from dam_jax.style import Settings, stages
    from dam_jax.tools import bench
    from dam_jax.training import machine

    plain = {"jax_vmap": point.tasks, "jax_scan": 1}
    settings = Settings(
        tasks=point.tasks,
        support_sentences=point.sentences,
        query_sentences=point.sentences,
        inner_steps=point.inner_steps,
        inner_lr=rate,
        method=name if name in ("auto", "factored") else "autodiff",
        tasks_per_pass=plain.get(name),
    )
    work = bench.workload(point.model, settings, point.tokens)
    if name.startswith("torch_"):
        import torch

        from experiments import torch_peers

        torch.backends.cuda.matmul.allow_tf32 = True  # JAX's default on a GPU
        return torch_peers.make(name.removeprefix("torch_"), work, rate, point.inner_steps), {}
    arguments, started = jax.device_put(work.arguments), time.perf_counter()
    step = machine.jit(stages.daml_gradient(work.losses, settings, None)).lower(*arguments).compile()
    facts = {"compile_seconds": time.perf_counter() - started, "temp_bytes": step.memory_analysis().temp_size_in_bytes}
    return lambda: jax.block_until_ready(step(*arguments)), facts


def serve(name: str, point: Point, pipe: Any) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share one GPU
    import jax

    from dam_jax.training import machine

    if not name.endswith("_stock"):
        machine.keep_freed_memory()
    step, facts = prepare(name.removesuffix("_stock"), point)
    loss, grads = step()
    norm = sum(float((leaf**2).sum()) for leaf in jax.tree.leaves(grads)) ** 0.5
    del grads
    pipe.send(facts | {"loss": float(loss), "grad_norm": norm, "device": machine.describe()})
    while pipe.recv():
        started = time.perf_counter()
        float(step()[0])
        pipe.send(time.perf_counter() - started)
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def measure(point: Point, names: list[str], rounds: int) -> dict[str, Any]:
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {}
    for name in names:
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, point, theirs), daemon=True).start()
        theirs.close()
        results[name] = pipes[name].recv() | {"seconds": []}
    for turn in range(-1, rounds):  # turn -1 is a second warm-up: the heap takes two steps to settle
        for name, pipe in pipes.items():
            pipe.send(True)
            seconds = round(pipe.recv(), 3)
            results[name]["seconds"] += [seconds] * (turn >= 0)
            print(name, seconds, flush=True)
    for name, pipe in pipes.items():
        pipe.send(False)
        results[name] |= {"peak_resident_bytes": pipe.recv(), "median": statistics.median(results[name]["seconds"])}
    return results


def gradient_differences() -> dict[str, float]:
    """Each peer against us on t5-tiny, relative to the gradient's norm, at a rate where second order matters."""
    import jax
    import numpy as np

    from experiments import torch_peers

    point = Point("t5-tiny", 2, 2, 8, 1)
    with jax.default_matmul_precision("highest"):
        ours = torch_peers.unstack(prepare("factored", point, 0.05)[0]()[1])
    differences = {}
    for name in CONTENDERS[-3:]:
        theirs = prepare(name, point, 0.05)[0]()[1]
        error = sum(np.square(theirs[leaf].cpu().numpy() - ours[leaf]).sum() for leaf in ours)
        differences[name] = float(np.sqrt(error / sum(np.square(leaf).sum() for leaf in ours.values())))
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for field, default in Point("t5-small", 4, 4, 16, 1)._asdict().items():
        parser.add_argument("--" + field.replace("_", "-"), type=type(default), default=default)
    names = [name + suffix for name in CONTENDERS for suffix in ("", "_stock")]
    parser.add_argument(
        "--contenders", nargs="+", choices=names, default=["auto", "torch_autograd", "torch_autograd_stock"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=common.RESULTS / "speed.json")
    options = parser.parse_args()
    point = Point(*(getattr(options, field) for field in Point._fields))

    result = {"points": []} | common.load(options.out) | {"machine": common.machine("torch", "torchopt")}
    result["points"] = [entry for entry in result["points"] if entry["point"] != point._asdict()]
    result["points"].append(
        {"point": point._asdict(), "contenders": measure(point, options.contenders, options.rounds)}
    )
    common.save(options.out, result)
    if "gradient_differences" not in result:
        common.save(options.out, result | {"gradient_differences": gradient_differences()})


if __name__ == "__main__":
    main()
