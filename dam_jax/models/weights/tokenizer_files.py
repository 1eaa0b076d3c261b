"""A model's tokenizer, special tokens and chat template, as transformers reads them."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from etils import epath
from tokenizers import Tokenizer

from dam_jax.errors import InputError
from dam_jax.models.weights.model_files import CONFIG, TOKENIZER, Files

SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_VOCABULARIES = "vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model"
_ADDITIONS = "special_tokens_map.json", "added_tokens.json"


class Loaded(NamedTuple):
    tokenizer: Tokenizer
    special_tokens: Mapping[str, str] | None  # by role, such as "eos_token"; None if no file has the settings
    chat_template: str | None


@functools.cache
def transformers() -> ModuleType:
    """Imports transformers lazily, since that takes seconds, and silences its warning that PyTorch is missing."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def read(files: Files, needs_settings: bool) -> Loaded:
    """Without `needs_settings`, a cached tokenizer.json is enough if the hub cannot be reached."""
    found = {TOKENIZER: files.find(TOKENIZER)}
    if not found[TOKENIZER]:
        found |= {name: files.find(name, if_reachable=True) for name in (*_VOCABULARIES, "merges.txt")}
        if not any(map(found.get, _VOCABULARIES)):  # transformers would silently build an empty tokenizer
            raise InputError(f"the model {files.name} has none of {', '.join((TOKENIZER, *_VOCABULARIES))}")
    is_enough = bool(found[TOKENIZER]) and not needs_settings
    found |= {name: files.find(name, if_reachable=is_enough) for name in (SETTINGS, TEMPLATE)}
    if (whole := found[TOKENIZER]) and not found[SETTINGS]:
        # Stored runs have only this file. A model's class would rebuild parts of it, and tokenise differently.
        template = path.read_text() if (path := found[TEMPLATE]) else None
        loaded = Loaded(Tokenizer.from_str(whole.read_text()), None, template)
    else:
        found |= {name: files.find(name, if_reachable=True) for name in _ADDITIONS}
        loaded = _with_transformers(found | {CONFIG: files.need(CONFIG)})
    # A tokenizer file may ask for both, and would then cut text silently.
    loaded.tokenizer.no_truncation()
    loaded.tokenizer.no_padding()
    return loaded


def _with_transformers(paths: Mapping[str, epath.Path | None]) -> Loaded:
    """Loads from local copies of only these files, so transformers finds no code to run, and buckets work."""
    with tempfile.TemporaryDirectory() as folder:
        for name, path in paths.items():
            if path:
                Path(folder, name).write_bytes(path.read_bytes())
        tokenizer: Any = transformers().AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its {type(tokenizer).__name__} is not supported")
    template = None
    with contextlib.suppress(ValueError):  # it has none, or none for a plain conversation
        template = tokenizer.get_chat_template()
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return Loaded(tokenizer.backend_tokenizer, special, template)
