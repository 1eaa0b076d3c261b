"""Fits the markers to the source domains, and then to a target's shots."""

from collections.abc import Sequence

import numpy as np

from dam_jax.style.classifiers import markers
from dam_jax.style.records import Example, keepable

_MARKER_ROWS_PER_SOURCE, _MARKER_SHOTS = 20_000, 200_000  # the maximum numbers of sentences to fit on


def source_markers(sources: Sequence[Sequence[Example]], label_count: int) -> markers.Markers:
    no_markers = markers.empty(label_count)
    by_source = [_fit_markers(sample(examples, _MARKER_ROWS_PER_SOURCE), no_markers) for examples in sources]
    return markers.combined(by_source) if by_source else no_markers


def shot_markers(shots: Sequence[Example], prior: markers.Markers) -> markers.Markers:
    return _fit_markers(sample(shots, _MARKER_SHOTS), prior)


def _fit_markers(examples: Sequence[Example], prior: markers.Markers) -> markers.Markers:
    sentences, labels = [example.words for example in examples], [example.label for example in examples]
    return markers.fit(sentences, labels, prior, keepable(examples))


def sample(examples: Sequence[Example], limit: int) -> list[Example]:
    """Up to `limit` examples, at random. A stride would find only one label in a file where the labels alternate."""
    numbers = np.random.default_rng(0).permutation(len(examples))[:limit]
    return [examples[number] for number in np.sort(numbers)]
