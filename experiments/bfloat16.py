"""What bfloat16 products do to one DAML step, factored and by plain autodiff. Needs no download.

    python -m experiments.bfloat16

The reference is the factored step in float32. The query is the support, so that the inner step must lower the loss.
Each way runs on float32 weights as drawn, and on the same weights first rounded to bfloat16, as many checkpoints are.
"""

from typing import Any

import jax
import optax

from dam_jax import meta
from dam_jax.style import Settings
from dam_jax.tools import bench
from dam_jax.training import machine
from experiments import common

RATE = 1e-4
WAYS = [("float32", "factored"), ("bfloat16", "factored"), ("bfloat16", "autodiff")]
WEIGHTS = {"float32": lambda leaf: leaf, "rounded": lambda leaf: leaf.astype("bfloat16").astype("float32")}


def outcomes(model: str, dtype: str, method: str) -> dict[str, tuple[Any, Any, Any]]:
    """For each kind of weights: how far the step lowers the loss, the meta-gradient, and the step's share of that."""
    work = bench.workload(model, Settings(tasks=2, dtype=dtype), tokens=16)
    params, support, _, key, critic = work.arguments

    @machine.jit
    def step(params: Any, support: Any, rate: float) -> Any:
        task_loss = meta.daml(work.losses.rec, work.losses.style, rate, method=method)
        return meta.value_and_grad(task_loss)(params, support, support, key, critic)

    results = {}
    for name, convert in WEIGHTS.items():
        weights = jax.tree.map(convert, params)
        with jax.default_matmul_precision("highest"):
            (before, unmoved), (after, grads) = (step(weights, support, rate) for rate in (0.0, RATE))
        results[name] = float(before - after), grads, optax.tree.sub(grads, unmoved)
    return results


def relative_error(actual: Any, expected: Any) -> float:
    return float(optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected))


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--model", default="t5-small")
    options = parser.parse_args()
    machine.keep_freed_memory()
    reference, rows = outcomes(options.model, *WAYS[0]), []
    for dtype, method in WAYS[1:]:
        for weights, (drop, grads, change) in outcomes(options.model, dtype, method).items():
            true_drop, true_grads, true_change = reference[weights]
            rows.append(
                {
                    "weights": weights,
                    "method": method,
                    "gradient_error": relative_error(grads, true_grads),
                    "share_of_loss_drop": drop / true_drop,
                    "share_of_gradient_change": float(
                        optax.tree.vdot(change, true_change) / optax.tree.vdot(true_change, true_change)
                    ),
                }
            )
    result = {"machine": common.machine(), "model": options.model, "rate": RATE, "rows": rows}
    common.save(options.out / "bfloat16.json", result)
    cells = [[f"{value:.3g}" if isinstance(value, float) else value for value in row.values()] for row in rows]
    print(common.table(list(rows[0]), cells))


if __name__ == "__main__":
    main()
