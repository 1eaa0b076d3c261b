"""The plain, Concat, Deep and Decompose heads of Shah et al. (2020), and the network that embeds their sketch.

In the equations, x is a unit's features, S the client's sketch vector and g its digest.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dam_jax.kyc.heads.interface import Head, Sizes, likelihood_loss
from dam_jax.kyc.heads.layers import Params, linear, new_linear, with_hidden_layer
from dam_jax.models.parts.layers import AnyArray
from dam_kernels import sparse_counts

Inputs = Float[AnyArray, "units inputs"]
Digest = Float[AnyArray, " digest"]
Logits = Float[AnyArray, "units classes"]

_DEEP_WIDTH = 256  # at most


def _digest_of_sketch(params: Params, sketch: Any) -> Digest:
    """g = Linear(ReLU(Linear(S)))."""
    kernel = params["first"]["kernel"]
    is_sparse = isinstance(sketch, sparse_counts.Sketches)
    projected = sparse_counts.project(sketch, kernel)[0] if is_sparse else sketch @ kernel
    return linear(params["second"], jax.nn.relu(projected + params["first"]["bias"]))


def _no_digest(params: Params, client_features: Any) -> Digest:
    return jnp.zeros(1)


def head(
    reads: Literal["nothing", "sketch"],
    extra_layers: Callable[[Array, Sizes, Params], Params],
    logits: Callable[[Params, Any, Any], Any],
) -> Head:
    """Builds a head. `extra_layers(key, sizes, out)` initialises the layers that it has besides the output layer."""
    digest = _digest_of_sketch if reads == "sketch" else _no_digest

    def init(key: Array, sizes: Sizes, plain: Params | None = None) -> Params:
        plain_key, own_key, first_key, second_key = jax.random.split(key, 4)
        params = dict(plain or {"out": new_linear(plain_key, sizes.inputs, sizes.classes, scale=0.0)})
        if sizes.hidden and plain is None:
            params["hidden"] = new_linear(plain_key, sizes.features, sizes.hidden)
        params |= extra_layers(own_key, sizes, params["out"])
        if reads == "sketch":
            # Fan-in initialisation assumes entries of unit variance, but a sketch has unit norm.
            params["first"] = new_linear(first_key, sizes.sketch, sizes.sketch_hidden, scale=sizes.sketch**0.5)
            params["second"] = new_linear(second_key, sizes.sketch_hidden, sizes.digest)
        return params

    def log_probabilities(
        params: Params,
        features: Float[AnyArray, "units features"],
        digest: Digest,
        plain: Params | None = None,
        word_features: Any = None,
    ) -> Logits:
        return jax.nn.log_softmax(logits(params, with_hidden_layer(params, features), digest))

    return Head(init, digest, log_probabilities, likelihood_loss(digest, log_probabilities), reads)


def _plain_logits(params: Params, x: Inputs, digest: Digest) -> Logits:
    return linear(params["out"], x)


def _concat_layers(key: Array, sizes: Sizes, out: Params) -> Params:
    return {"client": new_linear(key, sizes.digest, sizes.classes, scale=0.0)}


def _concat_logits(params: Params, x: Inputs, digest: Digest) -> Logits:
    """Linear([x; g]), written as two layers. The digest thus acts as a per-client bias on each class."""
    return linear(params["out"], x) + linear(params["client"], digest)


def _deep_layers(key: Array, sizes: Sizes, out: Params) -> Params:
    width = min(sizes.inputs, _DEEP_WIDTH)
    return {
        "up": new_linear(key, sizes.inputs + sizes.digest, width),
        "down": new_linear(key, width, sizes.inputs, scale=0.0),
    }


def _deep_logits(params: Params, x: Inputs, digest: Digest) -> Logits:
    """Linear(x + Linear(ReLU(Linear([x; g]))))."""
    side_by_side = jnp.concatenate([x, jnp.broadcast_to(digest, (len(x), len(digest)))], -1)
    change = linear(params["down"], jax.nn.relu(linear(params["up"], side_by_side)))
    # The residual connection lets the head start from the output layer that the backbone was trained with.
    return linear(params["out"], x + change)


def _decompose_layers(key: Array, sizes: Sizes, out: Params) -> Params:
    return {"other": out, "share": new_linear(key, sizes.digest, 1)}


def _decompose_logits(params: Params, x: Inputs, digest: Digest) -> Logits:
    """a Linear_1(x) + (1 - a) Linear_2(x), with a = sigmoid(Linear(g))."""
    weight = jax.nn.sigmoid(linear(params["share"], digest))
    return weight * linear(params["out"], x) + (1 - weight) * linear(params["other"], x)


PLAIN = head("nothing", lambda key, sizes, out: {}, _plain_logits)
CONCAT = head("sketch", _concat_layers, _concat_logits)
DEEP = head("sketch", _deep_layers, _deep_logits)
DECOMPOSE = head("sketch", _decompose_layers, _decompose_logits)
