"""What the tasks on a pretrained encoder share: loading it, saving it, and reusing a fine-tuned one's output layer."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np
from etils import epath

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.kyc.backbones import POOLER, Backbone, TokenizedText
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.tasks.interface import Encoder
from dam_jax.kyc.vocabulary import Vocabulary
from dam_jax.models import pretrained, task_heads
from dam_jax.models.frozen import framing
from dam_jax.models.weights import tensor_files

_log = logging.getLogger(__name__)

DEFAULTS = {"trunk_steps": 3000, "trunk_rate": 3e-5, "head_rate": 1e-3, "folds": 3}
_POOLER_FILE = "pooler.safetensors"
_MISSING_LABEL_BIAS = -2.0  # the initial bias of a label that a fine-tuned model lacks


def load_backbone(name: str, pooled: bool, window: int, adds_prefix: bool = False) -> Backbone:
    model = models.load(name, kinds=pretrained.ENCODERS)
    config, params, tokenizer = framing.with_its_prefix(model, name) if adds_prefix else model
    tokenizer.encode_special_tokens = True  # text that spells a special token stays text
    return Backbone(models.Bert, config, params, tokenizer, pooled, min(window, config.max_length))


def _first_layers(backbone: Backbone, count: int) -> Backbone:
    if count > backbone.config.layers:
        raise InputError(f"encoder_layers is {count}, but the model has {backbone.config.layers}")
    layers = jax.tree.map(lambda stacked: stacked[:count], backbone.params["layers"])
    config = dataclasses.replace(backbone.config, layers=count)
    return backbone._replace(config=config, params=backbone.params | {"layers": layers})


def _output_for(labels: Sequence[str], head: task_heads.TaskHead, name: str) -> Params | None:
    """The head's output layer with its columns in the order of `labels`, or None if it has fewer than two of them."""
    columns = {label.casefold().removeprefix("label_"): column for column, label in enumerate(head.labels)}

    def column_of(label: str) -> int | None:
        # A model trained on IOB1 tags begins an entity with I-.
        inside = "i-" + label[2:] if label.startswith("b-") else label
        return columns.get(label, columns.get(inside))

    matched = [column_of(label.casefold().removeprefix("label_")) for label in labels]
    is_known = np.array([column is not None for column in matched])
    if lacking := ", ".join(label for label, known in zip(labels, is_known) if not known):
        _log.warning(
            "warning: %s has the labels %s, so it is no help with %s; --rename-label OLD=NEW can rename yours to match",
            *(name, ", ".join(head.labels), lacking),
        )
    if is_known.sum() < 2:
        return None
    indices = [column or 0 for column in matched]
    kernel, bias = head.out["kernel"][:, indices], head.out["bias"][indices]
    return {"kernel": kernel * is_known, "bias": np.where(is_known, bias, np.float32(_MISSING_LABEL_BIAS))}


def encoder(
    tokenize: Callable[[Backbone, Vocabulary, str], TokenizedText],
    *,
    frozen_model: str,
    tuned_model: str,
    pooled: bool,
    frozen_depth: float = 1.0,
) -> Encoder:
    """With `pooled`, a window is one unit. A frozen encoder keeps the first `frozen_depth` share of its layers."""

    def load_full(name: str, settings: Settings, adds_prefix: bool | None = False) -> Backbone:
        assert settings.window is not None
        return load_backbone(name, pooled, settings.window, bool(adds_prefix))

    def load(folder: epath.Path, settings: Settings) -> Backbone:
        backbone, pooler = load_full(str(folder), settings), folder / _POOLER_FILE
        return backbone._replace(params=backbone.params | tensor_files.read(pooler)) if pooler.exists() else backbone

    def create(name: str, settings: Settings, vocabulary: Vocabulary, seed: int) -> Backbone:
        backbone, depth = load_full(name, settings, settings.text_prefix), 1 if settings.fine_tune else frozen_depth
        return _first_layers(backbone, settings.encoder_layers or max(1, round(depth * backbone.config.layers)))

    def load_fine_tuned(name: str, settings: Settings, labels: Sequence[str]) -> tuple[Backbone, Params] | None:
        if pretrained.is_built_in(name) or not task_heads.is_fine_tuned(name, pooled):
            return None
        backbone = load_full(name, settings)
        if settings.encoder_layers not in (None, backbone.config.layers):  # its head reads the last layer
            return None
        head = task_heads.read(name, backbone.config, pooled)
        if (out := _output_for(labels, head, name)) is None:
            return None
        _log.info("starting from the head that %s was fine-tuned with", name)
        return backbone._replace(params=backbone.params | ({POOLER: head.pooler} if head.pooler else {})), out

    def save(backbone: Backbone, folder: epath.Path) -> None:
        assert backbone.tokenizer is not None
        models.save(models.Pretrained(backbone.config, backbone.params, backbone.tokenizer), folder)
        if POOLER in backbone.params:
            tensor_files.write({POOLER: backbone.params[POOLER]}, folder / _POOLER_FILE)

    def default_model(is_trained: bool) -> str:
        return tuned_model if is_trained else frozen_model

    return Encoder(default_model, create, save, load, tokenize, load_fine_tuned=load_fine_tuned)
