"""From texts and conversations to a decoder's tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from dam_jax.errors import InputError
from dam_jax.models.language import networks
from dam_jax.models.language.templates import Messages, chat
from dam_jax.models.pretrained import Pretrained

Prompt = str | Messages


class Batch(NamedTuple):
    """Two arrays of the shape `[rows, tokens]`."""

    tokens: Any
    scored: Any
    """False on padding, on a prompt, and on a row's first token, which nothing precedes."""


def rendered(model: Pretrained, prompts: Sequence[Prompt]) -> list[str]:
    if isinstance(prompts, str) or any(isinstance(each, Mapping) for each in prompts):
        raise TypeError("expected a list of texts or of conversations; wrap a single one in a list")
    return [each if isinstance(each, str) else chat(model, each) for each in prompts]


def tokenized(model: Pretrained, text: str) -> Encoding:
    """Does not add the BOS token if a chat template has already written it."""
    start = dict(model.config.text.special_tokens).get("bos_token")
    return model.tokenizer.encode(text, add_special_tokens=not (start and text.startswith(start)))


def end_token(model: Pretrained) -> int:
    """The end token to train on. Several may stop generation, so this prefers the tokenizer's `eos_token`."""
    text = model.config.text
    named = model.tokenizer.token_to_id(dict(text.special_tokens).get("eos_token", ""))
    return next((end for end in text.end_ids if end == named), text.end_ids[0])


def encode(
    model: Pretrained,
    texts: Sequence[str],
    length: int,
    *,
    prompts: Sequence[Prompt] | None = None,
    add_end: bool = False,
    truncate: bool = False,
) -> Batch:
    """Turns texts into a batch for `loss` and `token_losses`.

    Args:
        model: A decoder from `models.load`.
        texts: One for each row.
        length: The number of tokens that the rows are padded to.
        prompts: For each row, a text or a conversation that comes before its text, and is not scored.
        add_end: Whether the model's end token follows each text, so that it learns to stop.
        truncate: Whether a longer row is cut. By default it is refused.

    Returns:
        A `Batch` of NumPy arrays.

    >>> encode(models.load("llama-tiny"), ["cd"], 6, prompts=["ab"]).scored.astype(int).tolist()
    [[0, 0, 0, 1, 1, 0]]
    """
    networks.of(model)
    if isinstance(texts, str):
        raise TypeError("encode takes a list of texts; wrap a single string in a list")
    prefixes = [""] * len(texts) if prompts is None else rendered(model, prompts)
    if len(prefixes) != len(texts):
        raise InputError(f"there are {len(texts)} texts but {len(prefixes)} prompts")
    if add_end and not model.config.text.end_ids:
        raise InputError("add_end=True needs an end token, and this model's files name none")
    batch = Batch(np.zeros((len(texts), length), np.int32), np.zeros((len(texts), length), bool))
    for row, (prefix, text) in enumerate(zip(prefixes, texts)):
        encoded = tokenized(model, prefix + text)
        ids = encoded.ids + ([end_token(model)] if add_end else [])
        if len(ids) > length and not truncate:
            raise InputError(
                f"text {row + 1} has {len(ids)} tokens, more than the length of {length}; pass truncate=True to cut it"
            )
        first = next((index for index, (_, end) in enumerate(encoded.offsets) if end > len(prefix)), len(encoded.ids))
        batch.tokens[row, : len(ids)] = ids[:length]
        batch.scored[row, max(first, 1) : len(ids)] = True
    return batch


def chunks(model: Pretrained, text: str, length: int) -> Batch:
    """Splits one long text into rows that overlap by one token, so that every token but the first is scored once.

    Args:
        model: A decoder from `models.load`.
        text: Of any length.
        length: The number of tokens in a row. The last is padded.

    Returns:
        A `Batch`, whose rows can be a learner's steps.

    >>> chunks(models.load("llama-tiny"), "abcde", 4).scored.sum(1).tolist()
    [3, 2]
    """
    networks.of(model)
    if length < 2:
        raise InputError(f"length must be at least 2 tokens; got {length}")
    ids = np.array(tokenized(model, text).ids, np.int32)
    indices = np.arange(0, len(ids) - 1, length - 1)[:, None] + np.arange(length)
    return Batch(np.pad(ids, (0, length))[indices], (indices < len(ids)) & (np.arange(length) > 0))
