"""Loads a model with its tokenizer from the hub, a folder or a built-in size, and saves it to a folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import safetensors.numpy
import tokenizers
from tokenizers import Tokenizer

from dam_jax.errors import InputError
from dam_jax.models import t5, t5_weights

_CONFIG, _WEIGHTS, _TOKENIZER = _FILES = ("config.json", "model.safetensors", "tokenizer.json")
_HUB_NAMES = {name: f"google-t5/{name}" for name in ("t5-small", "t5-base", "t5-large")}


class Pretrained(NamedTuple):
    config: t5.T5Config
    params: dict[str, Any]
    tokenizer: Tokenizer


def load(name: str, seed: int = 0) -> Pretrained:
    """`name` is a folder, a hub name, or "t5-tiny", whose random weights come from `seed`."""
    if name == "t5-tiny":
        config = t5.SIZES[name]
        return Pretrained(config, t5.init(config, jax.random.key(seed)), _byte_tokenizer())
    folder = Path(name) if Path(name).is_dir() else _download(name)
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise InputError(f"the model {name} has no {' and no '.join(missing)}")
    try:
        stated = json.loads((folder / _CONFIG).read_bytes())
        tensors = safetensors.numpy.load_file(folder / _WEIGHTS)
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
    except Exception as error:  # tokenizers raises a bare Exception
        raise InputError(f"cannot read the model {name}: {error}") from error
    if stated.get("model_type") != "t5":
        raise InputError(f"the model {name} is of type {stated.get('model_type')}; only t5 is supported")
    # A tokenizer file may ask for both, and would then cut text silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        config = t5_weights.config_from_hub(stated, tensors)
        return Pretrained(config, t5_weights.params_from_hub(config, tensors), tokenizer)
    except KeyError as error:
        raise InputError(f"the model {name} lacks the weight {error}") from error


def save(model: Pretrained, folder: Path) -> None:
    """Writes the three files that `load` reads, in the hub's layout."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CONFIG).write_text(json.dumps(t5_weights.config_to_hub(model.config), indent=2), "utf-8")
    tensors = t5_weights.params_to_hub(model.config, model.params)
    safetensors.numpy.save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
    model.tokenizer.save(str(folder / _TOKENIZER), pretty=False)


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(_HUB_NAMES.get(name, name), allow_patterns=list(_FILES)))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        cause = type(error).__name__
        raise InputError(f"unknown model {name}: no such folder, and the hub did not provide it ({cause})") from error


def _byte_tokenizer() -> Tokenizer:
    """One token per byte, with T5's special tokens, so that the tiny model needs no download."""
    special = ["<pad>", "</s>", "<unk>", *(f"<extra_id_{i}>" for i in range(100))]
    pieces = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
