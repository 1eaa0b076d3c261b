"""Sentence embeddings from a frozen encoder, with an LRU cache in memory.

Fitting the reranker, choosing sentences, filtering drafts and ranking rewrites all embed the same sentences, and so do
a process's other runs on the same data. On a CPU that would take as long as their gradient steps.
"""

import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import cachetools
import jax
import numpy as np

from dam_jax import models
from dam_jax.models.frozen import reading
from dam_jax.models.weights import hashing

_CACHE_BYTES = 2**27
_cache = cachetools.LRUCache[tuple[Hashable, str], np.ndarray](_CACHE_BYTES, getsizeof=lambda vector: vector.nbytes)
_cache_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    model: models.Pretrained

    @functools.cached_property
    def _fingerprint(self) -> str:
        """By content, since each run folder has its own copy of the encoder."""
        described = repr(self.model.config) + self.model.tokenizer.to_str()
        return hashing.fingerprint([bytearray(described.encode()), self.model.params])

    def embed(self, texts: Sequence[str], dtype: Any = None) -> np.ndarray:
        """The mean of the last layer's states, as `[texts, width]`."""
        computed_by = self._fingerprint, dtype, jax.default_matmul_precision.value, jax.enable_x64.value
        with _cache_lock:
            found = {text: _cache[computed_by, text] for text in texts if (computed_by, text) in _cache}
        if missing := [text for text in dict.fromkeys(texts) if text not in found]:
            # Each row is copied, or a cached one would keep its whole batch in memory.
            found.update(zip(missing, map(np.copy, reading.pooled(self.model, missing, dtype).mean)))
            with _cache_lock:
                _cache.update({(computed_by, text): found[text] for text in missing})
        return np.stack([found[text] for text in texts])
