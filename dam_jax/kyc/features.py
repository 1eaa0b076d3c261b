"""Texts as the trunk sees them."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.kyc import feature_cache, trunks
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.trunks import TokenizedText


class Encoded(NamedTuple):
    text: TokenizedText
    features: np.ndarray  # [units, width]


def tokenize(model: KycModel, texts: Sequence[str]) -> list[TokenizedText]:
    return [model.task_definition.encoder.tokenize(model.trunk, model.vocabulary, text) for text in texts]


def encode(model: KycModel, texts: Sequence[str], shapes: trunks.Shapes = trunks.BULK) -> list[Encoded]:
    return encode_tokenized(model, tokenize(model, texts), shapes)


def encode_tokenized(model: KycModel, texts: Sequence[TokenizedText], shapes: trunks.Shapes) -> list[Encoded]:
    return _by_text(texts, _all_features(model.trunk, texts, shapes))


def encode_cached(model: KycModel, collections: Sequence[Sequence[str]]) -> list[list[Encoded]]:
    """As `encode` on each collection of texts, through the cache. Its key is the trunk's weights and the tokens."""
    trunk, encoded = model.trunk, []
    weights = trunks.fingerprint(trunk.params)
    for texts in collections:
        tokenized = tokenize(model, texts)
        key = json.dumps([weights, repr(trunk.config), trunk.pooled, [text.windows for text in tokenized]])
        compute = functools.partial(_all_features, trunk, tokenized, trunks.BULK)
        encoded.append(_by_text(tokenized, feature_cache.fetch(key, compute)))
    return encoded


def _all_features(trunk: trunks.Trunk, texts: Sequence[TokenizedText], shapes: trunks.Shapes) -> np.ndarray:
    windows = [window for text in texts for window in text.windows]
    starts = np.cumsum([0, *(len(window.unit_places) for window in windows)])
    features = np.empty((starts[-1], trunk.width), np.float32)
    for number, rows in trunks.features(trunk, windows, shapes):
        features[starts[number] : starts[number + 1]] = rows
    return features


def _by_text(texts: Sequence[TokenizedText], features: np.ndarray) -> list[Encoded]:
    ends = np.cumsum([text.units for text in texts], dtype=int)
    return list(map(Encoded, texts, np.split(features, ends)))


def standardised(model: KycModel, features: np.ndarray) -> np.ndarray:
    return (features - model.scale["centre"]) / model.scale["spread"] if model.scale else features
