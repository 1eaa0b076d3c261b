"""The Transformer layers of BERT, BART and GPT-2: biases, layer norms and learned positions. T5 has its own."""

from functools import partial
from typing import Any, Protocol, runtime_checkable

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dam_jax.models.parts.decoders import DOWN, UP, Attend, with_lora_and_bias
from dam_jax.models.parts.layers import ACTIVATIONS, AnyArray, attend, project, rematerialised, with_cached

INIT = nn.initializers.normal(0.02)


@runtime_checkable
class Shape(Protocol):
    """What a layer reads from a model's configuration."""

    @property
    def width(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def hidden_width(self) -> int: ...
    @property
    def activation(self) -> str: ...
    @property
    def epsilon(self) -> float: ...


class Linear(nn.Module):
    features: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Float[Array, "batch length input"]) -> Float[Array, "batch length features"]:
        kernel = self.param("kernel", INIT, (x.shape[-1], self.features))
        adapters = [name for name in (DOWN, UP) if self.has_variable("params", name)]
        params: dict[str, Any] = {name: self.get_variable("params", name) for name in adapters}
        params["bias"] = self.param("bias", nn.initializers.zeros, (self.features,))
        return with_lora_and_bias(params, x, project(x, kernel, 0, self.dtype))


class Norm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        @rematerialised
        def normalise(x: Array, scale: AnyArray) -> Array:
            centred = x - x.mean(-1, keepdims=True)
            return centred * lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + self.epsilon) * scale

        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return normalise(x, scale) + self.param("bias", nn.initializers.zeros, x.shape[-1:])


class _Layer(nn.Module):
    config: Shape
    dtype: Any
    dropout: float
    norm_first: bool
    attend: Attend | None  # replaces the layer's own attention, including its biases and cache handling

    @nn.compact
    def __call__(
        self, x: Array, memory: Array | None, cache: Any, bias: Array | None, memory_bias: Array | None, at: Any
    ) -> tuple[Array, Any]:
        config, linear = self.config, partial(Linear, dtype=self.dtype)
        drop = nn.Dropout(self.dropout, deterministic=False)
        to_cache = None  # the new tokens' keys and values

        def attention(queries: Array, keys_and_values: Array, bias: Any) -> Array:
            keys, values = jnp.split(keys_and_values, 2, -1)
            scaled = queries * (config.width // config.heads) ** -0.5
            return attend(scaled, keys, values, bias, config.heads, drop, self.dtype)

        def residual(name: str, x: Array, branch: Any) -> Array:
            norm = Norm(config.epsilon, name=f"{name}_norm")
            return x + drop(branch(norm(x))) if self.norm_first else norm(x + drop(branch(x)))

        def self_attention(x: Array) -> Array:
            nonlocal to_cache
            queries, keys_values = jnp.split(linear(3 * config.width, name="self_qkv")(x), [config.width], -1)
            if self.attend:
                heads = (
                    part.reshape(*x.shape[:2], config.heads, -1) for part in (queries, *jnp.split(keys_values, 2, -1))
                )
                mixed, to_cache = self.attend(*heads, cache)  # type: ignore[call-arg]
                return linear(config.width, name="self_out")(mixed.reshape(x.shape))
            if cache is not None:
                to_cache, keys_values = keys_values, with_cached(keys_values, cache, at)
            return linear(config.width, name="self_out")(attention(queries, keys_values, bias))

        def cross_attention(x: Array) -> Array:
            assert memory is not None
            queries = linear(config.width, name="cross_q")(x)
            return linear(config.width, name="cross_out")(attention(queries, memory, memory_bias))

        def feed_forward(x: Array) -> Array:
            hidden = ACTIVATIONS[config.activation](linear(config.hidden_width, name="up")(x))
            return linear(config.width, name="down")(hidden)

        x = residual("self", x, self_attention)
        x = x if memory is None else residual("cross", x, cross_attention)
        return residual("feed", x, feed_forward), to_cache


def layers(
    config: Shape,
    depth: int,
    dtype: Any,
    dropout: float,
    norm_first: bool = False,
    attend: Attend | None = None,
    remat: bool = False,
) -> nn.Module:
    """`depth` scanned layers, called as (x, memory, cache, bias, memory_bias, at); memory and cache are per layer."""
    scanned = nn.scan(
        nn.remat(_Layer, prevent_cse=False) if remat else _Layer,
        variable_axes={"params": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=(0, 0, nn.broadcast, nn.broadcast, nn.broadcast),
        length=depth,
        check_constancy_invariants=False,
    )
    return scanned(config, dtype, dropout, norm_first, attend, name="layers")
