"""Finding a split's file, and reading a file's lines or JSON records one at a time."""

import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dam_jax.errors import InputError


def find_split(folder: Path, split: str, suffixes: Sequence[str]) -> Path | None:
    """A corpus is a folder with a file per split, gzipped or not, or one file that serves as any split."""
    if not folder.exists():
        raise InputError(f"{folder}: no such file or folder")
    if not folder.is_dir():
        return folder
    found = [path for suffix in suffixes for gz in ("", ".gz") if (path := folder / (split + suffix + gz)).is_file()]
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
    return found[0] if found else None


def suffix_of(path: Path) -> str:
    """Looks through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """With their numbers, and without their endings."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield from ((number, line.rstrip("\n")) for number, line in enumerate(file, 1))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each JSON line, which has a "text", with its place for messages."""
    for number, line in lines(path):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f'{place}: not JSON ({error.msg}); each line should be {{"text": ...}}') from None
        if not isinstance(fields, dict) or not isinstance(fields.get("text"), str):
            raise InputError(f'{place}: needs a string under "text"')
        try:
            fields["text"].encode()
        except UnicodeEncodeError:
            raise InputError(f"{place}: the text holds half of a surrogate pair") from None
        yield place, fields


def label_in(place: str, fields: dict[str, Any]) -> str:
    if not isinstance(fields.get("label"), str | int) or not str(fields["label"]).strip():
        raise InputError(f'{place}: needs a name or a whole number under "label"')
    return str(fields["label"]).strip()
