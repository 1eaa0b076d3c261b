"""Fits the cost model of `method="auto"`, on the first device and at training's default precision.

It times MLPs and decoders over a grid of widths, rows, tasks and steps: with dense updates, with low-rank updates, and
with low-rank updates that are materialised periodically. Then it takes the unit costs whose choices lose the least time
against the fastest schedule at each point. It also times Conv4 with and without im2col. With --write it stores the unit
costs in the package.
"""

import itertools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax import meta
from dam_jax.meta.engine import cost_model, policies, probes, targets
from dam_jax.style import Settings
from dam_jax.tools import bench_models
from dam_jax.training import machine
from experiments import common
from experiments.speed import decoder

DEPTH, ROUNDS = 2, 3
KEY = jax.random.key(0)


class Shape(NamedTuple):
    width: int
    tasks: int
    rows: int
    steps: int
    is_decoder: bool = False  # with its layers in a scan


# Sizes near the crossover between dense and low-rank updates, which is larger on an accelerator.
CPU_SHAPES = [
    *(Shape(512, 4, rows, 1) for rows in (64, 128, 256, 512)),
    *(Shape(128, 16, rows, 1) for rows in (16, 64, 256)),
    *(Shape(512, 4, rows, 3) for rows in (16, 64, 128)),
    *(Shape(512, 4, rows, 8) for rows in (8, 32, 64)),
    *(Shape(1024, 1, rows, 16) for rows in (16, 64)),
    Shape(256, 4, 16, 16),
    Shape(512, 4, 4, 64),
    Shape(512, 2, 16, 64),
    *(Shape(384, 1, rows, 4, is_decoder=True) for rows in (32, 64, 128)),
]
SHAPES = {"cpu": CPU_SHAPES, "gpu": [Shape(2 * s.width, 8 * s.tasks, 2 * s.rows, *s[3:]) for s in CPU_SHAPES]}
LOW_RANK_COSTS = (0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0)
MEMORY_COSTS = tuple(round(25 * 2 ** (n / 2)) for n in range(17))


class Measured(NamedTuple):
    works: dict[int, cost_model.Work]
    seconds: dict[policies.Schedule | None, float]  # None stands for dense steps


def loss(layers: list[jax.Array], x: jax.Array, key: jax.Array) -> jax.Array:
    for weights in layers:
        x = jnp.tanh(x @ weights)
    return jnp.mean((x - 1) ** 2)


def medians(lowered: dict[Any, Any], arguments: tuple[Any, ...]) -> dict[Any, float]:
    with ThreadPoolExecutor() as pool:
        steps = dict(zip(lowered, pool.map(lambda each: each.compile(), lowered.values())))

    def seconds(step: Callable[..., Any]) -> float:
        started = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        return time.perf_counter() - started

    _, *rounds = [{schedule: seconds(step) for schedule, step in steps.items()} for _ in range(1 + ROUNDS)]
    return {schedule: statistics.median(turn[schedule] for turn in rounds) for schedule in steps}


def problem(shape: Shape) -> tuple[Callable[..., jax.Array], tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    if shape.is_decoder:
        sizes = decoder.Sizes(4, shape.width, shape.width // 64, shape.width * 8 // 3, 2048)
        params = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32) / 20, decoder.shapes(sizes))
        tokens = rng.integers(0, sizes.words, (2, shape.tasks, shape.rows + 1), np.int32)
        return decoder.Decoder(sizes.heads).loss, jax.device_put((params, *tokens, KEY))
    layers = list(rng.standard_normal((DEPTH, shape.width, shape.width), np.float32) / np.float32(shape.width**0.5))
    batches = rng.standard_normal((2, shape.tasks, shape.rows, shape.width), np.float32)
    return loss, jax.device_put((layers, *batches, KEY))


