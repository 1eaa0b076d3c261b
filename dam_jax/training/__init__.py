"""Loops that run on the host: `train` descends your own gradient, and `record` differentiates a whole run.

See docs/guides/training.md. The commands train in the same loop, and `dam_jax.runs` has their folders.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dam_jax.training.recording import Attribution, Run, Verification, attribute, record
    from dam_jax.training.trainer import train

__all__ = ["Attribution", "Run", "Verification", "attribute", "record", "train"]


def __getattr__(name: str) -> Any:
    """They load on first use, since commands that need no JAX import other parts of this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{'trainer' if name == 'train' else 'recording'}")
    globals()[name] = getattr(module, name)  # tools such as pdoc read a module's own names
    return globals()[name]
