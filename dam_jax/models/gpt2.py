"""GPT-2 (Radford et al. 2019), and the mapping to the hub's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dam_jax.errors import InputError
from dam_jax.models.parts import blocks
from dam_jax.models.parts.decoders import ForwardOptions, TextFormat, embedded
from dam_jax.models.parts.layers import AnyArray, causal_bias, project
from dam_jax.models.weights import hub_layout
from dam_jax.models.weights.hub_layout import TensorGroup, Tensors, weight_and_bias


@dataclass(frozen=True)
class Gpt2Config:
    """The defaults are the smallest GPT-2's."""

    vocab_size: int = 50257
    width: int = 768
    heads: int = 12
    hidden_width: int = 3072
    layers: int = 12
    max_length: int = 1024
    activation: str = "gelu_new"
    epsilon: float = 1e-5
    start_id: int = 50256
    stated_text: TextFormat = field(default=TextFormat(), repr=False)

    @property
    def text(self) -> TextFormat:
        """The start token also ends a text, unless the model's files name other end tokens."""
        return self.stated_text._replace(start_id=self.start_id, end_ids=self.stated_text.end_ids or (self.start_id,))


def _states(
    module: nn.Module, config: Gpt2Config, tokens: AnyArray, dtype: Any, dropout: float
) -> tuple[Array, AnyArray]:
    """Returns the final hidden states, and the embedding, which is also the output layer."""
    length = tokens.shape[1]
    words = module.param("embedding", blocks.INIT, (config.vocab_size, config.width))
    positions = module.param("positions", blocks.INIT, (config.max_length, config.width))
    x = nn.Dropout(dropout, deterministic=False)(jnp.take(words, tokens, axis=0) + positions[:length])
    layers = blocks.layers(config, config.layers, dtype, dropout, norm_first=True)
    x, _ = layers(x, None, None, causal_bias(length, x.dtype), None, None)
    return blocks.Norm(config.epsilon, name="norm")(x), words


class Gpt2(nn.Module):
    config: Gpt2Config
    dtype: Any = None
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens: Int[AnyArray, "batch length"]) -> Float[Array, "batch length vocab"]:
        """The next-token logits at each position. Trailing padding does not affect earlier positions."""
        return project(*_states(self, self.config, tokens, self.dtype, self.dropout), 1, self.dtype)


class Gpt2States(nn.Module):
    """`Gpt2` without its output layer, on the same weights."""

    config: Gpt2Config
    dropout: float = 0.0

    @nn.compact
    def __call__(self, tokens: Int[AnyArray, "batch length"], mask: Any = None) -> Float[Array, "batch length width"]:
        return _states(self, self.config, tokens, None, self.dropout)[0]


class _Decoder(nn.Module):
    """`Gpt2States` with the caller's attention and positions."""

    config: Gpt2Config

    @nn.compact
    def __call__(self, inputs: AnyArray, options: ForwardOptions) -> tuple[Array, Any]:
        config, stored = self.config, self.variables["params"]
        x = embedded(stored["embedding"], inputs) + jnp.take(stored["positions"], options.positions, axis=0)
        layers = blocks.layers(
            config, config.layers, options.dtype, options.dropout, True, options.attend, options.remat
        )
        x, to_cache = layers(nn.Dropout(options.dropout, deterministic=False)(x), None, options.cache, None, None, None)
        return blocks.Norm(config.epsilon, name="norm")(x), to_cache


def states(config: Gpt2Config, params: Any, inputs: AnyArray, options: ForwardOptions) -> Any:
    """Like `llama.states`. The layers are stacked, and so is their cache."""
    return _Decoder(config).apply(
        {"params": params}, inputs, options, rngs=None if options.key is None else {"dropout": options.key}
    )


def head(config: Gpt2Config, params: Any) -> Float[AnyArray, "width vocab"]:
    return params["embedding"].T


def init(config: Gpt2Config, key: Array) -> dict[str, Any]:
    return jax.jit(Gpt2(config).init)(key, jnp.zeros((1, 1), jnp.int32))["params"]


_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "width": "n_embd",
    "heads": "n_head",
    "hidden_width": "n_inner",
    "layers": "n_layer",
    "max_length": "n_positions",
    "activation": "activation_function",
    "epsilon": "layer_norm_epsilon",
    "start_id": "bos_token_id",
}
_LAYER = {
    "self_norm": "ln_1",
    "self_qkv": "attn.c_attn",
    "self_out": "attn.c_proj",
    "feed_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_ASSUMED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}


def from_hub(hub_config: Mapping[str, Any], tensors: Tensors) -> tuple[Gpt2Config, dict[str, np.ndarray]]:
    """Like `bert.from_hub`."""
    if unusual := [name for name, value in _ASSUMED.items() if hub_config.get(name, value) != value]:
        raise InputError(f"GPT-2 with {unusual[0]} = {hub_config[unusual[0]]} is not supported")
    fields = hub_layout.config_fields(_CONFIG_NAMES, hub_config)
    fields.setdefault("hidden_width", 4 * fields.get("width", Gpt2Config.width))
    # transformers writes GPT-2's own 50256 for both of these, whatever the size of the vocabulary.
    ends = (hub_config.get(name) for name in ("bos_token_id", "eos_token_id"))
    size = fields.get("vocab_size", Gpt2Config.vocab_size)
    fields |= [("start_id", end) for end in ends if isinstance(end, int) and 0 <= end < size][:1]
    renamed = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if hub_layout.differ(renamed, "lm_head.weight", "wte.weight"):
        raise InputError("GPT-2 with an output layer that is not its embedding is not supported")
    return Gpt2Config(**fields), renamed


def config_to_hub(config: Gpt2Config) -> dict[str, Any]:
    hub_config = {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()}
    return hub_config | {"architectures": ["GPT2Model"]}


def places(config: Gpt2Config) -> Iterator[TensorGroup]:
    yield TensorGroup("embedding", None, ["wte.weight"])
    yield TensorGroup("positions", None, ["wpe.weight"])
    yield from weight_and_bias("norm", None, ["ln_f"])
    for i in range(config.layers):
        for ours, module in _LAYER.items():
            yield from weight_and_bias(f"layers/{ours}", i, [f"h.{i}.{module}"], transposed=False)
