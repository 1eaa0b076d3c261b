"""RoBERTa, XLM-RoBERTa and DistilBERT. `Bert` computes all three; they differ in their embeddings and their names."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dam_jax.models import bert
from dam_jax.models.bert import BertConfig, HeadLayout
from dam_jax.models.parts.layers import AnyArray
from dam_jax.models.weights import hub_layout
from dam_jax.models.weights.hub_layout import TensorGroup, Tensors


@dataclasses.dataclass(frozen=True)
class RobertaConfig(BertConfig):
    """RoBERTa's positions start at `pad_id + 1`. `max_length` excludes the rows before that."""

    HEADS: ClassVar[HeadLayout] = HeadLayout("Roberta", "roberta", "classifier.dense", "classifier.out_proj", jnp.tanh)

    vocab_size: int = 50265
    pad_id: int = 1

    @property
    def position_rows(self) -> int:
        return self.max_length + self.pad_id + 1

    def positions_of(self, table: AnyArray, mask: AnyArray) -> Array:
        return jnp.take(table, jnp.cumsum(mask, 1) * mask + self.pad_id, axis=0)


@dataclasses.dataclass(frozen=True)
class XlmRobertaConfig(RobertaConfig):
    HEADS: ClassVar[HeadLayout] = RobertaConfig.HEADS._replace(class_prefix="XLMRoberta")


@dataclasses.dataclass(frozen=True)
class DistilBertConfig(BertConfig):
    HEADS: ClassVar[HeadLayout] = HeadLayout(
        "DistilBert", "distilbert", "pre_classifier", "classifier", lambda x: jnp.maximum(x, 0)
    )

    layers: int = 6
    segments: int = 0


def roberta_from_hub(
    kind: type[RobertaConfig], hub_config: Mapping[str, Any], tensors: Tensors
) -> tuple[RobertaConfig, dict[str, np.ndarray]]:
    config, renamed = bert.from_hub(hub_config, tensors, kind)
    return dataclasses.replace(config, max_length=config.max_length - config.pad_id - 1), renamed


def roberta_to_hub(config: RobertaConfig) -> dict[str, Any]:
    return bert.config_to_hub(config) | {"max_position_embeddings": config.position_rows}


_DISTIL_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "width": "dim",
    "heads": "n_heads",
    "hidden_width": "hidden_dim",
    "layers": "n_layers",
    "max_length": "max_position_embeddings",
    "activation": "activation",
    "pad_id": "pad_token_id",
}
_DISTIL_LAYER = {
    "self_qkv": [f"attention.{name}_lin" for name in "qkv"],
    "self_out": ["attention.out_lin"],
    "self_norm": ["sa_layer_norm"],
    "up": ["ffn.lin1"],
    "down": ["ffn.lin2"],
    "feed_norm": ["output_layer_norm"],
}


def distil_from_hub(hub_config: Mapping[str, Any], tensors: Tensors) -> tuple[DistilBertConfig, dict[str, np.ndarray]]:
    config = DistilBertConfig(**hub_layout.config_fields(_DISTIL_CONFIG_NAMES, hub_config))
    return config, bert.encoder_tensors(config, tensors)


def distil_to_hub(config: DistilBertConfig) -> dict[str, Any]:
    hub_config = {theirs: getattr(config, ours) for ours, theirs in _DISTIL_CONFIG_NAMES.items()}
    return hub_config | {"architectures": ["DistilBertModel"]}


def distil_places(config: DistilBertConfig) -> Iterator[TensorGroup]:
    return bert.places(config, "transformer.layer", _DISTIL_LAYER)
