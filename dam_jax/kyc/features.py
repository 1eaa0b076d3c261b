"""Texts as the trunk sees them, and the cache on disk that lets many heads and seeds share one pass."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.kyc import trunks
from dam_jax.kyc.model import KycModel
from dam_jax.kyc.tasks import TASKS
from dam_jax.kyc.windows import Cut
from dam_jax.training import machine


class Encoded(NamedTuple):
    cut: Cut
    features: np.ndarray  # [units, width]


def cut(model: KycModel, texts: Sequence[str]) -> list[Cut]:
    return [TASKS[model.task].cut(model.trunk, model.vocabulary, text) for text in texts]


def encode(model: KycModel, texts: Sequence[str], shapes: trunks.Shapes = trunks.BULK) -> list[Encoded]:
    cuts = cut(model, texts)
    return _by_text(cuts, _computed(model.trunk, cuts, shapes))


def encode_once(model: KycModel, corpora: Sequence[Sequence[str]]) -> list[list[Encoded]]:
    """As `encode` on each corpus, through the cache. Its key is the trunk's weights and the very tokens."""
    trunk, found = model.trunk, []
    weights, folder = trunks.fingerprint(trunk.params), machine.cache_folder() / "features"
    folder.mkdir(parents=True, exist_ok=True)
    for texts in corpora:
        cuts = cut(model, texts)
        key = json.dumps([weights, repr(trunk.config), trunk.pooled, [each.windows for each in cuts]])
        path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
        if not path.exists():
            draft = path.with_suffix(f".{os.getpid()}.npy")
            np.save(draft, _computed(trunk, cuts, trunks.BULK))
            draft.replace(path)
        found.append(_by_text(cuts, np.asarray(np.load(path, mmap_mode="r"))))
    return found


def _computed(trunk: trunks.Trunk, cuts: Sequence[Cut], shapes: trunks.Shapes) -> np.ndarray:
    windows = [window for each in cuts for window in each.windows]
    starts = np.cumsum([0, *(len(window.at) for window in windows)])
    found = np.empty((starts[-1], trunk.width), np.float32)
    for number, rows in trunks.features(trunk, windows, shapes):
        found[starts[number] : starts[number + 1]] = rows
    return found


def _by_text(cuts: Sequence[Cut], features: np.ndarray) -> list[Encoded]:
    return list(map(Encoded, cuts, np.split(features, np.cumsum([each.units for each in cuts], dtype=int))))


def standardised(model: KycModel, features: np.ndarray) -> np.ndarray:
    return (features - model.scale["centre"]) / model.scale["spread"] if model.scale else features
