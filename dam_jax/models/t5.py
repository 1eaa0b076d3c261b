"""T5 (Raffel et al. 2020), both v1.0 and the gated v1.1 that Flan-T5 uses.

The layout suits low-rank inner updates: projections of the same input are fused into one matrix, so they share one
factor. Layers are scanned, so compile time does not grow with depth. `t5_weights` converts to and from the hub's
layout.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from dam_jax.models.parts import encoder_decoder
from dam_jax.models.parts.decoders import with_lora_and_bias
from dam_jax.models.parts.layers import (
    ACTIVATIONS,
    AnyArray,
    attend,
    causal_bias,
    padding_bias,
    project,
    rematerialised,
    with_cached,
)


@dataclass(frozen=True)
class T5Config:
    """The defaults are t5-small's."""

    vocab_size: int = 32128
    width: int = 512
    heads: int = 8
    head_width: int = 64
    hidden_width: int = 2048
    encoder_layers: int = 6
    decoder_layers: int = 6
    activation: str = "relu"
    gated: bool = False
    tied: bool = True
    scale_states: bool = True  # by width ** -0.5, before the head
    position_buckets: int = 32
    max_distance: int = 128
    epsilon: float = 1e-6
    pad_id: int = 0
    end_id: int = 1
    start_id: int = 0


SIZES = {
    "t5-tiny": T5Config(384, 64, 4, 16, 128, 2, 2),
    "t5-small": T5Config(),
    "t5-base": T5Config(32128, 768, 12, 64, 3072, 12, 12),
}


class _Linear(nn.Module):
    features: int
    dtype: Any
    scale: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "batch length input"]) -> Float[Array, "batch length features"]:
        init = nn.initializers.normal(self.scale / math.sqrt(x.shape[-1]))
        kernel = self.param("kernel", init, (x.shape[-1], self.features))
        return with_lora_and_bias(self.variables["params"], x, project(x, kernel, 0, self.dtype))


class _Norm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        normalise = rematerialised(lambda x, s: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * s)
        return normalise(x, scale)


def position_buckets(length: int, config: T5Config, causal: bool) -> Int[np.ndarray, "query key"]:
    """Near offsets get a bucket each; far ones share buckets on a log scale."""
    offset = np.arange(length)[None, :] - np.arange(length)[:, None]
    count = config.position_buckets if causal else config.position_buckets // 2
    distance = np.maximum(-offset, 0) if causal else np.abs(offset)
    near = count // 2
    # float32 throughout, as in the original: offsets on a boundary must round to the same side.
    ratio = np.log(np.maximum(distance, 1).astype(np.float32) / near) / math.log(config.max_distance / near)
    far = np.minimum(near + (ratio * (count - near)).astype(int), count - 1)
    return np.where(distance < near, distance, far) + (0 if causal else count * (offset > 0))


class _Layer(nn.Module):
    config: T5Config
    dtype: Any
    dropout: float

    @nn.compact
    def __call__(
        self, x: Array, memory: Array | None, cache: Array | None, bias: Array, memory_bias: Array | None, at: Any
    ) -> tuple[Array, Array | None]:
        config, inner = self.config, self.config.heads * self.config.head_width
        linear, norm = partial(_Linear, dtype=self.dtype), partial(_Norm, config.epsilon)
        drop = nn.Dropout(self.dropout, deterministic=False)
        attention = partial(attend, heads=config.heads, drop=drop, dtype=self.dtype)

        with jax.named_scope("self_attention"):
            projected = linear(3 * inner, scale=config.head_width**-0.25, name="self_qkv")(norm(name="self_norm")(x))
            queries, keys, values = jnp.split(projected, 3, -1)
            to_cache = None if cache is None else projected[..., inner:]
            if cache is not None:
                keys, values = jnp.split(with_cached(projected[..., inner:], cache, at), 2, -1)
            x += drop(linear(config.width, name="self_out")(attention(queries, keys, values, bias)))

        if memory is not None:
            with jax.named_scope("cross_attention"):
                queries = linear(inner, scale=config.head_width**-0.5, name="cross_q")(norm(name="cross_norm")(x))
                keys, values = jnp.split(memory, 2, -1)
                x += drop(linear(config.width, name="cross_out")(attention(queries, keys, values, memory_bias)))

        with jax.named_scope("feed_forward"):
            hidden = linear(config.hidden_width * (1 + config.gated), name="up")(norm(name="feed_norm")(x))
            if config.gated:
                gate, hidden = jnp.split(hidden, 2, -1)
                hidden *= ACTIVATIONS[config.activation](gate)
            else:
                hidden = ACTIVATIONS[config.activation](hidden)
            return x + drop(linear(config.width, name="down")(drop(hidden))), to_cache


