"""Training loops. `train` optimises with a gradient that you supply, and `record` differentiates a whole run.

See docs/guides/training.md. The `dam` commands use the same loop. `dam_jax.runs` manages the folders that it writes.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dam_jax.training.recording import Attribution, Run, Verification, attribute, record
    from dam_jax.training.trainer import train

__all__ = ["Attribution", "Run", "Verification", "attribute", "record", "train"]


def __getattr__(name: str) -> Any:
    """Imports the public names lazily, so that commands which need no JAX can import this package quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{'trainer' if name == 'train' else 'recording'}")
    globals()[name] = getattr(module, name)  # tools such as pdoc read a module's own names
    return globals()[name]
