"""Lines in, lines out: cuts text into pieces that the model can read, and puts its edits back."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax

from dam_jax.data import words
from dam_jax.data.words import Edit, Word
from dam_jax.style.model import StyleModel
from dam_jax.style.systems.interface import Example, Rewriter
from dam_jax.training import machine

LINES_PER_BATCH = 512

Request = tuple[str, int]  # a line, and the number of the label that is wanted for it


def transfer(model: StyleModel, lines: Iterable[str], to: str, *, batch: int = LINES_PER_BATCH) -> Iterator[str]:
    """Rewrites each line into another style, sentence by sentence.

    Args:
        model: What `load` returned.
        lines: The texts. They are read `batch` at a time, so the iterable may be endless.
        to: The wanted label, one of `model.labels`.
        batch: How many lines are read ahead.

    Returns:
        An iterator with one rewrite for each line. What no edit touches keeps its case and spacing.

    >>> list(transfer(style.load(style_run), ["Pie is GOOD"], to="down"))
    ['Pie is BAD']
    """
    if isinstance(lines, str):
        raise TypeError("transfer takes an iterable of lines; wrap a single string in a list")
    label = model.label_number(to)
    return rewrite(model, ((line, label) for line in lines), batch)


def rewrite(model: StyleModel, requests: Iterable[Request], batch: int = LINES_PER_BATCH) -> Iterator[str]:
    """As `transfer`, with a label for each line."""
    model = model.with_weights(jax.device_put(model.state.weights))
    rewriter, remaining = model.system.rewriter(model), iter(requests)
    while chunk := list(itertools.islice(remaining, batch)):
        machine.announce()
        yield from _rewrite_chunk(model, rewriter, chunk)


def _rewrite_chunk(model: StyleModel, rewriter: Rewriter, requests: Sequence[Request]) -> Iterator[str]:
    words_by_line = [words.split(line) for line, _ in requests]
    examples, places = [], []
    for number, (line_words, (_, label)) in enumerate(zip(words_by_line, requests)):
        for piece in _pieces(model, line_words):
            examples.append(Example([line_words[i].key for i in piece], label))
            places.append((number, piece.start))

    edits_by_line: list[list[Edit]] = [[] for _ in requests]
    for (number, offset), edits in zip(places, rewriter(examples)):
        edits_by_line[number] += [Edit(offset + edit.first, offset + edit.end, edit.text) for edit in edits]
    for (line, _), line_words, edits in zip(requests, words_by_line, edits_by_line):
        yield words.splice(line, line_words, edits)


def _pieces(model: StyleModel, line: Sequence[Word]) -> Iterator[range]:
    """Sentences, cut further where they pass the longest bucket. A word too long for any is passed over."""
    empty_length, *lengths_alone = model.system.lengths(model, [[], *([word.key] for word in line)])
    room = model.buckets[-1] - empty_length
    for sentence in words.sentences(line):
        first, used = sentence.start, 0
        for i in sentence:
            size = max(1, lengths_alone[i] - empty_length)
            if used + size > room:
                if i > first:
                    yield range(first, i)
                first, used = i, 0
            if size > room:
                first = i + 1
            else:
                used += size
        if first < sentence.stop:
            yield range(first, sentence.stop)
