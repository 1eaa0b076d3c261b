"""Runs contenders in a process each, taking turns, so that drift in the machine's speed hits all alike."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from experiments.speed.points import Point, Race

_ROOM_FOR_ANOTHER = 11 * 2**30  # with less free memory than this, the waiting rivals run before another starts
_SLOW_IMPORTS = ["experiments.speed.contenders", "torch._dynamo"]  # none starts a device or a thread pool
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "resource_exhausted", "bad_alloc")


class _Worker(NamedTuple):
    process: Any
    pipe: Connection
    facts: dict[str, Any]

    def time_step(self) -> float:
        self.pipe.send(True)
        return round(self.pipe.recv(), 4)

    def finish(self) -> dict[str, Any]:
        self.pipe.send(False)
        facts = self.facts | self.pipe.recv()
        self.process.join()
        return facts


def run(race: Race) -> dict[str, Any]:
    """Each contender's facts and `seconds`. A rival also has `auto_seconds`: ours in the same rounds."""
    ours = _start("auto", race)
    if "skipped" in ours.facts:
        return {"auto": ours.facts}
    results: dict[str, Any] = {}
    all_ours = []
    # Where `auto` factors every matrix, `factored` is the same program.
    same = ours.facts["factored_share"] > 0.99
    for heat in _heats([name for name in race.rivals if not (same and name == "factored")], race, results):
        workers = {"auto": ours} | heat
        rounds = [{name: worker.time_step() for name, worker in workers.items()} for _ in range(race.rounds)]
        seconds = {name: [turn[name] for turn in rounds] for name in workers}
        print(race.point.name, seconds, file=sys.stderr, flush=True)
        all_ours += seconds["auto"]
        for name, worker in heat.items():
            results[name] = worker.finish() | {"seconds": seconds[name], "auto_seconds": seconds["auto"]}
    return {"auto": ours.finish() | {"seconds": all_ours}} | results


def _heats(names: list[str], race: Race, skipped: dict[str, Any]) -> Iterator[dict[str, _Worker]]:
    """As many rivals at a time as fit in memory together."""
    heat: dict[str, _Worker] = {}
    for name in names:
        if heat and psutil.virtual_memory().available < _ROOM_FOR_ANOTHER:
            yield heat
            heat = {}
        worker = _start(name, race)
        if "skipped" in worker.facts:
            skipped[name] = worker.facts
            worker.process.join()
        else:
            heat[name] = worker
    if heat or len(skipped) == len(names) == 0:
        yield heat


def _start(name: str, race: Race) -> _Worker:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    pipe, theirs = context.Pipe()
    process = context.Process(
        target=_serve, args=(name, race.point, race.rounds and race.warm_ups, theirs), daemon=True
    )
    process.start()
    theirs.close()
    return _Worker(process, pipe, pipe.recv())


def _serve(name: str, point: Point, warm_ups: int, pipe: Connection) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share one GPU
    import jax

    from dam_jax.training import machine

    if not name.endswith("_stock"):
        machine.keep_freed_memory()
    if jax.default_backend() == "cpu":  # so that what does not fit fails here, and the kernel kills nothing
        limit = psutil.virtual_memory().available
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    try:
        step, facts = _warmed_up(name.removesuffix("_stock"), point, warm_ups)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)):
            raise
        pipe.send({"skipped": "does not fit in memory"})
        return
    pipe.send(facts)
    while pipe.recv():
        started = time.perf_counter()
        float(step()[0])
        pipe.send(time.perf_counter() - started)
    pipe.send({"peak_resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024})


def _warmed_up(name: str, point: Point, warm_ups: int) -> tuple[Any, dict[str, Any]]:
    import jax

    from dam_jax.training import machine
    from experiments.speed import contenders

    step, facts = contenders.prepare(name, point)
    if name == "auto":
        facts |= {"device": machine.describe(), "matmul_peak": contenders.matmul_peak()}
    if not warm_ups:
        return step, facts
    if name.startswith("torch_"):
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            loss, grads = step()
        facts["flop"] = counter.get_total_flops()
    else:
        loss, grads = step()
    facts |= {"loss": float(loss), "grad_norm": sum(float((g**2).sum()) for g in jax.tree.leaves(grads)) ** 0.5}
    del grads
    for _ in range(warm_ups - 1):
        step()
    return step, facts
