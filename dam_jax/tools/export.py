"""Writes a run's model as a folder that transformers loads. docs/reference/runs.md says what is and is not in it."""

import contextlib
import json
import logging
from typing import Any

import numpy as np
from etils import epath
from tokenizers import Tokenizer

from dam_jax import kyc, models, style
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError
from dam_jax.kyc import backbones, heads
from dam_jax.models import task_heads
from dam_jax.models.weights import model_files, tensor_files
from dam_jax.runs import manifest
from dam_jax.style import seq2seq

_log = logging.getLogger(__name__)

_SPECIAL_TOKENS = {
    "pad_token": ("<pad>", "[PAD]"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "bos_token": ("<s>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]"),
    "mask_token": ("<mask>", "[MASK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}
_T5_LENGTH = 512  # T5's relative positions set no limit, but this is the length that it was trained on
_HEAD = "head.safetensors"


def write(run: epath.PathLike, out: epath.PathLike) -> None:
    source, folder = epath.Path(run), epath.Path(out)
    is_style = manifest.read(source).kind == style.run_folder.KIND
    outputs.require_outside_runs(folder)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already holds something; export into a new or empty folder")
    was_there = folder.exists()
    try:
        (_style if is_style else _kyc)(source, folder)
    except BaseException:  # a partial export would look like a model, and would block the next attempt
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                path.unlink()
            if not was_there:
                folder.rmdir()
        raise


def _style(run: epath.Path, folder: epath.Path) -> None:
    model = style.load(run)
    if model.system.files.hub_model is None:
        raise InputError(f"{run} is a {model.settings.system} model, for which transformers has no class")
    _save(seq2seq.with_opening_space(model.system.files.hub_model(model.state)), folder)
    if not model.system.pairs:
        _log.info(
            "wrote %s, for AutoModelForSeq2SeqLM. It is the network alone, without what selects its edits", folder
        )
        return
    config, prefix = model.system.files.hub_model(model.state).config, model.labels[model.writable_labels[0]]
    generation = {
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.end_id,
        "pad_token_id": config.pad_id,
        "num_beams": model.settings.beams,
        "length_penalty": 0.0,  # as in our own beam search
        "max_new_tokens": 2 * model.buckets[-1],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    _log.info('wrote %s, for AutoModelForSeq2SeqLM. Give its generate() a text such as "%s: TEXT"', folder, prefix)


def _kyc(run: epath.Path, folder: epath.Path) -> None:
    model = kyc.load(run)
    if model.backbone.tokenizer is None:
        raise InputError(f"{run} is a Mogrifier LSTM, for which transformers has no class")
    encoder = models.Pretrained(model.backbone.config, model.backbone.params, model.backbone.tokenizer)
    _save(encoder, folder)
    changes: dict[str, Any] = {"architectures": ["GPT2LMHeadModel"]}
    if model.predicts_words:
        tensor_files.write({"out.bias": model.weights[heads.PLAIN]["out"]["bias"]}, folder / _HEAD)
    else:
        changes = _write_labelling_head(model, folder)
    config = folder / model_files.CONFIG
    config.write_text(json.dumps(json.loads(config.read_bytes()) | changes, indent=2))
    _log.info("wrote %s: the backbone for AutoModel, and in %s the head that reads no sketch", folder, _HEAD)


def _write_labelling_head(model: kyc.KycModel, folder: epath.Path) -> dict[str, Any]:
    """Also into the model's weights, if transformers has a class for the whole. Returns config.json's new keys."""
    head, backbone = plain_head(model), model.backbone
    pooler = backbone.params.get(backbones.POOLER)
    pooler_weights = {"pooler.weight": np.asarray(pooler["kernel"]).T, "pooler.bias": pooler["bias"]} if pooler else {}
    tensor_files.write(head | pooler_weights, folder / _HEAD)
    changes: dict[str, Any] = {"id2label": dict(enumerate(model.labels))}
    if "hidden.weight" in head or (backbone.pooled and not pooler):
        return changes
    task_head = task_heads.TaskHead(model.labels, {"kernel": head["out.weight"].T, "bias": head["out.bias"]}, pooler)
    weights = folder / model_files.WEIGHTS
    tensor_files.write(task_heads.to_hub(backbone.config, tensor_files.read(weights), task_head), weights)
    return changes | {"architectures": [task_heads.architecture(backbone.config, backbone.pooled)]}


def plain_head(model: kyc.KycModel) -> dict[str, np.ndarray]:
    """The plain head in the layout of PyTorch's Linear, with the features' standardisation folded into its weights."""
    weights, width = dict[str, np.ndarray](), model.backbone.width
    mean, std = model.scale.get("centre", np.zeros(width)), model.scale.get("spread", np.ones(width))
    for name, layer in model.weights[heads.PLAIN].items():
        kernel = np.array(layer["kernel"])
        kernel[:width] /= std[:, None]
        bias = np.asarray(layer["bias"]) - mean @ kernel[:width]
        weights |= {f"{name}.weight": kernel.T, f"{name}.bias": bias.astype(np.float32)}
    return weights


def _save(model: models.Pretrained, folder: epath.Path) -> None:
    models.save(model, folder)
    limit = {"model_max_length": getattr(model.config, "max_length", _T5_LENGTH)}
    (folder / "tokenizer_config.json").write_text(json.dumps(_tokenizer_config(model.tokenizer) | limit, indent=2))


def _tokenizer_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """Names the generic class, which loads tokenizer.json unchanged. A model's own class would rebuild parts of it."""
    known = tokenizer.get_vocab()
    special = {role: token for role, tokens in _SPECIAL_TOKENS.items() for token in tokens if token in known}
    inputs = ["input_ids", "attention_mask"]
    return {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, **special}
