"""Merges the LoRA adapter of a PEFT folder into the tensors of its base model."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dam_jax.errors import InputError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# With any of these, the adapter is not a plain low-rank update of the base model's stored weights.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "target_parameters", "trainable_token_indices"),
)
_PLAIN_INITIALISATIONS = True, False, "gaussian", "eva", "orthogonal"


def base_of(adapter_config: Mapping[str, Any], name: str) -> str:
    """The name of the base model, from the adapter's configuration. Refuses an adapter that cannot be merged."""
    unusual = [key for key in _UNSUPPORTED if adapter_config.get(key)]
    unusual += ["peft_type"] * (adapter_config.get("peft_type") != "LORA")
    unusual += ["init_lora_weights"] * (adapter_config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS)
    if unusual:
        raise _refusal(name, f"{unusual[0]} = {adapter_config.get(unusual[0])}")
    if not adapter_config.get("base_model_name_or_path"):
        raise InputError(f"the adapter {name} does not name its base model; set base_model_name_or_path in {CONFIG}")
    return str(adapter_config["base_model_name_or_path"])


def merged(
    base: Mapping[str, Any], adapter: Mapping[str, Any], adapter_config: Mapping[str, Any], name: str
) -> dict[str, Any]:
    tensors, unprefixed = dict(base), {key.removeprefix(_PREFIX): tensor for key, tensor in adapter.items()}
    for key, tensor in unprefixed.items():
        if key.endswith(_DOWN):
            module = key.removesuffix(_DOWN)
            if (weight := _stored_name(module + ".weight", base)) is None:
                raise _refusal(name, f"factors for {module}, which has no weight of its own in the base model")
            start, up, down = (
                np.asarray(each, np.float32) for each in (base[weight], unprefixed[module + _UP], tensor)
            )
            change = _scale(adapter_config, module, rank=len(down)) * (up @ down)
            tensors[weight] = start + (change.T if adapter_config.get("fan_in_fan_out") else change)
        elif "lora_" not in key and ".base_layer.weight" not in key:  # a bias, or a module that was trained whole
            whole = key.replace(".base_layer", "")
            tensors[_stored_name(whole, base) or whole] = tensor
        elif not key.endswith(_UP):
            raise _refusal(name, f"the weight {key}")
    return tensors


def _stored_name(name: str, tensors: Mapping[str, Any]) -> str | None:
    """A model with a head puts a prefix, such as "transformer.", before the names that the bare model has."""
    return next(
        (
            stored
            for stored in tensors
            if name in (stored, stored.partition(".")[2]) or stored == name.partition(".")[2]
        ),
        None,
    )


def _scale(adapter_config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (adapter_config.get("alpha_pattern") or {}).items()
    alpha = next(
        (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), adapter_config["lora_alpha"]
    )
    return alpha / (math.sqrt(rank) if adapter_config.get("use_rslora") else rank)


def _refusal(name: str, what: str) -> InputError:
    return InputError(f"the adapter {name} has {what}; merge it with PEFT's merge_and_unload, and save that")
