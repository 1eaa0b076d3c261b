"""Times one exact update of each of three examples, beside the same example with a hand-written inner loop.

    python -m experiments.speed.examples

The examples keep their own sizes, but read random data. The peers are a `scan`, one over checkpointed steps, and one
that takes Hessian-vector products in forward mode.
"""

import importlib
import math
import os
import time
from types import ModuleType
from typing import Any

import jax
import numpy as np

from dam_jax.training import machine
from experiments import common
from experiments.meta import measuring
from experiments.speed import plain_learner, report
from experiments.speed.points import HAND_WRITTEN

EXAMPLES = ("few_shot_images", "write_memory", "learn_while_reading")
_ROUNDS, _SECONDS_A_TURN = 9, 0.5


def _update(name: str, example: ModuleType, size: Any) -> tuple[Any, tuple[Any, ...]]:
    """The traced update, and its arguments."""
    rng = np.random.default_rng(0)
    if name == "few_shot_images":
        data = {"train": rng.integers(0, 256, (40, 20, 28, 28), np.uint8)}
    else:
        data = {"train": rng.integers(0, getattr(size, "vocabulary", 1), 10_000)}
    update, arguments = measuring.one_update(example, next(iter(example.ARMS)), data, size)
    return update.trace(*arguments), arguments


def race(name: str, quick: bool) -> dict[str, Any]:
    example, found, steps = importlib.import_module(f"examples.{name}"), {}, {}
    for contender in ("auto", *HAND_WRITTEN):
        copy = plain_learner.copy_of(example, contender)
        traced, arguments = _update(name, copy, copy.QUICK if quick else copy.Size())
        step = traced.lower().compile()
        steps[contender] = step, arguments
        found[contender] = {"temp_bytes": step.memory_analysis().temp_size_in_bytes}

    def seconds(contender: str, repeats: int) -> float:
        (step, arguments), started = steps[contender], time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(step(*arguments))
        return round((time.perf_counter() - started) / repeats, 5)

    repeats = {contender: 1 if quick else math.ceil(_SECONDS_A_TURN / seconds(contender, 2)) for contender in steps}
    rounds = [{contender: seconds(contender, repeats[contender]) for contender in steps} for _ in range(_ROUNDS)]
    timed = {contender: [turn[contender] for turn in rounds] for contender in steps}
    return {each: found[each] | {"seconds": timed[each], "auto_seconds": timed["auto"]} for each in steps}


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--quick", action="store_true", help="Use the examples' small sizes.")
    options = parser.parse_args()
    machine.keep_freed_memory()
    jax.config.update("jax_num_cpu_devices", math.gcd(2, os.cpu_count() or 1))  # which divides every example's tasks
    path = options.out / "speed_examples.json"
    result = {"points": {}} | common.load(path) | {"machine": common.machine()}
    for name in options.only:
        result["points"][name] = race(name, options.quick)
        common.save(path, result)
    print(report.against_hand_written(result["points"]))


if __name__ == "__main__":
    main()
