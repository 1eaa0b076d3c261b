"""The table of tasks. docs/architecture.md says how to add one."""

from dam_jax.errors import InputError
from dam_jax.kyc.tasks import classify, lm, ner
from dam_jax.kyc.tasks.interface import Task

TASKS: dict[str, Task] = {"ner": ner.TASK, "classify": classify.TASK, "lm": lm.TASK}


def find(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"unknown task {name}; it is one of {', '.join(TASKS)}")
    return TASKS[name]
