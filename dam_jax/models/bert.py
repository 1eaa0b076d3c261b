"""BERT's encoder (Devlin et al. 2019), which MiniLM also uses, and the mapping to the hub's weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dam_jax.errors import InputError
from dam_jax.models.parts import blocks
from dam_jax.models.parts.layers import AnyArray, padding_bias
from dam_jax.models.weights import hub_layout
from dam_jax.models.weights.hub_layout import TensorGroup, Tensors, weight_and_bias


class HeadLayout(NamedTuple):
    """The names that transformers gives to the modules of a fine-tuned encoder."""

    class_prefix: str
    encoder: str
    pooler: str  # the dense layer between the first token's state and a text classifier's output layer
    text_output: str
    pooler_activation: Callable[[Any], Any]


@dataclass(frozen=True)
class BertConfig:
    """The defaults are bert-base-uncased's."""

    HEADS: ClassVar[HeadLayout] = HeadLayout("Bert", "bert", "bert.pooler.dense", "classifier", jnp.tanh)

    vocab_size: int = 30522
    width: int = 768
    heads: int = 12
    hidden_width: int = 3072
    layers: int = 12
    max_length: int = 512
    segments: int = 2
    activation: str = "gelu"
    epsilon: float = 1e-12
    pad_id: int = 0

    @property
    def position_rows(self) -> int:
        """The number of rows in the position embedding."""
        return self.max_length

    def positions_of(self, table: AnyArray, mask: AnyArray) -> AnyArray:
        """Each token's position embedding."""
        return table[: mask.shape[1]]


class Bert(nn.Module):
    """BERT's encoder (Devlin et al. 2019). Calling it with `(tokens, mask)` gives the last layer's states.

    Every token belongs to the first segment, and there is no pooler. With the `config` that `load` gives for one of
    them, it is also RoBERTa, XLM-RoBERTa or DistilBERT.

    Attributes:
        config: The sizes.
        dropout: As for `T5`.
        dtype: As for `T5`.

    >>> model = models.load("bert-tiny")
    >>> jax.jit(Bert(model.config).apply)({"params": model.params}, *model.tokenize(["hot soup"], 12)).shape
    (1, 12, 64)
    """

    config: BertConfig
    dropout: float = 0.0
    dtype: Any = None

    @nn.compact
    def __call__(
        self, tokens: Int[AnyArray, "batch length"], mask: Bool[AnyArray, "batch length"]
    ) -> Float[Array, "batch length width"]:
        config = self.config
        words = self.param("embedding", blocks.INIT, (config.vocab_size, config.width))
        positions = self.param("positions", blocks.INIT, (config.position_rows, config.width))
        x = jnp.take(words, tokens, axis=0) + config.positions_of(positions, mask)
        if config.segments:
            x += self.param("segments", blocks.INIT, (config.segments, config.width))[0]
        x = nn.Dropout(self.dropout, deterministic=False)(blocks.Norm(config.epsilon, name="norm")(x))
        layers = blocks.layers(config, config.layers, self.dtype, self.dropout)
        return layers(x, None, None, padding_bias(mask, x.dtype), None, None)[0]


def init(config: BertConfig, key: Array) -> dict[str, Any]:
    tokens = jnp.zeros((1, 1), jnp.int32)
    return jax.jit(Bert(config).init)(key, tokens, tokens == 0)["params"]


_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "hidden_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "max_length": "max_position_embeddings",
    "segments": "type_vocab_size",
    "activation": "hidden_act",
    "epsilon": "layer_norm_eps",
    "pad_id": "pad_token_id",
}
_LAYER = {
    "self_qkv": [f"attention.self.{name}" for name in ("query", "key", "value")],
    "self_out": ["attention.output.dense"],
    "self_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "feed_norm": ["output.LayerNorm"],
}


def from_hub(
    hub_config: Mapping[str, Any], tensors: Tensors, kind: type[BertConfig] = BertConfig
) -> tuple[Any, dict[str, np.ndarray]]:
    """Converts config.json, and renames the tensors to the names that `places` uses."""
    if hub_config.get("position_embedding_type", "absolute") != "absolute" or hub_config.get("is_decoder"):
        raise InputError("only BERT encoders with absolute positions are supported")
    config = kind(**hub_layout.config_fields(_CONFIG_NAMES, hub_config))
    return config, encoder_tensors(config, tensors)


def encoder_tensors(config: BertConfig, tensors: Tensors) -> dict[str, np.ndarray]:
    """Removes the prefix that files with a task head have, and replaces TensorFlow's names for the layer norms."""
    return {
        name.removeprefix(f"{config.HEADS.encoder}.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in tensors.items()
    }


def config_to_hub(config: BertConfig) -> dict[str, Any]:
    hub_config = {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()}
    return hub_config | {"architectures": [f"{config.HEADS.class_prefix}Model"]}


def places(
    config: BertConfig, stack: str = "encoder.layer", layer: Mapping[str, Sequence[str]] = _LAYER
) -> Iterator[TensorGroup]:
    yield TensorGroup("embedding", None, ["embeddings.word_embeddings.weight"])
    yield TensorGroup("positions", None, ["embeddings.position_embeddings.weight"])
    if config.segments:
        yield TensorGroup("segments", None, ["embeddings.token_type_embeddings.weight"])
    yield from weight_and_bias("norm", None, ["embeddings.LayerNorm"])
    for i in range(config.layers):
        for ours, modules in layer.items():
            yield from weight_and_bias(f"layers/{ours}", i, [f"{stack}.{i}.{module}" for module in modules])
