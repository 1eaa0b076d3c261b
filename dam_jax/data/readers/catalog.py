"""Reads `tfds:NAME`, a dataset of tensorflow-datasets, without TensorFlow."""

import contextlib
import functools
import importlib.util
import re
import sys
from collections.abc import Iterator
from typing import Any

from dam_jax.data.readers import memory
from dam_jax.data.rows import cells
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

PREFIX = "tfds:"
# These datasets name their labels differently. With the same names, they can be trained on together.
_LABELS = {"yelp_polarity_reviews": ["negative", "positive"], "imdb_reviews": ["negative", "positive"]}
_BREAKS = re.compile(r"<br ?/?>|\\n")  # as IMDB's and Yelp's releases spell them


@functools.lru_cache(maxsize=8)
def splits(name: str) -> dict[str, Any]:
    """Returns the data sources by split. The first call on a machine downloads the dataset into TFDS_DATA_DIR."""
    import requests
    import tensorflow_datasets as tfds
    import tensorflow_datasets.text

    from dam_jax.data.readers import tfds_setup

    # Its default format needs a package that macOS and Windows lack.
    options = None if importlib.util.find_spec("array_record") else {"file_format": "parquet"}
    try:
        with contextlib.redirect_stdout(sys.stderr), tfds_setup.patched():  # it prints its progress
            return {str(split): source for split, source in tfds.data_source(name, builder_kwargs=options).items()}
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"{PREFIX}{name}: tensorflow-datasets has no such dataset, nor has TFDS_DATA_DIR") from None
    except requests.ConnectionError as error:
        cause = f"it is not in TFDS_DATA_DIR, and {getattr(error.request, 'url', 'its server')} cannot be reached"
        raise InputError(f"cannot get {PREFIX}{name}: {cause}; check the network") from error
    except Exception as error:  # a builder may raise anything, and so may its download
        cause = " ".join(str(error).split())[:300]
        advice = "; if tfds.load prepared it, use another TFDS_DATA_DIR" * ("tfrecord" in str(error).lower())
        raise InputError(f"cannot get {PREFIX}{name}: {cause}{advice}") from error


def rows(name: str, split: str, context: Reading) -> Iterator[Cells]:
    source, context.notes.format = splits(name)[split], "tensorflow-datasets"
    features = source.dataset_info.features
    header = sorted(features.keys())
    layout, names = cells.layout_of(header, context, PREFIX + name), list[str]()
    if layout.label is not None:
        names = _LABELS.get(re.split("[/:]", name)[0]) or getattr(features[header[layout.label]], "names", [])
    for number, row in enumerate(source, 1):
        found = layout.cells(f"row {number}", [_decoded(memory.plain(row[column])) for column in header])
        text = _BREAKS.sub("\n", found.text).replace('""', '"') if isinstance(found.text, str) else found.text
        yield found._replace(text=text, label=cells.named(found.label, names, context))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
