"""Reads a file whose rows are texts, prompts with completions, or chats."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dam_jax.data import Columns, Corpus, corpora, documents, whole_rows
from dam_jax.data.disk import files
from dam_jax.data.readers.tables import Untyped
from dam_jax.data.rows.reading import Notes, Reading
from dam_jax.errors import InputError

_CHATS = "messages", "conversations", "conversation"
_PAIRS = [
    (prompt, completion)
    for prompt in ("prompt", "instruction", "question", "input", "source")
    for completion in ("completion", "response", "output", "answer", "target")
]
_TEXTS = "text", "content", "sentence", "review", "body"
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's

Message = dict[str, Any]


class ColumnNames(NamedTuple):
    """The column names that the user gave. If there is a prompt, `text` names the completion's column."""

    text: Sequence[str] = ()
    prompt: Sequence[str] = ()


class Row(NamedTuple):
    location: str
    fields: dict[str, Any]  # all its columns, to be written back
    prompt: str | list[Message] = ""  # which is not scored
    content: str | list[Message] = ""


def read(corpus: Corpus, split: str, names: ColumnNames) -> list[Row]:
    """Empty rows are kept, so that the scores line up with the file. Only trailing ones are dropped."""
    whole_rows.require_one_table(corpus)
    # The readers locate a table's header by looking for one of the requested columns.
    usual = *_CHATS, "completion", "text", *dict.fromkeys(completion for _, completion in _PAIRS), *_TEXTS
    is_plain = not any(names) and Path(corpus.location).is_file() and not files.format_of(Path(corpus.location))
    columns = Columns(() if is_plain else names.text or tuple(dict.fromkeys(usual)))
    found = corpora.need_split(dataclasses.replace(corpus, columns=columns), split)
    reading = Reading(columns, corpus.encoding, labelled=False, notes=Notes(), keeps_fields=True)
    rows = [
        _row(
            f"{name}, {cells.place}",
            cells.fields or {"text": _line(cells.text)},
            names if cells.fields else ColumnNames(),
        )
        for name, source in documents.sources(found, reading)
        for cells in source
        if cells.text is not None or (cells.fields and not _is_a_line_of_spaces(cells.fields))
    ]
    while rows and all(map(_is_blank, rows[-1].fields.values())):
        rows.pop()
    if not rows:
        raise InputError(f"{found} has no rows")
    return rows


def _line(text: Any) -> Any:
    return Untyped(text) if isinstance(text, str) else text


def _is_blank(cell: Any) -> bool:
    """Whether a cell is missing, or blank in a format without types. An empty string in JSON counts as a value."""
    return cell is None or (isinstance(cell, Untyped) and not cell.strip())


def _is_a_line_of_spaces(fields: dict[str, Any]) -> bool:
    first, *others = fields.values()
    return isinstance(first, Untyped) and _is_blank(first) and all(cell is None for cell in others)


def _row(location: str, fields: dict[str, Any], names: ColumnNames) -> Row:
    header = list(fields)

    def cell(*wanted: str) -> Any:
        """Returns None if there is no such column, and an empty string if the cell is empty."""
        columns = Columns(wanted)
        found = columns.matches("text", header) or [i for i in columns.numbers("text") if i < len(header)]
        return _content(fields[header[found[0]]], f"{location}, {header[found[0]]}") if found and wanted else None

    if any(names):
        prompt = cell(*names.prompt) if names.prompt else ""
        content = cell(*names.text or (*(completion for _, completion in _PAIRS), *_TEXTS))
        if prompt is None or content is None:
            raise InputError(f"{location}: has no column {(names.prompt if prompt is None else names.text)[0]!r}")
        return _joined(location, fields, prompt, content)
    if (messages := cell(*_CHATS)) is not None:
        if messages and isinstance(messages, str):
            raise InputError(f'{location}: the messages must be a list of {{"role": ..., "content": ...}}')
        return Row(location, fields, "", messages)
    plain = {name.strip().lower() for name in header}
    if pair := next((pair for pair in _PAIRS if plain.issuperset(pair)), None):
        prompt = cell(pair[0])
        if pair[0] == "instruction" and isinstance(prompt, str) and isinstance(more := cell("input"), str) and more:
            prompt += "\n\n" + more
        return _joined(location, fields, prompt, cell(pair[1]))
    if (text := cell(*_TEXTS)) is None:
        raise InputError(f"{location}: has no prompt for its completion; name that column with --prompt-column")
    if plain & {"completion", "prompt"}:
        raise InputError(f"{location}: has a text and half of a pair; choose with --text-column and --prompt-column")
    return Row(location, fields, "", text)


def _joined(location: str, fields: dict[str, Any], prompt: Any, content: Any) -> Row:
    """If one side is a chat and the other a string, the string becomes one turn."""
    if content and isinstance(prompt, list) and isinstance(content, str):
        content = [{"role": "assistant", "content": content}]
    if prompt and isinstance(content, list) and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return Row(location, fields, prompt, content)


def _content(cell: Any, location: str) -> str | list[Message]:
    """Parses a cell. A CSV file or a spreadsheet holds a chat as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and ('"role"' in cell or '"from"' in cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return str(cell)
    if not files.is_unicode(json.dumps(cell, ensure_ascii=False, default=str)):
        raise InputError(f"{location}: has half of a character, such as \\ud83d; delete it")
    if isinstance(cell, list):
        return [_message(each, location) for each in cell]
    if isinstance(cell, Mapping):
        raise InputError(f"{location}: needs a text or a list of messages, but is an object")
    return "" if cell is None or cell != cell else str(cell)


def _message(given: Any, location: str) -> Message:
    if isinstance(given, Mapping) and isinstance(given.get("from"), str) and "value" in given:
        return {"role": _ROLES.get(given["from"], given["from"]), "content": given["value"]}
    if not (isinstance(given, Mapping) and isinstance(given.get("role"), str)):
        raise InputError(f'{location}: each message must be {{"role": ..., "content": ...}}')
    # Parquet fills in a None for each key that any message has.
    return {"content": ""} | {name: value for name, value in given.items() if value is not None}
