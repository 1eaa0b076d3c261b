"""A file's bytes and lines, gzipped or not, within the limits on their size."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dam_jax.errors import InputError

MOST_BYTES = 4 * 2**30  # unpacked
LONGEST_LINE = 2**24  # in characters; a line may be a whole book
_BEST_PACKING = 1032  # DEFLATE's


def suffix_of(path: Path) -> str:
    """Looks through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_size(size: int, name: object) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{name} holds over {MOST_BYTES >> 30} GB, the limit for one file; take a sample of it")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """As bytes. What goes wrong while they are read becomes a message too."""
    try:
        require_size(size := path.stat().st_size, path)
        is_packed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_packed else path.open("rb") as file:
            if is_packed and size * _BEST_PACKING > MOST_BYTES:  # unpacking alone is far quicker than reading rows
                require_size(file.seek(MOST_BYTES + 1), path)
                file.seek(0)
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def lines_in(stream: IO[bytes], name: object) -> Iterator[str]:
    """Without their endings. `name` is for messages."""
    with io.TextIOWrapper(stream, "utf-8", "surrogateescape") as text:  # a strict reader would not know the line
        for number in itertools.count(1):
            if not (line := text.readline(LONGEST_LINE + 1)):
                return
            if len(line := line.removesuffix("\n")) > LONGEST_LINE:
                raise InputError(f"{name}, line {number}: over {LONGEST_LINE:,} characters, the limit for a line")
            if "\0" in line or not is_unicode(line):
                raise InputError(f"{name}, line {number}: not UTF-8 text; save the file as UTF-8")
            yield line.removeprefix("\ufeff")  # files that were joined have a byte-order mark at each seam


def lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from lines_in(file, path)


def is_unicode(text: str) -> bool:
    """False if it holds half of a surrogate pair."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
