"""Applies a model's chat template through transformers, and escapes messages so that none can forge a turn."""

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jinja2
import tokenizers

from dam_jax.errors import InputError
from dam_jax.models.language import networks
from dam_jax.models.parts.decoders import TextFormat
from dam_jax.models.pretrained import Pretrained
from dam_jax.models.weights import tokenizer_files

Messages = Sequence[Mapping[str, Any]]

_ZERO_WIDTH_SPACE = "\u200b"  # a zero-width space
_PLAIN_TURNS = tuple({"role": role, "content": "."} for role in ("user", "assistant", "user"))


def chat(model: Pretrained, messages: Messages, *, add_generation_prompt: bool = True, **variables: Any) -> str:
    """Renders a conversation with the model's chat template, which runs in a sandbox.

    Args:
        model: A decoder whose files have a chat template.
        messages: Each is `{"role": ..., "content": ...}`. If a content contains a special token or another marker of
            the template, a zero-width space is inserted so that it is tokenised as plain text.
        add_generation_prompt: Whether to end with the prefix of the assistant's turn.
        **variables: Extra variables for the template, such as Qwen3's `enable_thinking`.

    Returns:
        A text for `generate`, or for the `prompts` of `encode`.

    >>> chat(models.load("llama-tiny"), [{"role": "user", "content": "Hi"}])
    'user: Hi</s>assistant:'
    """
    networks.of(model)
    text = model.config.text
    if text.chat_template is None:
        raise InputError("this model has no chat template; give it plain text, or load its instruction-tuned version")
    added = model.tokenizer.get_added_tokens_decoder().values()
    # Added tokens with punctuation, which leaves out ordinary words and indentation.
    marks = [token.content for token in added if re.search(r"[^\w\s]", token.content)]
    # The assistant's turns may contain other markers, such as those around its reasoning.
    of_turns = {token.content for token in added if token.special}
    of_turns |= {mark for mark in marks if mark in _plain_turns(text)}
    every = of_turns | {mark for mark in marks if mark in text.chat_template}
    safe = [_escaped(message, of_turns if message.get("role") == "assistant" else every) for message in messages]
    return _rendered(text, safe, add_generation_prompt=add_generation_prompt, **variables)


def _escaped(value: Any, markers: Collection[str]) -> Any:
    """Escapes the markers recursively, since a message may have parts, and a tool call has arguments."""
    if isinstance(value, Mapping):
        return {_escaped(name, markers): _escaped(item, markers) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, markers) for item in value]
    if isinstance(value, str):
        for marker in sorted(item for item in markers if item in value):
            value = value.replace(marker, marker[0] + _ZERO_WIDTH_SPACE + marker[1:])
    return value


@functools.lru_cache(maxsize=8)
def _plain_turns(text: TextFormat) -> str:
    with contextlib.suppress(InputError):
        return _rendered(text, _PLAIN_TURNS)
    return text.chat_template or ""


@functools.lru_cache(maxsize=8)
def _renderer(text: TextFormat) -> Any:
    """Uses an empty vocabulary. Rendering needs none, and transformers would copy the model's."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return tokenizer_files.transformers().PreTrainedTokenizerFast(
        tokenizer_object=empty, chat_template=text.chat_template, **dict(text.special_tokens)
    )


def _rendered(text: TextFormat, messages: Messages, **variables: Any) -> str:
    try:
        return _renderer(text).apply_chat_template(list(messages), tokenize=False, **variables)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
        raise InputError(f"the model's chat template failed: {error}") from None
