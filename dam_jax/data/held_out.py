"""Keeps scores on unseen rows: which rows of a file without a test split are held out, and whether two are the same."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from dam_jax.data.text import word_rules

SHARE = 0.1
_MIN_TEXTS, _MAX_HELD = 10, 2000  # distinct ones: in a file that gives any, and that it gives
_SEED = b"dam-jax 8"  # the same for every run, so that runs on one file compare, and none learns another's test rows

Row = TypeVar("Row")


def key(text: str) -> int:
    """The same for texts that differ only in case or spacing."""
    plain = "".join(word_rules.composed(text.casefold()).split())
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8, key=_SEED).digest())


def keys(texts: Iterable[str]) -> set[int]:
    return set(map(key, texts))


def divide(
    rows: Sequence[Row], texts: Iterable[str], labels: Iterable[Collection[str]], share: float
) -> tuple[list[Row], list[Row]]:
    """The rows to train on and those to score, each in their order. The choice does not depend on that order.

    Copies of a text stay together, each label gives its share, and none is held out altogether.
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
