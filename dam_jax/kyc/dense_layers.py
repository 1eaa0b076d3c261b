"""The one layer that the heads are made of."""

from typing import Any

import jax
import jax.numpy as jnp

Params = dict[str, Any]


def new_linear(key: jax.Array, inputs: int, outputs: int, scale: float = 1.0) -> Params:
    return {"kernel": jax.random.normal(key, (inputs, outputs)) * scale / inputs**0.5, "bias": jnp.zeros(outputs)}


def linear(params: Params, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]
