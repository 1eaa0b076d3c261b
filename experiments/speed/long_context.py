"""The temporary memory of one meta-gradient of a decoder, as its context grows. It compiles, and runs nothing.

python -m experiments.speed.long_context
"""

from typing import Any

import jax

from experiments import common
from experiments.speed import decoder_tasks
from experiments.speed.points import Point

LENGTHS = (1024, 2048, 8192)
# Each with its contender, and whether it uses the attention and the cross-entropy of `dam_kernels`.
WAYS = {
    "`grad` of `grad` in a `scan`": ("jax_scan", False),
    "MixFlow-MG": ("jax_mixflow", False),
    "ours": ("auto", False),
    "ours, with the two functions": ("auto", True),
}


def temporary_bytes(contender: str, kernels: bool, tokens: int) -> int:
    point = Point("llama-256", 1, 1, tokens, 4, stepping=("all", "descent"))
    step = jax.jit(jax.value_and_grad(decoder_tasks.task_loss(contender, point, 1e-4, kernels)))
    return step.lower(*decoder_tasks.arguments(point)).compile().memory_analysis().temp_size_in_bytes


def table(result: dict[str, Any]) -> str:
    rows = [[way, *(f"{size / 1e6:,.0f}" for size in sizes)] for way, sizes in result["temp_bytes"].items()]
    return common.table(["Temporary MB", *(f"{tokens:,} tokens" for tokens in LENGTHS)], rows)


def main() -> None:
    options = common.new_parser(__doc__).parse_args()
    found = {way: [temporary_bytes(*how, tokens) for tokens in LENGTHS] for way, how in WAYS.items()}
    result = {"machine": common.machine(), "temp_bytes": found}
    common.save(options.out / "long_context.json", result)
    print(table(result))


if __name__ == "__main__":
    main()
