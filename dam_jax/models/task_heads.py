"""The output layers of a fine-tuned encoder, as transformers stores them for token and sequence classification."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dam_jax.errors import InputError
from dam_jax.models.bert import BertConfig
from dam_jax.models.weights import model_files
from dam_jax.models.weights.hub_layout import Tensors

Linear = Mapping[str, Any]  # a "kernel" and a "bias"
_CLASSES = {True: "ForSequenceClassification", False: "ForTokenClassification"}  # keyed by `is_pooled`


class TaskHead(NamedTuple):
    labels: list[str]
    out: Linear
    pooler: Linear | None  # for sequence classification: the layer between the first token's state and `out`


def architecture(config: BertConfig, is_pooled: bool) -> str:
    return config.HEADS.class_prefix + _CLASSES[is_pooled]


def _modules(config: BertConfig, is_pooled: bool) -> tuple[str, ...]:
    return (config.HEADS.text_output, config.HEADS.pooler) if is_pooled else ("classifier",)


def is_fine_tuned(name: str, is_pooled: bool) -> bool:
    """Whether the model has a head for sequence classification (if `is_pooled`) or for token classification."""
    return any(
        str(each).endswith(_CLASSES[is_pooled]) for each in model_files.at(name).config().get("architectures") or ()
    )


def read(name: str, config: BertConfig, is_pooled: bool) -> TaskHead:
    files = model_files.at(name)
    hub_config, tensors = files.config(), files.tensors()
    try:
        out, *pooler = (
            {
                "kernel": tensors[f"{each}.weight"].T.astype(np.float32),
                "bias": tensors[f"{each}.bias"].astype(np.float32),
            }
            for each in _modules(config, is_pooled)
        )
    except KeyError as error:
        raise InputError(f"the model {name} lacks the weight {error}") from None
    names = hub_config.get("id2label") or {}
    labels = [str(names.get(str(number), f"LABEL_{number}")) for number in range(len(out["bias"]))]
    return TaskHead(labels, out, pooler[0] if pooler else None)


def to_hub(config: BertConfig, encoder: Tensors, head: TaskHead) -> dict[str, np.ndarray]:
    """All tensors of the class that `architecture` names."""
    tensors = {f"{config.HEADS.encoder}.{name}": tensor for name, tensor in encoder.items()}
    for module, layer in zip(_modules(config, head.pooler is not None), filter(None, (head.out, head.pooler))):
        tensors |= {f"{module}.weight": np.asarray(layer["kernel"]).T, f"{module}.bias": np.asarray(layer["bias"])}
    return tensors
