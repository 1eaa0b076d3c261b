"""A decoder's special tokens and chat template, which the hub spreads over several files."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from dam_jax.models.parts.decoders import TextFormat
from dam_jax.models.weights.model_files import Files
from dam_jax.models.weights.tokenizer_files import SETTINGS, TEMPLATE, Loaded

_GENERATION = "generation_config.json"
_ROLES = ("bos_token", "eos_token")


def read(files: Files, hub_config: Mapping[str, Any], loaded: Loaded, needs_settings: bool) -> TextFormat:
    """`hub_config` is config.json. A token that the tokenizer lacks is left out."""
    path, tokenizer = files.find(_GENERATION, if_reachable=not needs_settings), loaded.tokenizer
    generation = dict(json.loads(path.read_bytes())) if path else {}

    def ids(value: Any) -> list[int]:
        listed = value if isinstance(value, list) else [value]
        return [each for each in listed if isinstance(each, int) and each >= 0 and tokenizer.id_to_token(each)]

    start = ids(hub_config.get("bos_token_id"))[:1]
    ends = ids(generation.get("eos_token_id")) or ids(hub_config.get("eos_token_id"))
    if (named := loaded.special_tokens) is None:
        named = {
            role: str(tokenizer.id_to_token(candidates[0]))
            for role, candidates in zip(_ROLES, (start, ends))
            if candidates
        }
    named_end = ids(tokenizer.token_to_id(named.get("eos_token", "")))
    ends += [each for each in named_end if each not in ends and each < hub_config.get("vocab_size", each + 1)]
    return TextFormat(next(iter(start), None), tuple(ends), loaded.chat_template, tuple(named.items()))


def config_entries(text: TextFormat) -> dict[str, Any]:
    ends: Any = list(text.end_ids) if len(text.end_ids) > 1 else next(iter(text.end_ids), None)
    return {"bos_token_id": text.start_id, "eos_token_id": ends}


def write(text: TextFormat, max_length: int, folder: epath.Path) -> None:
    """Names the generic tokenizer class, since a model's own would rebuild parts of tokenizer.json from defaults."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    of_model = (
        dict.fromkeys(_ROLES)
        | dict(text.special_tokens)
        | {"model_max_length": max_length, "chat_template": text.chat_template}
    )
    (folder / SETTINGS).write_text(json.dumps(settings | of_model, indent=2))
    (folder / _GENERATION).write_text(json.dumps(config_entries(text), indent=2))
    (folder / TEMPLATE).unlink(missing_ok=True)  # a template left by an earlier model would override the settings
