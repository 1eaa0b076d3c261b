"""Opens files, gzipped or not, within the limits on their size, and names their format from their suffix."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dam_jax.errors import InputError

MAX_BYTES = 4 * 2**30  # after decompression
MAX_LINE_LENGTH = 2**24  # in characters; a line may be a whole book
_MAX_COMPRESSION_RATIO = 1032  # the most that DEFLATE can reach
UTF8 = "utf-8"
_BOM = "\ufeff"

_CONVERSIONS = {
    ".ann": "convert brat's standoff files to CoNLL with its tools/anntoconll.py, into another folder",
    ".spacy": "write doc.to_json() of each of the DocBin's documents as a line of a .jsonl file",
}
FOREIGN = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".pdf", ".docx", ".pkl", *_CONVERSIONS)
_CONLL = re.compile(r"\.(?:\w+_)?(?:conll\w*|iob[12]?|bio(?:es)?|bmes)")
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".arrow"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "spreadsheet"),
}


def suffix_of(path: Path) -> str:
    """Returns the suffix in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_supported(path: Path) -> None:
    """Refuses a format that has no reader, and says how to convert it."""
    if (suffix := suffix_of(path)) in FOREIGN:
        advice = _CONVERSIONS.get(suffix, "unpack it, or save it as a table, JSON Lines or text")
        raise InputError(f"{path}: cannot read {suffix} files; {advice}")


def format_of(path: Path) -> str | None:
    """Returns the format that the suffix names, or None if it must be sniffed from the content."""
    require_supported(path)
    suffix = suffix_of(path)
    return "conll" if _CONLL.fullmatch(suffix) else _FORMATS.get(suffix)


def require_size(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} holds over {MAX_BYTES >> 30} GB, the limit for one file; take a sample of it")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Opens a file as decompressed bytes. An I/O error inside the block becomes an `InputError`."""
    try:
        require_size(size := path.stat().st_size, path)
        is_gzipped = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_gzipped else path.open("rb") as file:
            # Decompressing is far faster than parsing, so a file that may be too large is measured first.
            if is_gzipped and size * _MAX_COMPRESSION_RATIO > MAX_BYTES:
                require_size(file.seek(MAX_BYTES + 1), path)
                file.seek(0)
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _decoded(stream: IO[bytes], name: object, encoding: str | None, size: int) -> Iterator[str]:
    """Yields each line with its ending, and a longer line in pieces of `size` characters.

    `encoding` is None for a UTF-8 file that `--encoding` does not apply to.
    """
    advice = "save the file as UTF-8" + (", or pass --encoding, such as cp1252 or utf-16" if encoding else "")
    try:
        decoded = io.TextIOWrapper(stream, encoding or UTF8)
    except LookupError:
        raise InputError(f"--encoding: there is no encoding {encoding!r}; try utf-8, utf-16 or cp1252") from None
    number = 1
    try:
        with decoded:
            while line := decoded.readline(size):
                if "\0" in line:
                    raise InputError(f"{name}, line {number}: has a NUL character; delete it, or {advice}")
                yield line
                number += line.endswith("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # the decoder reads a block ahead of the current line
            number += len(error.object[: error.start + 1].splitlines()) - 1
        raise InputError(f"{name}, line {number}: not {(encoding or UTF8).upper()} text; {advice}") from None


def lines_in(stream: IO[bytes], name: object, encoding: str | None = None) -> Iterator[str]:
    """Yields a stream's lines without their endings. Error messages call the stream `name`."""
    for number, line in enumerate(_decoded(stream, name, encoding, MAX_LINE_LENGTH + 1), 1):
        if len(line := line.removesuffix("\n")) > MAX_LINE_LENGTH:
            raise InputError(f"{name}, line {number}: over {MAX_LINE_LENGTH:,} characters, the limit for a line")
        yield line.removeprefix(_BOM)  # concatenated files have one where each of them began


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with opened(path) as file:
        yield from lines_in(file, path, encoding)


def chunks(path: Path, encoding: str, size: int) -> Iterator[str]:
    """Yields the whole file, at least `size` characters at a time. Unlike `lines`, it allows lines of any length."""
    with opened(path) as file:
        chunk = io.StringIO()
        for line in _decoded(file, path, encoding, size):
            chunk.write(line)
            if chunk.tell() >= size:
                yield chunk.getvalue().removeprefix(_BOM)
                chunk = io.StringIO()
        yield chunk.getvalue().removeprefix(_BOM)


def text(path: Path, encoding: str, max_length: int) -> str:
    """Returns the file's first `max_length` characters."""
    return next(chunks(path, encoding, max_length))[:max_length]


def is_unicode(text: str) -> bool:
    """False if the text has a lone surrogate, which JSON can spell but UTF-8 cannot encode."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
