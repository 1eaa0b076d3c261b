"""Patches tensorflow-datasets to prepare a dataset without TensorFlow, and to fail quickly without a network."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from etils import epath

_RETRIES = 2  # the library's ten take over three minutes
_CONNECT_TIMEOUT, _READ_TIMEOUT = 4, 60  # seconds


class _TensorFlowShim:
    """The few TensorFlow functions that the extractor and most builders of text datasets use."""

    compat = SimpleNamespace(as_text=os.fsdecode)
    errors = SimpleNamespace(UnimplementedError=NotImplementedError, NotFoundError=FileNotFoundError)
    io = SimpleNamespace(
        gfile=SimpleNamespace(
            GFile=lambda path, mode="r": epath.Path(path).open(mode),
            exists=lambda path: epath.Path(path).exists(),
            isdir=lambda path: epath.Path(path).is_dir(),
            listdir=lambda path: [each.name for each in epath.Path(path).iterdir()],
            glob=lambda pattern: epath.backend.os_backend.glob(os.fspath(pattern)),
            walk=os.walk,
            makedirs=lambda path: epath.Path(path).mkdir(parents=True, exist_ok=True),
            copy=lambda source, target, overwrite=False: epath.Path(source).copy(target, overwrite),
        )
    )

    def __getattr__(self, name: str) -> Any:
        raise ImportError(f"its builder uses tf.{name}, so install tensorflow")


@contextlib.contextmanager
def _replaced(owner: object, **values: Any) -> Iterator[None]:
    names = vars(owner)
    before = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        for name in values:
            del names[name]
        names.update(before)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """The library has no options for this, so its private names are replaced for the duration of the block."""
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.utils import lazy_imports_utils

    open_url = functools.partial(downloader._open_url, timeout=(_CONNECT_TIMEOUT, _READ_TIMEOUT))
    shim = {} if importlib.util.find_spec("tensorflow") else {"_module": _TensorFlowShim()}
    with (
        _replaced(downloader, MAX_RETRIES=_RETRIES, _open_url=open_url),
        _replaced(lazy_imports_utils.tensorflow, **shim),
    ):
        yield
