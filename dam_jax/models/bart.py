"""BART (Lewis et al. 2020), with the same layout as our T5, and the mapping to the hub's weights."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from dam_jax.errors import InputError
from dam_jax.models.parts import blocks, encoder_decoder
from dam_jax.models.parts.layers import AnyArray, causal_bias, padding_bias, project
from dam_jax.models.weights import hub_layout
from dam_jax.models.weights.hub_layout import TensorGroup, Tensors, weight_and_bias

_FIRST_POSITION = 2  # BART's position table has two unused rows at the start


@dataclass(frozen=True)
class BartConfig:
    """The defaults are bart-base's."""

    vocab_size: int = 50265
    width: int = 768
    heads: int = 12
    hidden_width: int = 3072
    encoder_layers: int = 6
    decoder_layers: int = 6
    max_length: int = 1024
    activation: str = "gelu"
    scale_embedding: bool = False
    epsilon: float = 1e-5
    pad_id: int = 1
    begin_id: int = 0  # the first token of a source
    end_id: int = 2
    start_id: int = 2  # the decoder's first input


class _Stack(nn.Module):
    config: BartConfig
    dtype: Any
    dropout: float
    depth: int

    @nn.compact
    def __call__(
        self, x: Array, mask: AnyArray, memory: Array | None = None, cache: Array | None = None, at: Any = None
    ) -> tuple[Array, Array | None]:
        """The encoder, or with `memory` the decoder. Either way `mask` marks the source's real tokens."""
        config, padding = self.config, padding_bias(mask, x.dtype)
        length = x.shape[1] if cache is None else cache.shape[2]
        if length > config.max_length:
            raise InputError(f"this BART reads at most {config.max_length} tokens, not {length}")
        bias = padding if memory is None else causal_bias(length, x.dtype)
        if cache is not None:
            bias = lax.dynamic_slice_in_dim(bias, at, x.shape[1])
        table = self.param("positions", blocks.INIT, (_FIRST_POSITION + config.max_length, config.width))
        # A gather, since its update can stay low-rank in an inner step and that of a slice cannot.
        positions = jnp.take(table, _FIRST_POSITION + jnp.arange(x.shape[1]) + (0 if at is None else at), axis=0)
        x = blocks.Norm(config.epsilon, name="norm")(
            x * (config.width**0.5 if config.scale_embedding else 1) + positions
        )
        x = nn.Dropout(self.dropout, deterministic=False)(x)
        return blocks.layers(config, self.depth, self.dtype, self.dropout)(x, memory, cache, bias, padding, at)


class Bart(encoder_decoder.EncoderDecoder):
    """The BART encoder and decoder (Lewis et al. 2020).

    Calling it with `(source, mask, fed)` gives the next-token logits at each position of the decoder's input `fed`.

    Attributes:
        config: The sizes.
        dropout: Above 0, `apply` needs `rngs={"dropout": key}`.
        dtype: The type of the matmuls' operands, such as bfloat16. Weights and accumulation keep their precision.

    >>> model = models.load("bart-tiny")
    >>> tokens, mask = model.tokenize(["hot soup"], length=12)
    >>> jax.jit(Bart(model.config).apply)({"params": model.params}, tokens, mask, tokens).shape
    (1, 12, 384)
    """

    config: BartConfig

    def setup(self) -> None:
        config = self.config
        self.embedding = self.param("embedding", blocks.INIT, (config.vocab_size, config.width))
        self.encoder = _Stack(config, self.dtype, self.dropout, config.encoder_layers)
        self.decoder = _Stack(config, self.dtype, self.dropout, config.decoder_layers)
        self.cross_kv = blocks.Linear(config.decoder_layers * 2 * config.width, self.dtype)
        self.logit_bias = self.param("logit_bias", nn.initializers.zeros, (1, config.vocab_size))

    def logits(self, states: Float[Array, "batch length width"]) -> Float[Array, "batch length vocab"]:
        return project(states, self.embedding, 1, self.dtype) + self.logit_bias


def init(config: BartConfig, key: Array) -> dict[str, Any]:
    return encoder_decoder.init(Bart(config), key)


_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "width": "d_model",
    "heads": "encoder_attention_heads",
    "hidden_width": "encoder_ffn_dim",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "max_length": "max_position_embeddings",
    "activation": "activation_function",
    "scale_embedding": "scale_embedding",
    "pad_id": "pad_token_id",
    "begin_id": "bos_token_id",
    "end_id": "eos_token_id",
    "start_id": "decoder_start_token_id",
}
_DECODER_NAMES = {"heads": "decoder_attention_heads", "hidden_width": "decoder_ffn_dim"}
_LAYER = {
    "self_qkv": [f"self_attn.{x}_proj" for x in "qkv"],
    "self_out": ["self_attn.out_proj"],
    "self_norm": ["self_attn_layer_norm"],
    "up": ["fc1"],
    "down": ["fc2"],
    "feed_norm": ["final_layer_norm"],
}
_CROSS = {
    "cross_q": ["encoder_attn.q_proj"],
    "cross_out": ["encoder_attn.out_proj"],
    "cross_norm": ["encoder_attn_layer_norm"],
}
_TIED = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")  # a file may hold any one of them


def from_hub(hub_config: Mapping[str, Any], tensors: Tensors) -> tuple[BartConfig, dict[str, np.ndarray]]:
    """Like `bert.from_hub`."""
    config = BartConfig(**hub_layout.config_fields(_CONFIG_NAMES, hub_config))
    if any(
        getattr(config, ours) != value for ours, value in hub_layout.config_fields(_DECODER_NAMES, hub_config).items()
    ):
        raise InputError("a BART whose encoder and decoder differ in heads or width is not supported")
    renamed = {"model." + name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    tied = [name for part in _TIED if (name := f"model.{part}.weight") in renamed]
    if any(hub_layout.differ(renamed, *pair) for pair in itertools.pairwise(tied)):
        raise InputError("a BART whose embeddings are not tied is not supported")
    renamed |= {"model.shared.weight": renamed[tied[0]]} if tied else {}
    return config, renamed | {"final_logits_bias": tensors.get("final_logits_bias", np.zeros((1, config.vocab_size)))}


def config_to_hub(config: BartConfig) -> dict[str, Any]:
    names = [*_CONFIG_NAMES.items(), *_DECODER_NAMES.items()]
    return {theirs: getattr(config, ours) for ours, theirs in names} | {
        "architectures": ["BartForConditionalGeneration"]
    }


def places(config: BartConfig) -> Iterator[TensorGroup]:
    yield TensorGroup("embedding", None, ["model.shared.weight"])
    yield TensorGroup("logit_bias", None, ["final_logits_bias"])
    cross = [f"model.decoder.layers.{i}.encoder_attn.{x}_proj" for i in range(config.decoder_layers) for x in "kv"]
    yield from weight_and_bias("cross_kv", None, cross)
    stacks = {"encoder": (config.encoder_layers, _LAYER), "decoder": (config.decoder_layers, _LAYER | _CROSS)}
    for stack, (depth, parts) in stacks.items():
        yield TensorGroup(f"{stack}/positions", None, [f"model.{stack}.embed_positions.weight"])
        yield from weight_and_bias(f"{stack}/norm", None, [f"model.{stack}.layernorm_embedding"])
        for i in range(depth):
            for ours, modules in parts.items():
                yield from weight_and_bias(
                    f"{stack}/layers/{ours}", i, [f"model.{stack}.layers.{i}.{m}" for m in modules]
                )
