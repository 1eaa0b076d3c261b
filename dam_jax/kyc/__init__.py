"""Know your client (KYC): one served model that adapts to each client from a sketch of its word counts.

This implements Shah, Piratla, Chakrabarti and Sarawagi (2020), "NLP Service APIs and Models for Efficient Registration
of New Clients". A provider calls `train` once. A client calls `sketch` on its own text, `register` turns that into a
`Client`, and `predict` answers for it. The pure functions are in `dam_jax.kyc.heads` and `dam_kernels.sparse_counts`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dam_jax.data.counting import Sketch, sketch

if TYPE_CHECKING:
    from dam_jax.kyc.evaluation import evaluate
    from dam_jax.kyc.inference import Client, predict, register
    from dam_jax.kyc.model import KycModel, load
    from dam_jax.kyc.settings import Settings
    from dam_jax.kyc.usage import coverage
    from dam_jax.kyc.workflows import train

__all__ = [
    "Client",
    "KycModel",
    "Settings",
    "Sketch",
    "coverage",
    "evaluate",
    "load",
    "predict",
    "register",
    "sketch",
    "train",
]

# These need JAX, which takes seconds to import. Sketching and the service's database do not, so they load on first use.
_MODULE_BY_NAME = {
    "Client": "inference",
    "KycModel": "model",
    "Settings": "settings",
    "coverage": "usage",
    "evaluate": "evaluation",
    "load": "model",
    "predict": "inference",
    "register": "inference",
    "train": "workflows",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
