"""A decoder's special tokens and chat template, which the hub spreads over four files."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath
from tokenizers import Tokenizer

from dam_jax.models.parts.decoders import TextFormat
from dam_jax.models.weights.model_files import Files

_SETTINGS, _TEMPLATE, _GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def read(files: Files, stated: Mapping[str, Any], tokenizer: Tokenizer) -> TextFormat:
    """`stated` is config.json. A token that the tokenizer lacks is left out."""

    def optional(name: str) -> dict[str, Any]:
        return dict(json.loads(path.read_bytes())) if (path := files.find(name)) else {}

    settings, generation = optional(_SETTINGS), optional(_GENERATION)
    template = path.read_text() if (path := files.find(_TEMPLATE)) else settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)

    def ids(value: Any) -> list[int]:
        listed = value if isinstance(value, list) else [value]
        return [each for each in listed if isinstance(each, int) and each >= 0 and tokenizer.id_to_token(each)]

    start = ids(stated.get("bos_token_id"))[:1]
    ends = ids(generation.get("eos_token_id")) or ids(stated.get("eos_token_id"))
    # The tokenizer's own file may say that it has no such token, as Qwen's does of the first.
    named = {role: tokenizer.id_to_token(own[0]) for role, own in zip(_ROLES, (start, ends)) if own}
    named |= {
        role: own["content"] if isinstance(own := settings[role], dict) else own for role in _ROLES if role in settings
    }
    return TextFormat(
        next(iter(start), None), tuple(ends), template, tuple((role, own) for role, own in named.items() if own)
    )


def config_entries(text: TextFormat) -> dict[str, Any]:
    ends: Any = list(text.end_ids) if len(text.end_ids) > 1 else next(iter(text.end_ids), None)
    return {"bos_token_id": text.start_id, "eos_token_id": ends}


def write(text: TextFormat, max_length: int, folder: epath.Path) -> None:
    """The generic class takes tokenizer.json as it is; a model's own would rebuild parts of it from defaults."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    own = (
        dict.fromkeys(_ROLES[:2])
        | dict(text.special_tokens)
        | {"model_max_length": max_length, "chat_template": text.chat_template}
    )
    (folder / _SETTINGS).write_text(json.dumps(settings | own, indent=2))
    (folder / _GENERATION).write_text(json.dumps(config_entries(text), indent=2))
    (folder / _TEMPLATE).unlink(missing_ok=True)  # an earlier model's would win over the settings
