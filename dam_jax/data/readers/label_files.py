"""Reads plain text that is labelled by the name of its file or folder, and line-aligned parallel files."""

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


def fasttext(path: Path, context: Reading) -> Iterator[Cells]:
    """Each line starts with `__label__NAME`. doccano exports these lines as a one-column CSV file, with quoting."""
    context.notes.format = "fastText's lines"
    numbered = enumerate(files.lines(path, context.encoding), 1)
    for number, line in numbered:
        if line.startswith('"__label__'):
            while line.count('"') % 2 and len(line) <= files.MAX_LINE_LENGTH and (following := next(numbered, None)):
                line += "\n" + following[1]
            line = line.rstrip()[1:-1].replace('""', '"')
        found = FASTTEXT_LABEL.match(line)
        labels = found[1].replace("__label__", "").split() if found else []
        yield Cells(f"line {number}", line[found.end() if found else 0 :], labels if context.labelled else None)


def lines(path: Path, context: Reading, label: str | None = None) -> Iterator[Cells]:
    context.notes.format = "a text on each line" if label is None else "a file for each label"
    for number, line in enumerate(files.lines(path, context.encoding), 1):
        yield Cells(f"line {number}", line, label if context.labelled and line.strip() else None)


def rows(part: Part, context: Reading) -> Iterator[Cells]:
    if part.path.is_dir():
        return _documents(part, context)
    return _with_references(part, context) if part.references else lines(part.path, context, part.label)


def _documents(part: Part, context: Reading) -> Iterator[Cells]:
    context.notes.format = "a folder for each label, with a text in each file"
    documents = folders.documents_in(part.path)
    context.notes.skipped["notes and backups"] += len(folders.visible(part.path)) - len(documents)
    for path in documents:
        text = files.text(path, context.encoding, files.MAX_LINE_LENGTH + 1)
        if len(text) > files.MAX_LINE_LENGTH:
            raise InputError(f"{path} has over {files.MAX_LINE_LENGTH:,} characters, the limit for a text")
        yield Cells(path.name, text, part.label if context.labelled and text.strip() else None)


def join_key(text: str) -> str:
    """Ignores case, spacing and punctuation, in which even the files of one release differ."""
    return "".join(filter(str.isalnum, text.casefold()))


def _with_references(part: Part, context: Reading) -> Iterator[Cells]:
    own = [row for row in lines(part.path, context, part.label) if row.text.strip()]
    if part.path in part.references:
        own = [row._replace(text=row.text.partition("\t")[0]) for row in own]
    context.notes.columns["references"] = ", ".join(path.name for path in part.references)
    by_file = [_references_in(path, [row.text for row in own], part.path, context) for path in part.references]
    for row, references in zip(own, zip(*by_file)):
        context.notes.skipped["references that no file has"] += references.count("")
        yield row._replace(references=list(filter(None, references)))


def _references_in(path: Path, texts: Sequence[str], source: Path, context: Reading) -> list[str]:
    """Returns each text's reference, or "". Lines of the form "text<TAB>rewrite" are matched by text, not by order."""
    filled = [line for line in files.lines(path, context.encoding) if line.strip()]
    if 2 * sum("\t" in line for line in filled) > len(filled):
        rewrites = defaultdict[str, deque[str]](deque)
        for text, _, rewrite in (line.partition("\t") for line in filled):
            rewrites[join_key(text)].append(rewrite.strip())
        return [own.popleft() if (own := rewrites[join_key(text)]) else "" for text in texts]
    if path == source:
        raise InputError(f"{path} needs a text, a tab and its rewrite on each line, or a test file beside it")
    if len(filled) != len(texts):
        raise InputError(f"{path} has {len(filled)} lines, and {source.name} has {len(texts)}; they must match")
    return [line.strip() for line in filled]


def are_parallel(parts: Sequence[Part], context: Reading) -> bool:
    """Whether the files' suffixes name columns and not labels, as in train.src and train.tgt."""
    header, columns = _header(parts), context.columns
    has_text_and_label = columns.matches("text", header) and columns.matches("label", header)
    is_table = columns.pair(header) or has_text_and_label or columns.words(header) is not None
    return bool(is_table) and all(part.label and part.path.is_file() for part in parts)


def parallel_rows(parts: Sequence[Part], context: Reading, name: object) -> Iterator[Cells]:
    header, names = _header(parts), _label_names(parts[0].path.parent, context)
    layout, is_tagged = cells.layout_of(header, context, name), context.columns.words(header) is not None
    context.notes.format = "a file for each column"
    for number, row in enumerate(
        itertools.zip_longest(*(files.lines(part.path, context.encoding) for part in parts)), 1
    ):
        if not any(map(str.strip, filter(None, row))):
            yield Cells(f"line {number}", None)
        elif None in row:
            raise InputError(f"{parts[row.index(None)].path} ends before line {number}, but the file beside it goes on")
        else:
            found = layout.cells(f"line {number}", [line.split() for line in row] if is_tagged else row)
            is_named = isinstance(found.label, str) and found.label.strip() not in context.columns.renamed
            yield found._replace(label=names.get(found.label.strip(), found.label)) if is_named else found


def _header(parts: Sequence[Part]) -> list[str]:
    """Names the columns. If one of two files has the labels, the other has the texts, whatever its name."""
    names = [str(part.label) for part in parts]
    is_labels = [name.lower() in ("label", "labels", "y") for name in names]
    if sorted(is_labels) != [False, True] or {"tokens", "words"} & set(names):
        return names
    return ["label" if own else "text" for own in is_labels]


def _label_names(folder: Path, context: Reading) -> dict[str, str]:
    """Reads TweetEval's mapping.txt, of numbers and names. Its stance datasets share one in their parent folder."""
    path = next(
        (own for own in (folder / folders.MAPPING, folder.absolute().parent / folders.MAPPING) if own.is_file()), None
    )
    entries = (line.split("\t") for line in files.lines(path, context.encoding)) if path else ()
    return {own[0].strip(): own[1].strip() for own in entries if len(own) > 1 and own[0].strip().isdecimal()}
