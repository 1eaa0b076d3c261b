"""A file's format by its name, and its bytes and lines, gzipped or not, within the limits on their size."""

import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dam_jax.errors import InputError

MAX_BYTES = 4 * 2**30  # unpacked
MAX_LINE_LENGTH = 2**24  # in characters; a line may be a whole book
_BEST_PACKING = 1032  # DEFLATE's
UTF8 = "utf-8"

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
    """Looks through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> str | None:
    """None where only the content can tell."""
    if (suffix := suffix_of(path)) in FOREIGN:
        advice = _CONVERSIONS.get(suffix, "unpack it, or save it as a table, JSON Lines or text")
        raise InputError(f"{path}: cannot read {suffix} files; {advice}")
    return "conll" if _CONLL.fullmatch(suffix) else _FORMATS.get(suffix)


def require_size(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} holds over {MAX_BYTES >> 30} GB, the limit for one file; take a sample of it")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """As bytes. What goes wrong while they are read becomes a message too."""
    try:
        require_size(size := path.stat().st_size, path)
        is_packed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_packed else path.open("rb") as file:
            if is_packed and size * _BEST_PACKING > MAX_BYTES:  # unpacking alone is far quicker than reading rows
                require_size(file.seek(MAX_BYTES + 1), path)
                file.seek(0)
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def _decoded(stream: IO[bytes], name: object, encoding: str | None) -> Iterator[IO[str]]:
    """A bad byte is let through, for `_checked` to find: a strict reader would not know its line."""
    try:
        decoded = io.TextIOWrapper(stream, encoding or UTF8, "surrogateescape")
    except LookupError:
        raise InputError(f"there is no encoding {encoding!r}; some are utf-8, utf-16, cp1252 and gb18030") from None
    try:
        with decoded:
            yield decoded
    except UnicodeError:
        raise _wrong_encoding(name, encoding) from None


def _wrong_encoding(place: object, encoding: str | None) -> InputError:
    """`encoding` is None for a file that no flag applies to."""
    flag = ", or name its encoding with --encoding, such as cp1252 or utf-16" if encoding else ""
    return InputError(f"{place}: not {(encoding or UTF8).upper()} text; save the file as UTF-8{flag}")


def _checked(text: str, name: object, first_line: int, encoding: str | None) -> str:
    if "\0" in text or not is_unicode(text):
        before = re.split("[\0\ud800-\udfff]", text, maxsplit=1)[0]
        line = first_line + before.count("\n")
        if is_unicode(text) and 4 * text.count("\0") < len(text):  # UTF-16 would have more
            raise InputError(f"{name}, line {line}: has a NUL character, which no text has; delete it")
        raise _wrong_encoding(f"{name}, line {line}", encoding)
    return text.removeprefix("\ufeff")  # files that were joined have a byte-order mark at each seam


def lines_in(stream: IO[bytes], name: object, encoding: str | None = None) -> Iterator[str]:
    """Without their endings. `name` is for messages."""
    with _decoded(stream, name, encoding) as decoded:
        for number in itertools.count(1):
            if not (line := decoded.readline(MAX_LINE_LENGTH + 1)):
                return
            if len(line := line.removesuffix("\n")) > MAX_LINE_LENGTH:
                raise InputError(f"{name}, line {number}: over {MAX_LINE_LENGTH:,} characters, the limit for a line")
            yield _checked(line, name, number, encoding)


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    with opened(path) as file:
        yield from lines_in(file, path, encoding)


def text(path: Path, encoding: str, most: int = -1) -> str:
    """The whole file, or its first `most` characters."""
    with opened(path) as file, _decoded(file, path, encoding) as decoded:
        return _checked(decoded.read(most), path, 1, encoding)


def chunks(path: Path, encoding: str, size: int) -> Iterator[str]:
    """The whole file, in parts of that many characters."""
    with opened(path) as file, _decoded(file, path, encoding) as decoded:
        line = 1
        while chunk := decoded.read(size):
            yield _checked(chunk, path, line, encoding)
            line += chunk.count("\n")


def is_unicode(text: str) -> bool:
    """False if it holds half of a surrogate pair."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
