"""The layers that the heads are made of."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dam_jax.models.parts.layers import AnyArray

Params = dict[str, Any]

_MLP_WIDTH = 32


def new_linear(key: Array, inputs: int, outputs: int, scale: float = 1.0) -> Params:
    return {"kernel": jax.random.normal(key, (inputs, outputs)) * scale / inputs**0.5, "bias": jnp.zeros(outputs)}


def linear(params: Params, x: Float[AnyArray, "*units inputs"]) -> Float[AnyArray, "*units outputs"]:
    return x @ params["kernel"] + params["bias"]


def new_mlp(key: Array, inputs: int, outputs: int) -> Params:
    """A small network whose output starts at zero."""
    return {"first": new_linear(key, inputs, _MLP_WIDTH), "last": new_linear(key, _MLP_WIDTH, outputs, scale=0.0)}


def mlp(params: Params, x: Float[AnyArray, "*units inputs"]) -> Float[AnyArray, "*units outputs"]:
    return linear(params["last"], jnp.tanh(linear(params["first"], x)))


def with_hidden_layer(params: Params, features: Float[AnyArray, "units features"]) -> Float[AnyArray, "units inputs"]:
    """The features, concatenated with the output of the head's hidden layer if it has one."""
    if "hidden" not in params:
        return features
    return jnp.concatenate([features, jax.nn.relu(linear(params["hidden"], features))], -1)


def tied(params: Params, embedding: AnyArray | None) -> Params:
    """Weight tying: fills in the transposed embedding as the kernel of each output layer that has none."""
    if embedding is None:
        return params
    return params | {name: {"kernel": embedding.T} | params[name] for name in ("out", "other") if name in params}


def squared_output_weights(params_by_head: Params) -> Any:
    """The squared L2 norm of the output layers' kernels, for regularisation."""
    layers = [head[name] for head in params_by_head.values() for name in ("out", "other", "experts") if name in head]
    return sum((layer["kernel"] ** 2).sum() for layer in layers if "kernel" in layer)
