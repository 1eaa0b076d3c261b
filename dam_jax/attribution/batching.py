"""Assigns the rows to steps, and packs each step's rows into sequences of a few bucketed shapes."""

import copy
import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dam_jax.attribution.examples import Example
from dam_jax.attribution.settings import Settings
from dam_jax.models.language.packing import Packed

_LENGTH_MULTIPLE = 8  # tokens
_LENGTH_NOISE = 0.2  # added to the lengths when sorting, so that each epoch groups the rows differently

Bins = list[list[int]]  # the rows of each packed sequence


class Shape(NamedTuple):
    length: int
    slots: int  # the number of losses per sequence: one for each scored token, and padding


class Batches(Sequence[Packed]):
    """A run's packed batches.

    A batch's mean loss is the mean over its scored tokens, and a microbatch is a sequence.
    """

    def __init__(self, examples: Sequence[Example], settings: Settings, compile_tokens: int) -> None:
        """`compile_tokens` is the cost of compiling one more shape, in tokens of training time."""
        self._examples, self._steps = examples, _steps(examples, settings)
        self._shapes = _bucketed([shape_of(examples, bins) for bins in self._steps], compile_tokens)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, number: Any) -> Any:
        batch = pack(self._examples, self._steps[number], self._shapes[number])
        is_scored = batch.targets > 0
        return batch._replace(loss_scales=is_scored * (is_scored.size / is_scored.sum()))

    def subset(self, steps: Sequence[int]) -> "Batches":
        taken = copy.copy(self)
        taken._steps, taken._shapes = [self._steps[each] for each in steps], [self._shapes[each] for each in steps]
        return taken

    @property
    def longest(self) -> int:
        return max(shape.length for shape in self._shapes)

    def slot_rows(self, number: int) -> np.ndarray:
        """The row that each of a step's losses belongs to, or -1."""
        found = np.full((len(self._steps[number]), self._shapes[number].slots), -1)
        for slots, rows in zip(found, self._steps[number]):
            repeated = np.repeat(rows, [len(self._examples[row].scored) for row in rows])
            slots[: len(repeated)] = repeated
        return found


def pack(examples: Sequence[Example], bins: Bins, shape: Shape) -> Packed:
    """Packs each bin into one sequence. The loss scales of each row's tokens sum to one."""
    tokens, positions = np.zeros((2, len(bins), shape.length), np.int32)
    targets, loss_scales = np.zeros((len(bins), shape.slots), np.int32), np.zeros((len(bins), shape.slots))
    for number, rows in enumerate(bins):
        offset = slot = 0
        for example in (examples[row] for row in rows):
            span, slots = slice(offset, offset + len(example.tokens)), slice(slot, slot + len(example.scored))
            tokens[number, span], positions[number, span] = example.tokens, np.arange(len(example.tokens))
            targets[number, slots], loss_scales[number, slots] = offset + example.scored, 1 / len(example.scored)
            offset, slot = span.stop, slots.stop
    return Packed(tokens, positions, targets, loss_scales)


def shape_of(examples: Sequence[Example], bins: Bins) -> Shape:
    length = max(sum(len(examples[row].tokens) for row in rows) for rows in bins)
    slots = max(sum(len(examples[row].scored) for row in rows) for rows in bins)
    return Shape(*(math.ceil(size / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE for size in (length, slots)))


def balanced_bins(rows: Sequence[int], lengths: np.ndarray, count: int, rng: np.random.Generator | None = None) -> Bins:
    """Splits the rows into `count` bins of similar length. The longest remaining row goes to the emptiest bin."""
    keys = lengths[rows] * (1 if rng is None else rng.lognormal(0, _LENGTH_NOISE, len(rows)))
    bins: Bins = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for row in np.asarray(rows)[np.argsort(-keys, kind="stable")].tolist():
        load, number = loads[0]
        heapq.heapreplace(loads, (load + int(lengths[row]), number))
        bins[number].append(row)
    return bins


def _steps(examples: Sequence[Example], settings: Settings) -> list[Bins]:
    """With shuffling, a step has `batch_size` rows on average, and all steps have about the same number of tokens."""
    lengths, size = np.array([len(example.tokens) for example in examples]), settings.batch_size
    usable, rng, steps = np.flatnonzero(lengths).tolist(), np.random.default_rng(settings.seed), []
    for _ in range(settings.epochs):
        groups = [usable[first : first + size] for first in range(0, len(usable), size)]
        if settings.shuffle:
            even = balanced_bins(usable, lengths, len(groups), rng)
            groups = [even[number] for number in rng.permutation(len(even))]
        steps += [balanced_bins(rows, lengths, settings.microbatches) for rows in groups]
    return steps


def _bucketed(needed: Sequence[Shape], compile_tokens: int) -> list[Shape]:
    """Assigns each step a bucket. Dynamic programming finds the buckets that minimise padding plus compile time."""
    lengths, counts = np.unique([shape.length for shape in needed], return_counts=True)
    below = np.append(0, np.cumsum(counts))
    best: list[tuple[int, list[int]]] = [(0, [])]  # entry i is the cost and the buckets for the i shortest lengths
    for end, length in enumerate(lengths.tolist(), 1):
        options = ((cost + length * (below[end] - below[start]), bucket) for start, (cost, bucket) in enumerate(best))
        cost, earlier = min(options)
        best.append((cost + compile_tokens, [*earlier, length]))
    chosen = [next(length for length in best[-1][1] if length >= shape.length) for shape in needed]
    slots = {
        bucket: max(shape.slots for shape, length in zip(needed, chosen) if length == bucket) for bucket in set(chosen)
    }
    return [Shape(length, slots[length]) for length in chosen]