def measure(shape: Shape) -> Measured:
    own_loss, arguments = problem(shape)
    offered: list[Any] = []

    def lower(schedule: policies.Schedule | None) -> Any:
        def choose(works: dict[int, cost_model.Work], schedules: list[policies.Schedule]) -> policies.Choice:
            offered[:] = (works, schedules) if works else offered
            return policies.Choice(schedule or schedules[0], frozenset(works if schedule else ()))

        with probes.overrides(probes.Overrides(choose=choose)):
            return machine.jit(meta.value_and_grad(meta.maml(own_loss, 0.1, shape.steps))).lower(*arguments)

    lowered: dict[Any, Any] = {None: lower(None)}
    works, schedules = offered
    lowered |= {each: lower(each) for each in schedules if each.materialise_every in (None, 4, 16)}
    return Measured(works, medians(lowered, arguments))


def chosen(point: Measured, costs: cost_model.UnitCosts) -> policies.Schedule | None:
    found = policies.best(point.works, costs, [schedule for schedule in point.seconds if schedule], every_leaf=False)
    return found.schedule if found.factored else None


def losses(points: list[Measured], costs: cost_model.UnitCosts) -> Iterator[float]:
    """At each point, the time of the schedule that these unit costs choose, relative to the fastest."""
    return (point.seconds[chosen(point, costs)] / min(point.seconds.values()) for point in points)


def fit(points: list[Measured], patches: bool) -> cost_model.UnitCosts:
    """Many unit costs make the same choices. Of those that lose the least time, this takes the most central."""
    grid = [
        cost_model.UnitCosts(*three, patches) for three in itertools.product(LOW_RANK_COSTS, MEMORY_COSTS, MEMORY_COSTS)
    ]
    lost = {costs: statistics.geometric_mean(losses(points, costs)) for costs in grid}
    least = min(lost.values())
    logs = {costs: np.log(costs[:3]) for costs in grid if math.isclose(lost[costs], least)}
    centre = np.mean(list(logs.values()), 0)
    return min(logs, key=lambda costs: float(np.linalg.norm(logs[costs] - centre)))


def time_im2col() -> dict[str, float]:
    arguments = jax.device_put(bench_models.conv4_arguments("conv4", 16, 1, 0))
    lowered = {}
    for name, patches in (("patches", True), ("convolutions", False)):
        with mock.patch.object(
            cost_model, "unit_costs", return_value=cost_model.unit_costs()._replace(patches=patches)
        ):
            lowered[name] = machine.jit(meta.value_and_grad(meta.maml(bench_models.conv4_loss, 0.1))).lower(*arguments)
    return medians(lowered, arguments)


def schedule_name(schedule: policies.Schedule | None) -> str:
    return (
        "dense"
        if schedule is None
        else f"folded every {schedule.materialise_every}"
        if schedule.materialise_every
        else "factored"
    )


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--write", action="store_true", help="Store unit costs in dam_jax/meta/engine/prices.json.")
    options, target = parser.parse_args(), targets.current_target()
    jax.config.update("jax_default_matmul_precision", Settings().precision)
    machine.keep_freed_memory()
    shapes = SHAPES["cpu" if target.is_cpu else "gpu"]
    points, conv4 = [measure(shape) for shape in shapes], time_im2col()
    costs = fit(points, patches=conv4["patches"] < conv4["convolutions"])
    rows = [
        shape._asdict()
        | {"seconds": {schedule_name(schedule): round(value, 5) for schedule, value in point.seconds.items()}}
        | {"chosen": schedule_name(chosen(point, costs)), "over_best": round(lost, 2)}
        for shape, point, lost in zip(shapes, points, losses(points, costs))
    ]
    result = {"machine": common.machine(), "device": machine.describe(), "prices": costs._asdict(), "conv4": conv4}
    common.save(options.out / f"prices_{target.name}.json", result | {"points": rows})
    print(*map(json.dumps, [*rows, result]), sep="\n")
    if options.write:
        path = Path(cost_model.__file__).with_name("prices.json")
        common.save(path, common.load(path) | {target.name: costs._asdict()})


if __name__ == "__main__":
    main()
