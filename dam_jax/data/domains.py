"""A domain's labelled sentences, read from JSON Lines."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.errors import InputError

_SUFFIXES = (".jsonl", ".jsonl.gz")


class Row(NamedTuple):
    text: str
    label: str
    references: tuple[str, ...] = ()


def find_split(domain: Path, split: str) -> Path | None:
    """A domain is a folder with a file per split, or one file that serves as any split."""
    if not domain.exists():
        raise InputError(f"{domain}: no such file or folder")
    if not domain.is_dir():
        return domain
    found = [path for suffix in _SUFFIXES if (path := domain / (split + suffix)).is_file()]
    if len(found) > 1:
        raise InputError(f"{domain} has both {found[0].name} and {found[1].name}; keep one")
    return found[0] if found else None


def read_split(domain: Path, split: str) -> list[Row]:
    path = find_split(domain, split)
    if path is None:
        raise InputError(f"{domain} has no {' or '.join(split + suffix for suffix in _SUFFIXES)}")
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            rows = [_parse(line, path, number) for number, line in enumerate(file, 1) if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def _parse(line: str, path: Path, number: int) -> Row:
    def wrong(cause: str) -> InputError:
        return InputError(f"{path}, line {number}: {cause}")

    try:
        fields: Any = json.loads(line)
    except json.JSONDecodeError as error:
        raise wrong(f'not JSON ({error.msg}); each line should be {{"text": ..., "label": ...}}') from None
    if not isinstance(fields, dict) or not isinstance(fields.get("text"), str):
        raise wrong('needs a string under "text"')
    if not isinstance(fields.get("label"), str | int) or not str(fields["label"]).strip():
        raise wrong('needs a name or a whole number under "label"')
    references = fields.get("references") or []
    if not isinstance(references, list) or not all(isinstance(text, str) for text in references):
        raise wrong('"references" must be a list of strings')
    try:
        fields["text"].encode()
    except UnicodeEncodeError:
        raise wrong("the text holds half of a surrogate pair") from None
    return Row(fields["text"], str(fields["label"]).strip(), tuple(references))


def read_lines(stream: Iterable[bytes], name: object) -> Iterator[str]:
    """Plain text, a line at a time. `name` is for the message."""
    for number, line in enumerate(stream, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"{name}, line {number}: not UTF-8 text") from None


def one_per_row(lines: Sequence[str], rows: int, name: object, limited: bool = False) -> list[str]:
    """A system's outputs for `rows` rows. Blank lines may follow; with `limited`, any may."""
    if len(lines) < rows or (not limited and any(map(str.strip, lines[rows:]))):
        raise InputError(f"{name}: {len(lines)} lines for {rows} rows; there must be one for each, in order")
    return list(lines[:rows])


def labels_of(rows: Sequence[Row]) -> list[str]:
    return sorted({row.label for row in rows})


def fingerprint(rows: Sequence[Row]) -> str:
    """Of the rows, not the bytes: compressing or moving a file does not change it."""
    return hashlib.sha256(json.dumps([(row.text, row.label) for row in rows]).encode()).hexdigest()[:16]
