"""Chooses a held-out set for a file that has no test split, and detects texts that were seen in training."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from dam_jax.data.text import word_rules

SHARE = 0.1
_MIN_TEXTS = 10  # nothing is held out of a file with fewer distinct texts
_MAX_HELD = 2000  # distinct texts
_SEED = b"dam-jax 8"  # fixed, so that runs on one file are comparable and none trains on another's test rows

Row = TypeVar("Row")


def key(text: str) -> int:
    """Hashes a text, ignoring case and spacing."""
    plain = "".join(word_rules.composed(text.casefold()).split())
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8, key=_SEED).digest())


def keys(texts: Iterable[str]) -> set[int]:
    return set(map(key, texts))


def divide(
    rows: Sequence[Row], texts: Iterable[str], labels: Iterable[Collection[str]], share: float
) -> tuple[list[Row], list[Row]]:
    """Returns the training rows and the held-out rows, each in their original order.

    The split is stratified by label, and is decided by the texts' hashes, so it does not depend on the order of the
    rows. Duplicates of a text fall on the same side, and every label keeps at least one training row.
    """
    row_keys, labels_by_key = list(map(functools.lru_cache(1)(key), texts)), defaultdict[int, set[str]](set)
    for text_key, row_labels in zip(row_keys, labels):
        labels_by_key[text_key].update(row_labels)
    if not share or len(labels_by_key) < _MIN_TEXTS:
        return list(rows), []
    share, groups = min(share, _MAX_HELD / len(labels_by_key)), defaultdict[str, list[int]](list)
    for text_key in sorted(labels_by_key):
        groups[min(labels_by_key[text_key], default="")].append(text_key)
    held = {text_key for group in groups.values() for text_key in group[: max(1, round(share * len(group)))]}
    training_labels = {
        label for text_key, row_labels in labels_by_key.items() if text_key not in held for label in row_labels
    }
    held = {text_key for text_key in held if labels_by_key[text_key] <= training_labels}
    kept = [row for row, text_key in zip(rows, row_keys) if text_key not in held]
    return kept, [row for row, text_key in zip(rows, row_keys) if text_key in held]
