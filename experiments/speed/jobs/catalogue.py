"""What a job is, how jobs are drawn, and who runs each."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

MODELS = {
    "smollm2": "SmolLM2-135M",
    "gpt2": "GPT-2",
    "bert": "BERT-base",
    "t5": "t5-small",
    "loop": "a user's decoder",  # its layers are a Python loop
    "scan": "a user's scanned decoder",
    "tiny": "a tiny decoder",
}
PARTS = {"all": "all weights", "last": "last quarter", "lora": "LoRA"}
INNER_RATES = {"sgd": 1e-2, "adam": 1e-4}
OUTER_RATE, EPS_ROOT, RANK = 1e-5, 1e-8, 8
RUN_STEPS = 7  # of a run of `attribute`


class Job(NamedTuple):
    model: str
    part: str = "all"  # which takes the steps, and gets the meta-gradient
    optimizer: str = "sgd"
    tasks: int = 1
    tokens: int = 64  # of one task's batch; each step has a new one
    steps: int = 1
    dtype: str = "float32"
    interface: str = "maml"  # or "learner", "train" or "attribute"

    @property
    def name(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def named(cls, name: str) -> "Job":
        return cls(*(int(word) if word.isdecimal() else word for word in name.split(":")))  # type: ignore[arg-type]


def drawn(seed: int) -> Iterator[Job]:
    """Without end. Every setting is uniform and independent, but that models and interfaces come in shuffled rounds."""
    rng = random.Random(seed)

    def in_rounds(choices: list[str]) -> Iterator[str]:
        while True:
            yield from rng.sample(choices, len(choices))

    for model, interface in zip(in_rounds(list(MODELS)[:5]), in_rounds(["maml", "learner", "train", "attribute"])):
        choices = list(PARTS), list(INNER_RATES), (1, 2, 4), (32, 64, 128, 256, 512, 1024), (1, 2, 4)
        job = Job(model, *map(rng.choice, choices), rng.choice(("float32", "bfloat16")), interface)  # type: ignore[call-overload]
        yield job._replace(tasks=1, steps=RUN_STEPS) if interface == "attribute" else job


# The jobs that were slowest before the engine was tuned to them, so they are no fair sample.
TUNED = [
    Job("smollm2", "lora", "adam", 1, 256, RUN_STEPS, interface="attribute"),
    Job("smollm2", "lora", "sgd", 1, 64, 2),
    Job("smollm2", "lora", "adam", 2, 64, 4),
    Job("smollm2", "all", "sgd", 4, 32, 1),
]
# Small batches, in which launches and copies count, and then long ones.
ON_A_GPU = [
    Job("scan", "all", "sgd", 16, 32, 1),
    Job("loop", "all", "sgd", 16, 32, 1, "bfloat16"),
    Job("loop", "last", "sgd", 4, 1024, 2, "bfloat16"),
    Job("scan", "all", "adam", 1, 1024, 2),
    Job("loop", "lora", "adam", 8, 128, 2, "bfloat16"),
    Job("loop", "all", "sgd", 4, 32, 4),
]


def is_left_out(entries: dict[str, dict[str, Any]]) -> bool:
    """Whether ours passed a limit of time or memory."""
    return any("left_out" in entries.get(name, {}) for name in ("ours", "imported"))


def contenders(job: Job, on_a_gpu: bool) -> list[str]:
    """`imported` is ours without `dam`'s allocator and compiler settings, which every other contender has."""
    if on_a_gpu:
        return ["ours", "torch_graph", "jax_unrolled"]
    if job.interface == "attribute":
        return ["ours", "imported", "jax_reverse", "jax_mixflow", "torch_autograd"]
    jax = ["jax_unrolled", *["jax_scan"] * (job.steps > 1), "jax_mixflow", *["jax_task_by_task"] * (job.tasks > 1)]
    return ["ours", "imported", *jax, "torch_autograd", *["torch_func"] * (job.tasks > 1)]
