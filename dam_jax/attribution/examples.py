"""Turns a row into tokens, and marks those that are scored."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.attribution.settings import Settings
from dam_jax.attribution.tables import Message, Row
from dam_jax.errors import InputError
from dam_jax.models import Pretrained, language
from dam_jax.models.language import texts

_PLACEHOLDER = "\ue000"  # a private-use character, which real text does not contain
_MAX_CHARACTERS_PER_TOKEN = 100  # so that a whole book need not be tokenized to be refused

Span = tuple[int, int]


class Example(NamedTuple):
    """A tokenised row. It is cut after its last scored token, so it is empty if it has none."""

    text: str
    tokens: np.ndarray
    scored: np.ndarray  # the indices of the scored tokens
    ends: np.ndarray  # the character offset at which each token ends


def of_rows(model: Pretrained, rows: Sequence[Row], settings: Settings) -> list[Example]:
    limit = min(settings.max_length, model.config.max_length)
    return [_example(model, row, limit, settings.truncate) for row in rows]


def _example(model: Pretrained, row: Row, limit: int, truncate: bool) -> Example:
    try:
        text, spans = _render(model, row)
    except InputError as error:
        raise InputError(f"{row.location}: {error}") from None
    is_cut, text = len(text) > limit * _MAX_CHARACTERS_PER_TOKEN, text[: limit * _MAX_CHARACTERS_PER_TOKEN]
    encoded, end_ids = texts.tokenized(model, text), model.config.text.end_ids
    tokens, (starts, ends) = np.array(encoded.ids, np.int32), np.array(encoded.offsets, np.int32).reshape(-1, 2).T
    is_scored = np.zeros(len(tokens), bool)
    for start, end in spans:
        is_scored |= (ends > start) & (starts < end)
    if isinstance(row.content, list):  # the token that ends a turn teaches the model to stop
        is_scored |= np.roll(is_scored, 1) & np.isin(tokens, end_ids)
    elif row.prompt and spans and end_ids:
        tokens = np.append(tokens, np.int32(texts.end_token(model)))
        ends, is_scored = np.append(ends, len(text)), np.append(is_scored, True)
    scored = 1 + np.flatnonzero(is_scored[1:])
    if (is_cut or scored.max(initial=0) >= limit) and not truncate:
        advice = "raise --max-length, or " * (limit < model.config.max_length)
        raise InputError(f"{row.location}: has more than {limit:,} tokens; {advice}pass --truncate to cut it")
    scored = scored[scored < limit]
    length = scored[-1] + 1 if len(scored) else 0
    return Example(text, tokens[:length], scored, ends[:length])


def _render(model: Pretrained, row: Row) -> tuple[str, list[Span]]:
    """Returns the row's full text, and the character spans that are scored."""
    if isinstance(row.content, list) and row.content:
        messages = [*(row.prompt if isinstance(row.prompt, list) else ()), *row.content]
        text = language.chat(model, messages, add_generation_prompt=False)
        return text, list(_assistant_turns(model, messages, len(messages) - len(row.content), text))
    if not (content := str(row.content or "")).strip():
        return "", []
    # A table may have stripped the space at the start of a completion.
    prompt = str(row.prompt or "")
    text = prompt + " " * bool(prompt and not prompt[-1].isspace() and not content[0].isspace()) + content
    return text, [(len(prompt), len(text))]


def _assistant_turns(model: Pretrained, messages: list[Message], first: int, text: str) -> Iterator[Span]:
    """Finds each assistant turn by replacing it and comparing the rendered texts. That works for any template."""
    for number, message in enumerate(messages):
        if number >= first and message["role"] == "assistant":
            changed = [*messages[:number], {"role": "assistant", "content": _PLACEHOLDER}, *messages[number + 1 :]]
            other = language.chat(model, changed, add_generation_prompt=False)
            start = _common_prefix_length(text, other)
            yield start, len(text) - _common_prefix_length(text[start:][::-1], other[start:][::-1])


def _common_prefix_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071, since these are not paths


def token_texts(example: Example, scores: np.ndarray) -> list[tuple[str, float | None]]:
    """Pairs each token's text with its score, or None. Tokens that share one character are merged."""
    by_index, start = dict(zip(example.scored.tolist(), scores.tolist())), 0
    found: list[tuple[str, float | None]] = []
    for index, end in enumerate(example.ends.tolist()):
        score = by_index.get(index)
        if end > start or not found:
            found.append((example.text[start:end], score))
            start = end
        elif score is not None:
            found[-1] = found[-1][0], (found[-1][1] or 0) + score
    return found
