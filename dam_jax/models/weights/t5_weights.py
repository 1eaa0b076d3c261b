"""The mapping between our T5 and the hub's configuration and weights."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from dam_jax.errors import InputError
from dam_jax.models.t5 import T5Config
from dam_jax.models.weights import hub_layout
from dam_jax.models.weights.hub_layout import TensorGroup, Tensors

_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "width": "d_model",
    "heads": "num_heads",
    "head_width": "d_kv",
    "hidden_width": "d_ff",
    "encoder_layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "position_buckets": "relative_attention_num_buckets",
    "max_distance": "relative_attention_max_distance",
    "epsilon": "layer_norm_epsilon",
    "pad_id": "pad_token_id",
    "end_id": "eos_token_id",
    "start_id": "decoder_start_token_id",
}
_EMBEDDING_NAMES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def from_hub(hub_config: Mapping[str, Any], tensors: Tensors) -> tuple[T5Config, Tensors]:
    fields = hub_layout.config_fields(_CONFIG_NAMES, hub_config)
    fields.setdefault("decoder_layers", fields.get("encoder_layers", T5Config.encoder_layers))
    projection = hub_config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    # If config.json has these two, they override `feed_forward_proj`.
    activation, gated = (
        hub_config.get("dense_act_fn", activation),
        hub_config.get("is_gated_act", projection.startswith("gated-")),
    )
    # safetensors keeps a tied weight once, under any of its names.
    stored = [name for name in _EMBEDDING_NAMES if name in tensors]
    if any(hub_layout.differ(tensors, *pair) for pair in itertools.pairwise(stored)):
        raise InputError("a T5 whose encoder and decoder have different embeddings is not supported")
    if (embedding := stored[0] if stored else "lm_head.weight") in tensors:
        tensors = {**tensors, "shared.weight": tensors[embedding]}
    # transformers 5 writes tie_word_embeddings=true for every T5, so only the weights show whether they are tied.
    tied = not hub_layout.differ(tensors, "lm_head.weight", "shared.weight")
    scale_states = hub_config.get("scale_decoder_outputs", hub_config.get("tie_word_embeddings", True))
    return T5Config(**fields, activation=activation, gated=gated, tied=tied, scale_states=scale_states), tensors


def config_to_hub(config: T5Config) -> dict[str, Any]:
    return {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()} | {
        "architectures": ["T5ForConditionalGeneration"],
        "feed_forward_proj": "gated-" * config.gated + config.activation,
        "dense_act_fn": config.activation,
        "is_gated_act": config.gated,
        "tie_word_embeddings": config.tied,
        "scale_decoder_outputs": config.scale_states,
    }


def _group(path: str, layer: int | None, modules: list[str]) -> TensorGroup:
    return TensorGroup(path, layer, [f"{module}.weight" for module in modules], transposed=path.endswith("kernel"))


def places(config: T5Config) -> Iterator[TensorGroup]:
    yield _group("embedding", None, ["shared"])
    if not config.tied:
        yield _group("head/kernel", None, ["lm_head"])
    cross = [f"decoder.block.{i}.layer.1.EncDecAttention.{x}" for i in range(config.decoder_layers) for x in "kv"]
    yield _group("cross_kv/kernel", None, cross)
    for stack, depth, feed in [("encoder", config.encoder_layers, 1), ("decoder", config.decoder_layers, 2)]:
        yield _group(f"{stack}/position_bias", None, [f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"])
        yield _group(f"{stack}/norm/scale", None, [f"{stack}.final_layer_norm"])
        parts = {
            "self_norm/scale": ["0.layer_norm"],
            "self_qkv/kernel": [f"0.SelfAttention.{x}" for x in "qkv"],
            "self_out/kernel": ["0.SelfAttention.o"],
            "feed_norm/scale": [f"{feed}.layer_norm"],
            "up/kernel": [f"{feed}.DenseReluDense.{x}" for x in (("wi_0", "wi_1") if config.gated else ("wi",))],
            "down/kernel": [f"{feed}.DenseReluDense.wo"],
        }
        if stack == "decoder":
            parts["cross_norm/scale"] = ["1.layer_norm"]
            parts["cross_q/kernel"] = ["1.EncDecAttention.q"]
            parts["cross_out/kernel"] = ["1.EncDecAttention.o"]
        for leaf, names in parts.items():
            for i in range(depth):
                yield _group(f"{stack}/layers/{leaf}", i, [f"{stack}.block.{i}.layer.{name}" for name in names])
