"""The counts head: log softmax(plain logits + factor * correction), where each task defines its correction.

The factor is chosen by `kyc.shrinkage`, and is stored as "trust". This head is not in the KYC paper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dam_jax.kyc.heads.interface import Head, Sizes, likelihood_loss
from dam_jax.kyc.heads.layers import Params, linear, with_hidden_layer
from dam_jax.models.parts.layers import AnyArray

MIXES_WITH_PLAIN = "mixes_with_plain"  # a key of the params: score each text under both heads, and mix the two


class Correction(NamedTuple):
    """What the counts head adds to the plain head's logits, as pure functions."""

    shift: Callable[[Params, Array, Array, Array, Any], Any]
    """`(params, features, plain logits, digest, word_features)` gives what is added."""
    init: Callable[[Array, Sizes], Params] = lambda key, sizes: {}
    """`(key, sizes) -> params`."""
    digest: Callable[[Params, Array], Array] = lambda params, client_features: client_features
    """`(params, client_features) -> digest`."""
    min_factor: Callable[[Array], Any] = lambda digest: 0.0
    """`digest -> weight` from 0 to 1. The shrinkage factor is at least this times `params["recased_trust"]`."""


NO_CORRECTION = Correction(shift=lambda params, features, logits, digest, word_features: 0.0)


def min_factor(correction: Correction, params: Params, digest: AnyArray) -> Any:
    """The lower bound on this client's shrinkage factor. A head that was not cross-validated has no "recased_trust"."""
    return params.get("recased_trust", 1.0) * correction.min_factor(jnp.asarray(digest))


def head(correction: Correction) -> Head:
    def init(key: Array, sizes: Sizes, plain: Params | None = None) -> Params:
        own_key = jax.random.split(key, 4)[1]  # as in the paper's heads
        return correction.init(own_key, sizes) | {"trust": jnp.ones(())}

    def log_probabilities(
        params: Params,
        features: Float[AnyArray, "units features"],
        digest: Float[AnyArray, " digest"],
        plain: Params | None = None,
        word_features: Any = None,
    ) -> Float[Array, "units classes"]:
        if plain is None:
            raise ValueError("the counts head corrects the plain one, so it needs that head's params as `plain`")
        x = with_hidden_layer(plain, features)
        # The plain head gets no gradient from here. It is thus a fair baseline, and exactly what a factor of 0 gives.
        x, logits, factor = lax.stop_gradient((x, linear(plain["out"], x), params["trust"]))
        factor = jnp.maximum(factor, min_factor(correction, params, digest))
        return jax.nn.log_softmax(logits + factor * correction.shift(params, x, logits, digest, word_features))

    loss = likelihood_loss(correction.digest, log_probabilities)
    return Head(init, correction.digest, log_probabilities, loss, reads="counts", corrects_plain=True)
