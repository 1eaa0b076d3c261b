"""What a head is, and what it learns from."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dam_jax.kyc.heads.layers import Params
from dam_jax.models.parts.layers import AnyArray


class Sizes(NamedTuple):
    """The widths that `Head.init` needs."""

    features: int
    classes: int
    sketch: int = 1
    """The length of a client's sketch vector."""
    sketch_hidden: int = 1024
    digest: int = 128
    hidden: int = 0
    """The width of an optional ReLU layer, whose output is concatenated to the features."""
    experts: int = 1
    """For a mixture, the number of training clients."""
    expert_kernels: bool = True
    """False makes each expert only a bias, for when the classes are a whole vocabulary."""

    @property
    def inputs(self) -> int:
        """The width of what the output layer reads."""
        return self.features + self.hidden


class HeadBatch(NamedTuple):
    """What a head learns from, beside one client's features."""

    targets: Any
    """Each unit's class. A negative one marks padding."""
    client_features: Any
    """The client's sketch in the form that `Head.digest` takes."""
    client: Any = 0
    """The client's index, which selects its expert in a mixture."""
    word_features: Any = None
    """For a correction that looks up each word, that word's statistics in the sketch."""


class Head(NamedTuple):
    """A head's pure functions. Only a head that `corrects_plain` reads `plain` and `word_features`."""

    init: Callable[..., Params]
    """`(key, sizes, plain=None) -> params`. Given the plain head's params, a head starts as a copy of that."""
    digest: Callable[[Params, Any], Array]
    """`(params, client_features) -> digest`. A sketch is a vector, or `sparse_counts.Sketches` of one client."""
    log_probabilities: Callable[..., Array]
    """`(params, features, digest, plain=None, word_features=None) -> [units, classes]`."""
    loss: Callable[..., Array]
    """`(params, features, batch, plain=None) -> scalar`, for a `HeadBatch`."""
    reads: Literal["nothing", "sketch", "counts"]
    """What its client features are: none, one of the paper's sketch vectors, or the task's statistics of the counts."""
    corrects_plain: bool = False
    """Whether it only adds to the plain head's logits, and so sends no gradient to that head or the backbone."""


def mean_over_units(values: Float[AnyArray, " units"], targets: Int[AnyArray, " units"]) -> Float[Array, ""]:
    is_real = targets >= 0
    return jnp.where(is_real, values, 0).sum() / jnp.maximum(is_real.sum(), 1)


def cross_entropy(log_p: Float[AnyArray, "units classes"], targets: Int[AnyArray, " units"]) -> Float[Array, ""]:
    is_right = targets[:, None] == jnp.arange(log_p.shape[-1])
    return -mean_over_units(jnp.where(is_right, log_p, 0).sum(-1), targets)


def likelihood_loss(digest: Callable[..., Array], log_probabilities: Callable[..., Array]) -> Callable[..., Array]:
    """The mean cross-entropy, as a `Head.loss`."""

    def loss(params: Params, features: AnyArray, batch: HeadBatch, plain: Params | None = None) -> Array:
        log_p = log_probabilities(params, features, digest(params, batch.client_features), plain, batch.word_features)
        return cross_entropy(log_p, batch.targets)

    return loss