class _Stack(nn.Module):
    config: T5Config
    dtype: Any
    dropout: float
    depth: int

    @nn.compact
    def __call__(
        self, x: Array, mask: AnyArray, memory: Array | None = None, cache: Array | None = None, at: Any = None
    ) -> tuple[Array, Array | None]:
        """The encoder, or with `memory` the decoder. Either way `mask` marks the source's real tokens."""
        config, causal = self.config, memory is not None
        length = x.shape[1] if cache is None else cache.shape[2]
        shape = (config.position_buckets, config.heads)
        table = self.param("position_bias", nn.initializers.normal(config.width**-0.5), shape)
        bias = jnp.take(table, position_buckets(length, config, causal), axis=0).transpose(2, 0, 1)
        padding = padding_bias(mask, x.dtype)
        bias += causal_bias(length, x.dtype) if causal else padding
        if cache is not None:
            bias = lax.dynamic_slice_in_dim(bias, at, x.shape[1], 1)

        layers = nn.scan(
            _Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=(0, 0, nn.broadcast, nn.broadcast, nn.broadcast),
            length=self.depth,
            check_constancy_invariants=False,
        )
        drop = nn.Dropout(self.dropout, deterministic=False)
        x, to_cache = layers(config, self.dtype, self.dropout, name="layers")(drop(x), memory, cache, bias, padding, at)
        return drop(_Norm(config.epsilon, name="norm")(x)), to_cache


class T5(encoder_decoder.EncoderDecoder):
    """The T5 encoder and decoder (Raffel et al. 2020).

    Calling it with `(source, mask, fed)` gives the next-token logits at each position of the decoder's input `fed`.

    Attributes:
        config: The sizes.
        dropout: Above 0, `apply` needs `rngs={"dropout": key}`.
        dtype: The type of the matmuls' operands, such as bfloat16. Weights and accumulation keep their precision.

    >>> model = models.load("t5-tiny")
    >>> tokens, mask = model.tokenize(["hot soup"], length=12)
    >>> jax.jit(T5(model.config).apply)({"params": model.params}, tokens, mask, tokens).shape
    (1, 12, 384)
    """

    config: T5Config

    def setup(self) -> None:
        config = self.config
        self.embedding = self.param("embedding", nn.initializers.normal(1.0), (config.vocab_size, config.width))
        self.encoder = _Stack(config, self.dtype, self.dropout, config.encoder_layers)
        self.decoder = _Stack(config, self.dtype, self.dropout, config.decoder_layers)
        self.cross_kv = _Linear(config.decoder_layers * 2 * config.heads * config.head_width, self.dtype)
        if not config.tied:
            self.head = _Linear(config.vocab_size, self.dtype)

    def logits(self, states: Float[Array, "batch length width"]) -> Float[Array, "batch length vocab"]:
        if self.config.scale_states:
            states *= self.config.width**-0.5
        return project(states, self.embedding, 1, self.dtype) if self.config.tied else self.head(states)


def init(config: T5Config, key: Array) -> dict[str, Any]:
    """Random weights."""
    return encoder_decoder.init(T5(config), key)
