"""Sets the memory that `meta.estimate` gives beside the compiler's, at every point of the CPU sweep. It runs no step.

python -m experiments.speed.estimates
"""

import jax

from dam_jax import meta
from dam_jax.training import machine
from experiments import common
from experiments.speed import contenders
from experiments.speed.points import PRESETS, Point

POINTS = [*(race.point for race in PRESETS["cpu"].races), Point(inner_steps=16)]


def measure(point: Point) -> dict[str, int]:
    work = contenders.workload(point)
    step = meta.value_and_grad(work.task_loss)
    compiled = {"plain": jax.jit(step), "tuned": machine.jit(step)}
    found = meta.estimate(work.task_loss, *work.arguments, methods=["auto"])["auto"]
    for name, each in compiled.items():
        found[name] = each.lower(*work.arguments).compile().memory_analysis().temp_size_in_bytes
    return found


def main() -> None:
    path = common.new_parser(__doc__).parse_args().out / "estimates.json"
    result = {"points": {}} | common.load(path) | {"machine": common.machine()}
    for point in POINTS:
        if point.name not in result["points"]:
            result["points"][point.name] = measure(point)
            common.save(path, result)
    rows = [
        [
            f"`{name}`",
            str(own["tasks_per_pass"]),
            *(f"{own[key] / 1e6:,.0f}" for key in ("temp_bytes", "plain", "tuned")),
        ]
        for name, own in result["points"].items()
    ]
    print(
        common.table(["Job", "Tasks a microbatch", "Estimate, MB", "`jax.jit`, MB", "With `dam`'s schedule, MB"], rows)
    )


if __name__ == "__main__":
    main()
