"""The table of tasks. docs/contributing.md says how to add one."""

from dam_jax.errors import InputError
from dam_jax.kyc.tasks import classify, lm, ner, pretrained_lm
from dam_jax.kyc.tasks.interface import Task

TASKS: dict[str, Task] = {"ner": ner.TASK, "classify": classify.TASK, "lm": lm.TASK}
# The variant of a task that is used when --model is pretrained, if its default backbone is trained from scratch.
_ON_A_PRETRAINED_BACKBONE = {"lm": pretrained_lm.TASK}


def find(name: str, is_pretrained: bool = False) -> Task:
    if name not in TASKS:
        raise InputError(f"unknown task {name}; it is one of {', '.join(TASKS)}")
    return _ON_A_PRETRAINED_BACKBONE.get(name, TASKS[name]) if is_pretrained else TASKS[name]
