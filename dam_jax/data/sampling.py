"""Samples rows for batches and tasks. A draw depends only on its generator, so a resumed run repeats it."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.domains import Row

META_TRAIN_DOMAINS = 2  # as in the DAML-ATM paper


def draw_shots(rows: Sequence[Row], count: int, seed: int) -> list[int]:
    """Returns the indices of `count` rows, balanced across labels. A larger count extends a smaller one's sample."""
    order = np.random.default_rng(seed).permutation(len(rows))
    grouped = sorted(order.tolist(), key=lambda number: rows[number].label)
    return [grouped[index] for index in by_turns([rows[number].label for number in grouped])[:count]]


def by_turns(labels: Sequence[Hashable]) -> list[int]:
    """Returns the indices in round-robin order of their labels. A label that runs out is skipped."""
    counters = defaultdict[Hashable, Iterator[int]](itertools.count)
    return np.argsort([next(counters[label]) for label in labels], kind="stable").tolist()


class Pool(NamedTuple):
    """One domain's rows, grouped by length bucket and label: `cells[bucket][label]` holds their indices."""

    cells: list[list[np.ndarray]]

    @classmethod
    def of(cls, lengths: Sequence[int], labels: Sequence[int], buckets: Sequence[int]) -> "Pool":
        """Puts each row in the shortest bucket that holds it. Longer rows are left out."""
        bucket_of, label_of = np.searchsorted(buckets, lengths), np.asarray(labels)
        present = np.unique(label_of)
        return cls([[np.flatnonzero((bucket_of == b) & (label_of == y)) for y in present] for b in range(len(buckets))])

    @classmethod
    def merged(cls, pools: Sequence["Pool"], rows: Sequence[int]) -> "Pool":
        """Merges domains with the same labels, as if their rows were concatenated. `rows` has each one's row count."""
        starts = np.cumsum([0, *rows[:-1]])
        buckets = zip(*(pool.cells for pool in pools))
        return cls([[np.concatenate([*map(np.add, cells, starts)]) for cells in zip(*bucket)] for bucket in buckets])

    @property
    def sizes(self) -> np.ndarray:
        """Rows per bucket and label."""
        return np.array([[len(cell) for cell in bucket] for bucket in self.cells])

    def draw(self, bucket: int, count: int, rng: np.random.Generator) -> list[int]:
        """Samples rows that fit `bucket`, balanced across labels. If it has too few, shorter buckets are used too."""
        labels = np.resize(rng.permutation(len(self.cells[0])), count)
        chosen = np.empty(count, int)
        for label in np.unique(labels):
            wanted = int((labels == label).sum())
            rows = self.cells[bucket][label]
            if len(rows) < wanted:
                rows = np.concatenate([shorter[label] for shorter in self.cells[: bucket + 1]])
            chosen[labels == label] = rng.choice(rows, wanted, replace=len(rows) < wanted)
        return chosen.tolist()


def draw_bucket(pools: Sequence[Pool], rng: np.random.Generator) -> int:
    """Samples one length bucket for a whole step, in proportion to the rows in each.

    The bucket is raised if necessary, so that every domain has a row of every label that fits it.
    """
    probabilities = np.mean([pool.sizes.sum(1) / pool.sizes.sum() for pool in pools], axis=0)
    shortest = max(int((pool.sizes > 0).argmax(0).max()) for pool in pools)
    return max(shortest, int(rng.choice(len(probabilities), p=probabilities)))


def domains_in_turn(domains: int, groups: int, rng: np.random.Generator) -> list[int]:
    """Assigns a domain to each group, by cycling through a random permutation of the domains."""
    return np.resize(rng.permutation(domains), groups).tolist()


def daml_domains(domains: int, tasks: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Returns each task's (support domain, query domain), as in DAML.

    The domains are split at random into meta-train and meta-validation domains, and the tasks cycle through each side.
    A single domain, such as MAML's pooled data, serves as both.
    """
    if domains == 1:
        return [(0, 0)] * tasks
    meta_train, meta_validation = np.split(rng.permutation(domains), [min(META_TRAIN_DOMAINS, domains - 1)])
    return list(zip(np.resize(meta_train, tasks).tolist(), np.resize(meta_validation, tasks).tolist()))
