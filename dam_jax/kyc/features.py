"""From texts to the backbone's features."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.kyc import backbones, feature_cache
from dam_jax.kyc.backbones import TokenizedText
from dam_jax.kyc.model import KycModel
from dam_jax.models.weights import hashing


class Encoded(NamedTuple):
    text: TokenizedText
    features: np.ndarray  # [units, width]


def tokenize(model: KycModel, texts: Sequence[str]) -> list[TokenizedText]:
    return [model.task_definition.encoder.tokenize(model.backbone, model.vocabulary, text) for text in texts]


def encode(model: KycModel, texts: Sequence[str], buckets: backbones.Buckets = backbones.BULK_BUCKETS) -> list[Encoded]:
    return encode_tokenized(model, tokenize(model, texts), buckets)


def encode_tokenized(model: KycModel, texts: Sequence[TokenizedText], buckets: backbones.Buckets) -> list[Encoded]:
    return _by_text(texts, _all_features(model.backbone, texts, buckets))


def encode_cached(model: KycModel, collections: Sequence[Sequence[str]]) -> list[list[Encoded]]:
    """`encode` on each collection of texts, cached by the backbone's weights and the tokens."""
    backbone, encoded = model.backbone, []
    weights = hashing.fingerprint(backbone.params)
    for texts in collections:
        tokenized = tokenize(model, texts)
        key = json.dumps([weights, repr(backbone.config), backbone.pooled, [text.windows for text in tokenized]])
        compute = functools.partial(_all_features, backbone, tokenized, backbones.BULK_BUCKETS)
        encoded.append(_by_text(tokenized, feature_cache.fetch(key, compute)))
    return encoded


def _all_features(
    backbone: backbones.Backbone, texts: Sequence[TokenizedText], buckets: backbones.Buckets
) -> np.ndarray:
    windows = [window for text in texts for window in text.windows]
    starts = np.cumsum([0, *(len(window.unit_positions) for window in windows)])
    features = np.empty((starts[-1], backbone.width), np.float32)
    for index, rows in backbones.features(backbone, windows, buckets):
        features[starts[index] : starts[index + 1]] = rows
    return features


def _by_text(texts: Sequence[TokenizedText], features: np.ndarray) -> list[Encoded]:
    ends = np.cumsum([text.units for text in texts], dtype=int)
    return list(map(Encoded, texts, np.split(features, ends)))


def standardised(model: KycModel, features: np.ndarray) -> np.ndarray:
    return (features - model.scale["centre"]) / model.scale["spread"] if model.scale else features
