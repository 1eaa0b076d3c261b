"""What both T5 and BART systems share: words to tokens, padded pairs, their likelihood, and batched decoding."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tokenizers import Tokenizer

from dam_jax import models
from dam_jax.models import decoding, layers
from dam_jax.models.encoder_decoder import EncoderDecoder
from dam_jax.style.model import BACKBONES, StyleModel

Tokens = list[int]

_DECODE_BATCHES = (4, 24)  # two sizes: few compilations, and a single line does not pay for many


class Pairs(NamedTuple):
    source: Int[np.ndarray, "batch source"]
    target: Int[np.ndarray, "batch target"]


class Request(NamedTuple):
    source: Tokens
    stop: int  # a token that ends the answer, as the end token does
    limit: int  # on the answer's tokens


class Hypothesis(NamedTuple):
    tokens: Tokens  # without the one that ended it
    log_probability: float


def with_backbone(model: StyleModel, name: str, seed: int) -> StyleModel:
    backbone = models.load(name, seed, kinds=BACKBONES)
    return model._replace(backbone=backbone if model.settings.pretrained else backbone.with_random_weights(seed))


def network(model: StyleModel, training: bool) -> EncoderDecoder:
    narrow = None if model.settings.dtype == "float32" else jnp.dtype(model.settings.dtype)
    return model.backbone.network(dropout=model.settings.dropout if training else 0.0, dtype=narrow)


@functools.lru_cache(maxsize=2**17)
def _word_tokens(tokenizer: Tokenizer, word: str, needs_space: bool) -> Tokens:
    # The models were trained on "good." and never on "good .", so closing punctuation loses the space before it.
    closes = word in ".,!?;:)"
    ids = tokenizer.encode(" " * (needs_space and not closes) + word, add_special_tokens=False).ids
    return ids[1:] if closes and len(ids) > 1 and not tokenizer.decode(ids[:1]).strip() else ids


def tokens(model: StyleModel, words: Sequence[str]) -> Tokens:
    """Word by word, so that text which spells a special token stays text."""
    needs_space = model.backbone.kind == "bart"  # T5's tokenizer adds its own
    return [token for word in words for token in _word_tokens(model.backbone.tokenizer, word, needs_space)]


def prefix(model: StyleModel, label: int) -> Tokens:
    return tokens(model, [model.labels[label], ":"])


def source(model: StyleModel, label: int, body: Tokens) -> Tokens:
    config = model.backbone.config
    opening = [config.begin_id] if model.backbone.kind == "bart" else []
    return [*opening, *prefix(model, label), *body, config.end_id]


def lengths(model: StyleModel, sentences: Sequence[Sequence[str]]) -> list[int]:
    """With the most tokens that `source` adds."""
    frame = max(len(source(model, label, [])) for label in range(len(model.labels)))
    return [frame + len(tokens(model, sentence)) for sentence in sentences]


def pad(model: StyleModel, rows: Sequence[Tokens], length: int) -> Int[np.ndarray, "batch length"]:
    padded = np.full((len(rows), length), model.backbone.config.pad_id, np.int32)
    for row, values in zip(padded, rows):
        row[: len(values)] = values
    return padded


def states(net: EncoderDecoder, params: Any, pairs: Pairs, key: Array) -> Float[Array, "batch target width"]:
    """The decoder's last states under teacher forcing."""
    fed = jnp.pad(pairs.target[:, :-1], ((0, 0), (1, 0)), constant_values=net.config.start_id)
    mask = pairs.source != net.config.pad_id
    result: Any = net.apply({"params": params}, pairs.source, mask, fed, method="states", rngs={"dropout": key})
    return result


def negative_log_likelihood(net: EncoderDecoder, params: Any, hidden: Array, target: Any) -> Float[Array, ""]:
    """Per token of `target`, given the states that `states` returned for it."""
    logits: Any = net.apply({"params": params}, hidden, method="logits")
    real = target != net.config.pad_id
    return jnp.where(real, layers.cross_entropy(logits, target), 0).sum() / real.sum().astype(logits.dtype)


def decode(
    model: StyleModel,
    requests: Sequence[Request],
    length: int,
    opening: tuple[int, ...] = (),
    steering: Callable[[Sequence[int]], np.ndarray] | None = None,
    among: decoding.Shortlist | None = None,
) -> list[list[Hypothesis]]:
    """Each request's finished hypotheses, best first. `steering` gives the search's bias for some request numbers."""
    config, net, beams = model.backbone.config, network(model, training=False), model.settings.beams
    search = functools.partial(decoding.beam_search, net, model.backbone.params, opening=opening, among=among)
    found: list[list[Hypothesis]] = [[] for _ in requests]
    order = sorted(range(len(requests)), key=lambda i: (requests[i].limit, -len(requests[i].source)))
    # A batch shares its limit, so that no answer depends on what else is in it.
    for limit, group in itertools.groupby(order, lambda i: requests[i].limit):
        rows = list(group)
        while rows:
            size = _DECODE_BATCHES[len(rows) > 2 * _DECODE_BATCHES[0]]
            chosen, rows = rows[:size], rows[size:]
            filled = np.resize(chosen, size).tolist()
            width = next(bucket for bucket in model.buckets if bucket >= len(requests[chosen[0]].source))
            ids = pad(model, [requests[i].source for i in filled], width)
            stops = np.array([requests[i].stop for i in filled], np.int32)
            bias = steering(filled) if steering else None
            decoded = search(ids, ids != config.pad_id, length, beams, stops, np.int32(limit), bias)
            for i, *beam in zip(chosen, *jax.device_get(decoded)):
                for row, score, finished in zip(*beam):
                    if finished and np.isfinite(score):
                        end = np.isin(row, (config.end_id, requests[i].stop)).argmax()
                        found[i].append(Hypothesis(row[:end].tolist(), float(score)))
    return found
