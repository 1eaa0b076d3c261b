"""Reads CoNLL files: a word and its entity tag on each line, and an empty line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dam_jax.data.disk import files
from dam_jax.data.rows import tags
from dam_jax.data.rows.cells import Cells
from dam_jax.data.rows.reading import Notes, Reading
from dam_jax.errors import InputError

_BRACKETS = re.compile(r"(?:\(([^()*]+))?(\*?)(\)?)")  # (ORG*, *, *) and (ORG)
_COMMENT = re.compile(r"-DOCSTART-|#(?:begin|end) document|# (?:\S+ =|newdoc|newpar)")
_HEADER = re.compile(r"(?:\S+\s+)*?(?:word|token|form)s?(?:\s+\S+)*\s+(?:\w*_)?(?:tag|label|ner)s?\s*", re.IGNORECASE)
_WORD_NUMBER = re.compile(r"\d+(?:-(\d+)|(\.\d+))?")  # CoNLL-U has 2-3 for a contraction, and 2.1 for an implied word
_ENTITY_FEATURE = re.compile(r"(?:^|\|)(?:NER?|name)=([^|]+)", re.IGNORECASE)  # in CoNLL-U's last column
_WORD_AND_TAG = re.compile(r"^(\S[^|]*+)\|(?:[^|]*+\|)?(O|[BILUES]-[^|]+)$")
_CHUNK_TYPES = frozenset(
    ("NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP", "NC", "VC", "PC")
)
_ONTONOTES_WORD, _ONTONOTES_ENTITY, _CONLLU_WIDTH = 3, 10, 10
_SNIFF_SENTENCES = 50  # the columns are inferred from this many
_MIN_OUTSIDE = 0.25  # a column holds IO tags if at least this fraction of it is O


class _Line(NamedTuple):
    number: int
    cells: list[str]
    has_tabs: bool
    text: str


Sentence = list[_Line]


def sentences(path: Path, context: Reading) -> Iterator[Cells]:
    remaining = _sentences(files.lines(path, context.encoding), context.notes)
    sample = list(itertools.islice(remaining, _SNIFF_SENTENCES))
    lines = list(itertools.chain(*sample))
    if not lines:
        return
    word, tag = _chosen_columns(lines, path, context)
    is_bracketed = tag is not None and _is_bracketed(lines, tag)
    usual_width = _usual_width(lines)
    varies = _is_bracketed(lines, _ONTONOTES_ENTITY)  # OntoNotes has an extra column for each verb of a sentence
    context.notes.format, context.notes.columns["words"] = "CoNLL", f"column {word + 1}"
    if tag is not None:
        context.notes.columns["tags"] = f"column {tag % usual_width + 1}"

    for raw in itertools.chain(sample, remaining):
        sentence = [_with_a_blank_word(line, word, usual_width) for line in raw]
        for number, cells, has_tabs, _ in sentence:
            if len(cells) <= max(word, 0 if tag is None else max(tag, 1)):
                raise InputError(f"{path}, line {number}: needs a word and then a tag such as O, B-PER or I-PER")
            is_odd = len(cells) > usual_width or (len(cells) < usual_width and tag not in (None, -1))
            if is_odd and not (has_tabs or varies):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} cells, where other lines have {usual_width}; "
                    "if a word or a tag holds a space, put tabs between the columns"
                )
        sentence_tags = None if tag is None else [line.cells[tag] for line in sentence]
        if sentence_tags and is_bracketed:
            sentence_tags = _unbracketed(sentence, sentence_tags, path)
        words, places = [line.cells[word] for line in sentence], [f"line {line.number}" for line in sentence]
        yield Cells(places[0], words, sentence_tags, word_places=places)


def _with_a_blank_word(line: _Line, word: int, width: int) -> _Line:
    """Restores the cell of a word that is empty or a space. Tokenisers of tweets leave such words."""
    by_tabs = line.text.split("\t")
    is_blank = not by_tabs[word].strip() if word < len(by_tabs) == width else word == 0 and line.text[0].isspace()
    if len(line.cells) != width - 1 or not is_blank:
        return line
    return line._replace(cells=[*line.cells[:word], "", *line.cells[word:]])


def sniff(first_lines: Iterable[str]) -> bool:
    """Whether most lines have a single word and a tag, which neither prose nor a table of texts has."""
    lines = list(itertools.chain(*_sentences(first_lines, Notes())))
    if not lines or _is_bracketed(lines, _ONTONOTES_ENTITY) or _is_bracketed(lines, -1):
        return bool(lines)
    is_conllu = _is_numbered(lines) and all(line.has_tabs and len(line.cells) == _CONLLU_WIDTH for line in lines)
    has_single_words = _fraction(" " not in word for word in _column(lines, _word_column(lines))) > 0.5
    return has_single_words and bool(
        is_conllu or _tag_columns(lines) or _fraction(map(tags.is_tag, _column(lines, -1))) > 0.5
    )


def _fraction(flags: Iterable[bool]) -> float:
    counts = Counter(flags)
    return counts[True] / max(counts.total(), 1)


def _cells(text: str) -> list[str]:
    """Splits a line at tabs if it has any, so that a word or a tag may contain a space, and otherwise at spaces."""
    parts = text.split("\t") if "\t" in text.strip() else text.replace("\t", " ").split(" ")
    cells = [cell for part in parts if (cell := part.strip())]
    if len(cells) == _CONLLU_WIDTH and (found := _ENTITY_FEATURE.search(cells[-1])):
        cells[-1] = found[1]
    return cells


def _is_comment(cells: Sequence[str]) -> bool:
    """A line that starts with "#" is a comment, unless a tag follows, which makes "#" a word."""
    has_tag = any(map(tags.is_tag, cells[1:])) or (len(cells) == 2 and cells[1].isupper())
    return (cells[0] == "#" and not has_tag) or cells[0].startswith("# ")


def _sentences(texts: Iterable[str], notes: Notes) -> Iterator[Sentence]:
    sentence: Sentence = []
    is_first = True
    for number, text in enumerate(itertools.chain(texts, [""]), 1):
        cells = _cells(text)
        if not cells or _COMMENT.match(text) or (not sentence and _is_comment(cells)):
            notes.skipped["comments"] += bool(cells)
            if sentence:
                yield _surface_tokens(sentence, notes)
            sentence = []
        elif all(map(_WORD_AND_TAG.fullmatch, text.split())):  # spaCy's .iob has a sentence on each line
            yield [_Line(number, list(_WORD_AND_TAG.findall(each)[0]), True, text) for each in text.split()]
        elif is_first and len(cells) <= _CONLLU_WIDTH and _HEADER.fullmatch(" ".join(cells)):
            notes.skipped["headers"] += 1
        else:
            sentence.append(_Line(number, cells, "\t" in text.strip(), text))
            is_first = False


def _is_numbered(lines: Sequence[_Line]) -> bool:
    return all(
        max(len(line.cells), line.text.count("\t") + 1) > 2 and _WORD_NUMBER.fullmatch(line.cells[0]) for line in lines
    )


def _surface_tokens(sentence: Sentence, notes: Notes) -> Sentence:
    """CoNLL-U lists a contraction such as "del" and then its parts. Keeps the contraction, tagged as its first part."""
    if not all(len(line.cells) == _CONLLU_WIDTH for line in sentence) or not _is_numbered(sentence):
        return sentence
    surface, last_part = [], -1
    for line, following in zip(sentence, [*sentence[1:], sentence[-1]]):
        number, _, last = line.cells[0].partition("-")
        if last:
            surface.append(line._replace(cells=[*line.cells[:2], *following.cells[2:]]))
            last_part = int(last)
        elif number.isdecimal() and int(number) > last_part:
            surface.append(line)
    notes.skipped["parts of contractions, and implied words"] += len(sentence) - len(surface)
    return surface or sentence


def _usual_width(lines: Sequence[_Line]) -> int:
    return Counter(len(line.cells) for line in lines).most_common(1)[0][0]


def _word_column(lines: Sequence[_Line]) -> int:
    """The words are in the first column, unless that holds their numbers or their tags."""
    if _is_bracketed(lines, _ONTONOTES_ENTITY):
        return _ONTONOTES_WORD
    opens_with_tags = _usual_width(lines) == 2 and _fraction(map(tags.is_tag, _column(lines, 0))) > 0.5
    return int(_is_numbered(lines) or opens_with_tags)


def _column(lines: Sequence[_Line], column: int) -> list[str]:
    return [line.cells[column] if len(line.cells) > max(column, 1) else "" for line in lines]


def _is_bracketed(lines: Sequence[_Line], column: int) -> bool:
    return _fraction(bool(cell and _BRACKETS.fullmatch(cell)) for cell in _column(lines, column)) > 0.5


def _tag_columns(lines: Sequence[_Line]) -> list[int]:
    """Returns the columns that may hold entity tags. Syntactic chunk tags such as B-NP do not count."""
    width, word = _usual_width(lines), _word_column(lines)
    columns = {column: _column(lines, column) for column in range(width) if column != word}
    tagged = [
        column
        for column, cells in columns.items()
        if _fraction(map(tags.is_tag, cells)) > 0.5 or _fraction(cell == tags.OUTSIDE for cell in cells) >= _MIN_OUTSIDE
    ]
    phrases = [column for column in tagged if _fraction(cell[2:] in _CHUNK_TYPES for cell in columns[column]) > 0.5]
    return [column for column in tagged if column not in phrases]


def _chosen_columns(lines: Sequence[_Line], path: Path, context: Reading) -> tuple[int, int | None]:
    """Returns the word's column and the tag's. The last is given as -1, which is right even if a line lacks a cell."""
    word = [*context.columns.numbers("text"), _word_column(lines)][0]
    if not context.labelled:
        return word, None
    if asked := context.columns.numbers("label"):
        return word, asked[0]
    if _is_bracketed(lines, _ONTONOTES_ENTITY):
        return word, _ONTONOTES_ENTITY
    candidates = _tag_columns(lines)
    if len(candidates) > 1:
        first, second = (f"column {column + 1} ({_example(lines, column)})" for column in candidates[:2])
        raise InputError(f"{path}: both {first} and {second} hold tags; choose one with --label-column")
    return word, candidates[0] if candidates and candidates[0] + 1 < _usual_width(lines) else -1


def _example(lines: Sequence[_Line], column: int) -> str:
    return next((cell for cell in _column(lines, column) if cell not in ("", tags.OUTSIDE)), tags.OUTSIDE)


def _unbracketed(sentence: Sentence, cells: Sequence[str], path: Path) -> list[str]:
    """Converts OntoNotes' brackets to BIO tags."""
    found_tags, inside = [], None
    for line, cell in zip(sentence, cells):
        found = _BRACKETS.fullmatch(cell)
        if not found or (found[1] and inside) or (found[3] and not (found[1] or inside)):
            raise InputError(f"{path}, line {line.number}: needs entity brackets that pair up, such as (ORG*, * and *)")
        found_tags.append(f"B-{found[1]}" if found[1] else f"I-{inside}" if inside else tags.OUTSIDE)
        inside = None if found[3] else found[1] or inside
    if inside:
        raise InputError(
            f"{path}, line {sentence[-1].number}: the sentence ends before the bracket of ({inside}* closes"
        )
    return found_tags
