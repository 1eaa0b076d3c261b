"""What low precision does to a meta-gradient on pretrained weights, against float64.

    python -m experiments.speed.precision

Each model takes two steps on its last MLPs, on sentences of the demo's sample. bfloat16 is real. TF32 is emulated on a
CPU: both operands of every matmul in the differentiated program are rounded, and accumulation stays in float32. The
"steps' part" is the meta-gradient minus the gradient at a learning rate of zero.
"""

import json
from collections.abc import Callable
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dam_jax import meta, models
from dam_jax.meta.engine import fit, targets
from dam_jax.models import language
from dam_jax.training import machine
from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs import tracing
from experiments import common

MODELS = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"  # the first is exact in bfloat16, and the second not
LEARNING_RATES, STEPS, TOKENS, LAYERS = (1e-2, 1e-3), 2, 64, 8
METHODS = {"Factored": "factored", "Dense, dithered": "auto", "Plain JAX": "autodiff"}
OPERANDS = "float32", "TF32", "bfloat16"
TF32_BITS = 10
_EXACT = ("highest", "float32", lax.Precision.HIGHEST, (lax.Precision.HIGHEST,) * 2)


def rounded(x: jax.Array, bits: int) -> jax.Array:
    """Rounds to nearest, keeping `bits` of mantissa."""
    return lax.reduce_precision(x, 8, bits)


def with_rounded_matmuls(body: eq.Body, inputs: list[Any], bits: int) -> list[Any]:
    def equation(eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name in eq.MATMULS and eqn.params["precision"] not in _EXACT:
            return eq.bind(eqn, [rounded(jnp.asarray(operand), bits) for operand in operands])
        match eq.meaning(eqn):
            case eq.Call(inner) | eq.Remat(inner, _):
                return with_rounded_matmuls(inner, operands, bits)
            case eq.Scan() as scan:
                return eq.run_scan(scan, operands, lambda inputs: with_rounded_matmuls(scan.body, inputs, bits))
        return eq.bind(eqn, operands)

    return eq.run(body, inputs, equation)


def imitating(function: Callable[..., Any], bits: int) -> Callable[..., Any]:
    """Runs `function` as on a device whose matmuls keep `bits` of mantissa, with `meta` planning for that device."""

    def imitated(*arguments: Any) -> Any:
        with targets.chosen(targets.current_target()._replace(bits=(bits, bits, 23))):
            staged = tracing.trace(function, *arguments)
        return staged.unflatten(with_rounded_matmuls(staged.body, jax.tree.leaves(arguments), bits))

    return imitated


def _text(model: models.Pretrained) -> language.Batch:
    lines = resources.files("dam_jax.tools").joinpath("sample/films/train.jsonl").read_text().splitlines()
    return language.chunks(model, " ".join(json.loads(line)["text"] for line in lines), TOKENS)


def gradients(model: models.Pretrained, method: str, operands: str) -> list[np.ndarray]:
    """The meta-gradient at a learning rate of zero, and at each of `LEARNING_RATES`."""
    text = _text(model)
    support, query = (
        jax.tree.map(lambda leaf, at=at: leaf[at], text) for at in (np.s_[:STEPS, None], np.s_[STEPS : STEPS + 1])
    )
    mask = language.select(model, layers=slice(-min(LAYERS, model.config.layers), None), parts=("mlp",))
    loss = language.loss(model, dtype=jnp.bfloat16 if operands == "bfloat16" else None)
    layout, stepped, frozen = fit.split(
        optax.tree.cast(model.params, "float64" if operands == "float64" else "float32"), mask
    )

    def value(stepped: Any, frozen: Any, lr: jax.Array) -> jax.Array:
        stepping = {"inner_optimizer": optax.sgd(lr)} if method == "auto" else {"inner_lr": lr}
        task_loss = meta.maml(loss, steps=STEPS, per_step=True, mask=mask, method=method, **stepping)
        return task_loss(layout.as_params(stepped, frozen), support, query, jax.random.key(0))

    gradient = machine.jit(imitating(jax.grad(value), TF32_BITS) if operands == "TF32" else jax.grad(value))
    found = (gradient(stepped, frozen, lr) for lr in (0.0, *LEARNING_RATES))
    return [np.concatenate([np.ravel(leaf) for leaf in own], dtype=np.float64) for own in found]


def cancellation(model: models.Pretrained) -> float:
    """The largest Σᵢ|xᵢ|²|dᵢ|² / |XᵀD|² of any matrix in a step on all weights. The guard acts above 100."""
    learner, batch = (
        meta.learner(language.loss(model), 0.01, method="factored"),
        jax.tree.map(lambda leaf: leaf[:2], _text(model)),
    )
    stepped, _ = jax.jit(lambda params: learner.run(learner.init(params), batch, jax.random.key(0), steps=1))(
        model.params
    )
    ratios = []
    for update in (update for basis in stepped.bases.values() for update in basis.gradients if not any(update.kind)):
        left, right = (np.asarray(lax.collapse(each, each.ndim - 3, each.ndim - 1), float) for each in update[:2])
        terms = (left @ left.mT) * (right @ right.mT)
        ratios.append(np.max(np.trace(terms, axis1=-2, axis2=-1) / terms.sum((-2, -1))))
    return float(max(ratios))


def measure(name: str) -> list[dict[str, Any]]:
    model, rows, norm = models.load(name), [], np.linalg.norm
    with jax.enable_x64():
        unmoved, *truths = gradients(model, "autodiff", "float64")
    for operands in OPERANDS:
        for label, method in METHODS.items():
            still, *found = gradients(model, method, operands)
            for lr, truth, own in zip(LEARNING_RATES, truths, found):
                part, own_part = truth - unmoved, own - still
                rows.append({"model": name, "rate": lr, "operands": operands, "way": label})
                rows[-1]["part_of_whole"] = float(norm(part) / norm(truth))
                rows[-1]["error"] = float(norm(own - truth) / norm(truth))
                rows[-1]["part_error"] = float(norm(own_part - part) / norm(part))
                rows[-1]["part_kept"] = float(own_part @ part / (part @ part))
            jax.clear_caches()
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    lines: dict[tuple[str, ...], list[str]] = {}
    for row in sorted(rows, key=lambda row: (row["model"], -row["rate"])):
        names = row["model"].rpartition("/")[2], str(row["rate"]), f"{row['part_of_whole']:.1%}", row["operands"]
        lines.setdefault(names, []).append(f"{row['error']:.2%}, {row['part_error']:.1%}, {row['part_kept']:.0%}")
    header = ["Model", "Learning rate", "Size of the steps' part", "Operands", *METHODS]
    return common.table(header, [[*names, *cells] for names, cells in lines.items()])


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    machine.keep_freed_memory()
    rows = [row for name in options.models for row in measure(name)]
    cancellations = {name: round(cancellation(models.load(name)), 1) for name in options.models}
    result = {"machine": common.machine(), "rows": rows, "largest_cancellation": cancellations}
    common.save(options.out / "precision.json", result)
    print(table(rows), f"The largest cancellation in a factored step: {cancellations}", sep="\n")


if __name__ == "__main__":
    main()
