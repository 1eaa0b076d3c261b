"""Converts between our T5 and the names and shapes that the Hugging Face hub uses. Runs are stored the hub's way."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from dam_jax.errors import InputError
from dam_jax.models import t5
from dam_jax.models.layers import ACTIVATIONS
from dam_jax.models.t5 import T5Config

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


def config_from_hub(stated: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> T5Config:
    fields = {ours: stated[theirs] for ours, theirs in _CONFIG_NAMES.items() if stated.get(theirs) is not None}
    fields.setdefault("decoder_layers", fields.get("encoder_layers", T5Config.encoder_layers))
    projection = stated.get("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    if activation not in ACTIVATIONS:
        raise InputError(f"T5's feed_forward_proj {projection!r} is not supported")
    # transformers 5 writes tie_word_embeddings=true for every T5, so only the weights tell.
    tied = "lm_head.weight" not in tensors or np.array_equal(tensors["lm_head.weight"], tensors["shared.weight"])
    scale_states = stated.get("scale_decoder_outputs", stated.get("tie_word_embeddings", True))
    return T5Config(
        **fields, activation=activation, gated=projection.startswith("gated-"), tied=tied, scale_states=scale_states
    )


def config_to_hub(config: T5Config) -> dict[str, Any]:
    return {theirs: getattr(config, ours) for ours, theirs in _CONFIG_NAMES.items()} | {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "feed_forward_proj": "gated-" * config.gated + config.activation,
        "tie_word_embeddings": config.tied,
        "scale_decoder_outputs": config.scale_states,
    }


class _Place(NamedTuple):
    """The hub tensors that lie side by side in one of our leaves, or in one layer of it."""

    path: str
    layer: int | None
    names: list[str]

    def turned(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.T if self.path.endswith("kernel") else tensor


def _places(config: T5Config) -> Iterator[_Place]:
    yield _Place("embedding", None, ["shared"])
    if not config.tied:
        yield _Place("head/kernel", None, ["lm_head"])
    cross = [f"decoder.block.{i}.layer.1.EncDecAttention.{x}" for i in range(config.decoder_layers) for x in "kv"]
    yield _Place("cross_kv/kernel", None, cross)
    for stack, depth, feed in [("encoder", config.encoder_layers, 1), ("decoder", config.decoder_layers, 2)]:
        yield _Place(f"{stack}/position_bias", None, [f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"])
        yield _Place(f"{stack}/norm/scale", None, [f"{stack}.final_layer_norm"])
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
                yield _Place(f"{stack}/layers/{leaf}", i, [f"{stack}.block.{i}.layer.{name}" for name in names])


def params_from_hub(config: T5Config, tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    shapes = traverse_util.flatten_dict(jax.eval_shape(lambda: t5.init(config, jax.random.key(0))), sep="/")
    flat = {path: np.empty(leaf.shape, np.float32) for path, leaf in shapes.items()}
    for place in _places(config):
        leaf = flat[place.path] if place.layer is None else flat[place.path][place.layer]
        for name, part in zip(place.names, np.split(leaf, len(place.names), -1)):
            tensor = place.turned(tensors[f"{name}.weight"])
            if tensor.shape != part.shape:
                raise InputError(f"the weight {name} does not have the shape that config.json implies")
            part[...] = tensor
    return traverse_util.unflatten_dict(flat, sep="/")


def params_to_hub(config: T5Config, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    flat = traverse_util.flatten_dict(jax.device_get(dict(params)), sep="/")
    tensors = {}
    for place in _places(config):
        leaf = flat[place.path] if place.layer is None else flat[place.path][place.layer]
        for name, part in zip(place.names, np.split(leaf, len(place.names), -1)):
            tensors[f"{name}.weight"] = np.ascontiguousarray(place.turned(part))
    return tensors
