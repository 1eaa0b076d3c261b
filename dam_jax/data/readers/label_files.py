"""Plain text whose label is the name of its file or folder, and files whose lines go together."""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from dam_jax.data.disk import files, folders
from dam_jax.data.disk.folders import Part
from dam_jax.data.rows import cells
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Reading
from dam_jax.errors import InputError

FASTTEXT_LABEL = re.compile(r'"?((?:__label__\S+[ \t]+)+)')


def fasttext(path: Path, reading: Reading) -> Iterator[Cells]:
    """Each line opens with its labels. doccano writes these lines as a CSV file of one column, with its quotes."""
    reading.notes.format = "fastText's lines"
    every = enumerate(files.lines(path, reading.encoding), 1)
    for number, line in every:
        if line.startswith('"__label__'):
            while line.count('"') % 2 and len(line) <= files.MAX_LINE_LENGTH and (following := next(every, None)):
                line += "\n" + following[1]
            line = line.rstrip()[1:-1].replace('""', '"')
        found = FASTTEXT_LABEL.match(line)
        labels = found[1].replace("__label__", "").split() if found else []
        yield Cells(f"line {number}", line[found.end() if found else 0 :], labels if reading.labelled else None)


def lines(path: Path, reading: Reading, label: str | None = None) -> Iterator[Cells]:
    reading.notes.format = "a text on each line" if label is None else "a file for each label"
    for number, line in enumerate(files.lines(path, reading.encoding), 1):
        yield Cells(f"line {number}", line, label if reading.labelled and line.strip() else None)


def rows(part: Part, reading: Reading) -> Iterator[Cells]:
    if part.path.is_dir():
        return _documents(part, reading)
    return _with_references(part, reading) if part.references else lines(part.path, reading, part.label)


def _documents(part: Part, reading: Reading) -> Iterator[Cells]:
    reading.notes.format = "a folder for each label, with a text in each file"
    documents = folders.documents_in(part.path)
    reading.notes.skipped["notes and backups"] += len(folders.visible(part.path)) - len(documents)
    for path in documents:
        text = files.text(path, reading.encoding, files.MAX_LINE_LENGTH + 1)
        if len(text) > files.MAX_LINE_LENGTH:
            raise InputError(f"{path} has over {files.MAX_LINE_LENGTH:,} characters, the limit for a text")
        yield Cells(path.name, text, part.label if reading.labelled and text.strip() else None)


def join_key(text: str) -> str:
    """Releases differ in case and spacing, even between their own files."""
    return "".join(filter(str.isalnum, text.casefold()))


def _with_references(part: Part, reading: Reading) -> Iterator[Cells]:
    own = [row for row in lines(part.path, reading, part.label) if row.text.strip()]
    if part.path in part.references:
        own = [row._replace(text=row.text.partition("\t")[0]) for row in own]
    reading.notes.columns["references"] = ", ".join(path.name for path in part.references)
    by_file = [_references_in(path, [row.text for row in own], part.path, reading) for path in part.references]
    for row, references in zip(own, zip(*by_file)):
        reading.notes.skipped["references that no file has"] += references.count("")
        yield row._replace(references=list(filter(None, references)))


def _references_in(path: Path, texts: Sequence[str], source: Path, reading: Reading) -> list[str]:
    """One for each text, or "". Lines of a text, a tab and its rewrite are joined by text: their order may differ."""
    filled = [line for line in files.lines(path, reading.encoding) if line.strip()]
    if 2 * sum("\t" in line for line in filled) > len(filled):
        rewrites = defaultdict[str, deque[str]](deque)
        for text, _, rewrite in (line.partition("\t") for line in filled):
            rewrites[join_key(text)].append(rewrite.strip())
        return [own.popleft() if (own := rewrites[join_key(text)]) else "" for text in texts]
    if path == source:
        raise InputError(f"{path} needs a text, a tab and its rewrite on each line, or a test file beside it")
    if len(filled) != len(texts):
        raise InputError(f"{path} has {len(filled)} lines, and {source.name} has {len(texts)}; they must go together")
    return [line.strip() for line in filled]


def are_columns(parts: Sequence[Part], reading: Reading) -> bool:
    """Whether the endings name a table's columns and not labels, as in train.src and train.tgt."""
    header, columns = _header(parts), reading.columns
    has_text_and_label = columns.matches("text", header) and columns.matches("label", header)
    is_table = columns.pair(header) or has_text_and_label or columns.words(header) is not None
    return bool(is_table) and all(part.label and part.path.is_file() for part in parts)


def side_by_side(parts: Sequence[Part], reading: Reading, name: object) -> Iterator[Cells]:
    header, names = _header(parts), _label_names(parts[0].path.parent, reading)
    layout, is_tagged = cells.layout_of(header, reading, name), reading.columns.words(header) is not None
    reading.notes.format = "a file for each column"
    for number, row in enumerate(
        itertools.zip_longest(*(files.lines(part.path, reading.encoding) for part in parts)), 1
    ):
        if not any(map(str.strip, filter(None, row))):
            yield Cells(f"line {number}", None)
        elif None in row:
            raise InputError(f"{parts[row.index(None)].path} ends before line {number}, but the file beside it goes on")
        else:
            found = layout.cells(f"line {number}", [line.split() for line in row] if is_tagged else row)
            is_named = isinstance(found.label, str) and found.label.strip() not in reading.columns.renamed
            yield found._replace(label=names.get(found.label.strip(), found.label)) if is_named else found


def _header(parts: Sequence[Part]) -> list[str]:
    """Beside a file of labels, a single other has the texts, whatever it is called."""
    names = [str(part.label) for part in parts]
    is_labels = [name.lower() in ("label", "labels", "y") for name in names]
    if sorted(is_labels) != [False, True] or {"tokens", "words"} & set(names):
        return names
    return ["label" if own else "text" for own in is_labels]


def _label_names(folder: Path, reading: Reading) -> dict[str, str]:
    """TweetEval's mapping.txt has a number, a tab and a name on each line. Its stance topics share one, a folder up."""
    path = next(
        (own for own in (folder / folders.MAPPING, folder.absolute().parent / folders.MAPPING) if own.is_file()), None
    )
    entries = (line.split("\t") for line in files.lines(path, reading.encoding)) if path else ()
    return {own[0].strip(): own[1].strip() for own in entries if len(own) > 1 and own[0].strip().isdecimal()}
