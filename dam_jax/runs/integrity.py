"""Checksums of a run's learned files. They catch a changed byte or a lost file, which loading might not."""

import zlib
from collections.abc import Mapping

from etils import epath

# Logs, samples and the user's own files are left out, since they may be changed or deleted.
_FOLDERS = ("model", "reranker")
_FILES = (
    *("markers.json", "margins.json", "pairs.json", "vocabulary.json"),
    *("heads.safetensors", "discriminator.safetensors"),
)
_SUFFIXES = (".json", ".safetensors")
_MODEL_SUFFIXES = (*_SUFFIXES, ".jinja", ".model", "merges.txt", "vocab.txt")
_CHUNK = 2**24


def checksums(run: epath.Path) -> dict[str, int]:
    """Keyed by the path within the run."""
    inside = [
        f"{folder}/{path.name}" for folder in _FOLDERS if (run / folder).is_dir() for path in (run / folder).iterdir()
    ]
    names = sorted(name for name in (*inside, *_FILES) if name.endswith(_SUFFIXES) and (run / name).exists())
    return {name: _crc32(run / name) for name in names}


def of_a_model(folder: epath.Path) -> dict[str, int]:
    """The checksums of a Hugging Face model's configuration, weights and tokenizer, keyed by file name."""
    paths = sorted(path for path in folder.iterdir() if path.name.endswith(_MODEL_SUFFIXES))
    return {path.name: _crc32(path) for path in paths}


def first_damage(run: epath.Path, expected: Mapping[str, int]) -> str | None:
    for name, checksum in expected.items():
        if not (run / name).is_file():
            return f"{name} is missing"
        if _crc32(run / name) != checksum:
            return f"{name} is not as it was written"
    return None


def _crc32(path: epath.Path) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            total = zlib.crc32(chunk, total)
    return total
