"""The settings of an inner loop, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from dam_jax.meta.engine.leaves import PyTree, is_array

METHODS: tuple[Any, ...] = ("auto", "factored", "autodiff", "first_order")

MAX_STEPS = 10**7  # each step keeps its count and its loss in memory
MAX_UNROLLED_STEPS = 10**4  # for the reference implementation

Loss = Callable[..., Any]  # (params, batch, key, *extra) -> scalar, or (scalar, aux)
Scalar = float | jax.Array


class Optimizer(Protocol):
    """An `optax.GradientTransformation`, as a protocol, so that this package does not import Optax."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """The arguments of `meta.learner`, which describes each."""

    inner_lr: PyTree
    momentum: Scalar | None = 0.0
    weight_decay: Scalar | None = 0.0
    clip_norm: Scalar | None = None
    inner_optimizer: Optimizer | None = None
    mask: PyTree = True
    method: str = "auto"
    has_aux: bool = False
    has_state: bool = False
    memory_budget: int | None = None

    def __post_init__(self) -> None:
        check_method(self.method)
        if (self.inner_lr is None) == (self.inner_optimizer is None):
            raise ValueError("give either inner_lr or inner_optimizer")
        if hasattr(self.inner_lr, "init") and hasattr(self.inner_lr, "update"):
            raise TypeError("inner_lr got an optimiser; pass it as inner_optimizer=")
        for name in ("momentum", "weight_decay", "clip_norm"):
            value = getattr(self, name)
            if not (value is None or isinstance(value, int | float) or (is_array(value) and not jnp.ndim(value))):
                raise TypeError(f"{name} must be one number; for one per leaf or per step, use an inner_optimizer")
        if isinstance(self.clip_norm, int | float) and not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be above 0, or None for no clipping; got {self.clip_norm}")
        if self.inner_optimizer is not None and (self.has_momentum or self.decays or self.clip_norm is not None):
            raise ValueError("momentum, weight_decay and clip_norm go with inner_lr; chain them into inner_optimizer")
        if self.memory_budget is not None and not self.memory_budget >= 0:
            raise ValueError(f"memory_budget is a number of bytes, 0 or more; got {self.memory_budget}")

    @property
    def has_momentum(self) -> bool:
        return _may_be_nonzero(self.momentum)

    @property
    def decays(self) -> bool:
        return _may_be_nonzero(self.weight_decay)

    @property
    def is_additive(self) -> bool:
        """Whether a step on each of two losses is one step on their sum."""
        return self.inner_optimizer is None and not self.has_momentum and self.clip_norm is None


def _may_be_nonzero(value: Scalar | None) -> bool:
    """An array counts as non-zero whatever its value, since it may be learned."""
    return value is not None and not (isinstance(value, int | float) and value == 0)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}")


def check_count(name: str, value: Any, least: int = 0) -> None:
    if isinstance(value, jax.core.Tracer) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer, {least} or more; got {value!r}")


def check_steps(name: str, value: Any, least: int = 0) -> None:
    check_count(name, value, least)
    if value > MAX_STEPS:
        raise ValueError(f"{name} may be at most {MAX_STEPS:,}; got {value:,}")
