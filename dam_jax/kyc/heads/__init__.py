"""KYC's heads: pure functions from a backbone's features and a client's sketch to log-probabilities.

A head maps a client's sketch to a *digest* once. That is the client embedding, g in Shah et al. (2020). It then uses
the digest for each of the client's *units*: the texts, words or tokens that get one label each. Every function here
takes the units of one client.
"""

import functools
from collections.abc import Callable

from dam_jax.kyc.heads import counts, mixtures, paper
from dam_jax.kyc.heads.counts import NO_CORRECTION, Correction
from dam_jax.kyc.heads.interface import Head, HeadBatch, Sizes

__all__ = ["Correction", "Head", "HeadBatch", "Sizes", "get"]

PLAIN = "none"  # the baseline that reads no sketch; every model has it too, for requests without one

HEADS: dict[str, Callable[[Correction], Head]] = {
    "counts": counts.head,
    PLAIN: lambda _: paper.PLAIN,
    "concat": lambda _: paper.CONCAT,
    "deep": lambda _: paper.DEEP,
    "decompose": lambda _: paper.DECOMPOSE,
    "moe": lambda _: mixtures.GATED_BY_FEATURES,
    "moe-g": lambda _: mixtures.GATED_BY_DIGEST,
}


@functools.cache  # the same functions each time, so that `jit` compiles a head once
def get(name: str, correction: Correction = NO_CORRECTION) -> Head:
    """Looks a head up.

    Args:
        name: "none" reads no sketch. "concat" is the KYC paper's head, and "deep", "decompose", "moe" and "moe-g" are
            its alternatives. "counts" adds a correction to the logits of "none".
        correction: What "counts" adds. The other heads do not read it.

    Returns:
        The head's functions.

    >>> head, key = get("concat"), jax.random.key(0)
    >>> params = head.init(key, Sizes(features=8, classes=3, sketch=50, sketch_hidden=16, digest=4))
    >>> digest = head.digest(params, jnp.ones(50) / 50**0.5)
    >>> head.log_probabilities(params, jnp.ones((5, 8)), digest).shape
    (5, 3)
    """
    if name not in HEADS:
        raise ValueError(f"unknown head {name}; it is one of {', '.join(HEADS)}")
    return HEADS[name](correction)
