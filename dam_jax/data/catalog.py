"""`tfds:NAME`: a dataset of tensorflow-datasets, read without TensorFlow."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

from dam_jax.data.columns import Columns
from dam_jax.data.tables import Cells
from dam_jax.errors import InputError

PREFIX = "tfds:"
# So that the catalogue's sentiment sets agree with one another.
_LABELS = {"yelp_polarity_reviews": ["negative", "positive"], "imdb_reviews": ["negative", "positive"]}
_WORDS, _TAGS = "tokens", ("ner", "ner_tags", "tags")
_BREAKS = re.compile(r"<br ?/?>|\\n")  # as IMDB's and Yelp's releases spell them


@functools.lru_cache(maxsize=8)
def splits(name: str) -> dict[str, Any]:
    """The first call on a machine downloads and prepares the dataset, in TFDS_DATA_DIR."""
    import tensorflow_datasets as tfds
    import tensorflow_datasets.text

    try:
        with contextlib.redirect_stdout(sys.stderr):  # it prints its progress
            return {str(split): source for split, source in tfds.data_source(name).items()}
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"{PREFIX}{name}: tensorflow-datasets has no such dataset, nor has TFDS_DATA_DIR") from None
    except Exception as error:  # a builder may raise anything, and so may its download
        raise InputError(f"cannot get {PREFIX}{name}: {' '.join(str(error).split())[:300]}") from error


def _features(name: str, split: str) -> Any:
    return splits(name)[split].dataset_info.features


def is_tagged(name: str, split: str) -> bool:
    return _WORDS in _features(name, split)


def sentences(name: str, split: str, columns: Columns, tagged: bool) -> Iterator[tuple[list[str], list[str]]]:
    """As `conll.sentences`."""
    features = _features(name, split)
    column = next((each for each in columns.label or _TAGS if each in features), None)
    if tagged and column is None:
        raise InputError(f"{PREFIX}{name} has no feature {' or '.join(columns.label or _TAGS)}; see --label-column")
    names = getattr(features[column], "names", None) if tagged else None
    for row in splits(name)[split]:
        tags = [names[tag] if names else tag.decode() for tag in row[column]] if tagged else []
        if len(row[_WORDS]):  # CoNLL-2003 has an empty sentence for each document
            yield [word.decode() for word in row[_WORDS]], tags


def cells(name: str, split: str, columns: Columns, labelled: bool) -> Iterator[Cells]:
    features = _features(name, split)
    header, place = sorted(features.keys()), PREFIX + name
    text = header[columns.find("text", header, place)]
    label = header[columns.find("label", header, place)] if labelled else None
    names = label and (_LABELS.get(re.split("[/:]", name)[0]) or getattr(features[label], "names", None))
    for number, row in enumerate(splits(name)[split], 1):
        words, answer = _plain(row[text]), _plain(row.get(label))
        if isinstance(words, str):
            words = _BREAKS.sub("\n", words).replace('""', '"')
        yield Cells(f"row {number}", words, (names[answer] if answer >= 0 else None) if names else answer)


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
