"""Lines in, lines out: cuts text into pieces that the model can read, and puts its edits back."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax

from dam_jax.data import words
from dam_jax.style import systems
from dam_jax.style.model import StyleModel
from dam_jax.style.systems.interface import Example
from dam_jax.training import machine

LINES_PER_BATCH = 512


def transfer(model: StyleModel, lines: Iterable[str], to: str, *, batch: int = LINES_PER_BATCH) -> Iterator[str]:
    """Rewrites each line into the style `to`, sentence by sentence. Reads `batch` lines ahead, and no more."""
    if isinstance(lines, str):
        raise TypeError("transfer takes an iterable of lines; wrap a single string in a list")
    label = model.label_number(to)
    return rewrite(model, ((line, label) for line in lines), batch)


def rewrite(model: StyleModel, requests: Iterable[tuple[str, int]], batch: int = LINES_PER_BATCH) -> Iterator[str]:
    """As `transfer`, with a label's number for each line."""
    model = model._replace(backbone=model.backbone._replace(params=jax.device_put(model.backbone.params)))
    rewriter, remaining = systems.of(model.settings).rewriter(model), iter(requests)
    while chunk := list(itertools.islice(remaining, batch)):
        machine.announce()
        split = [words.split(line) for line, _ in chunk]
        pieces = [(i, piece) for i, line in enumerate(split) for piece in _pieces(model, line)]
        examples = [Example([split[i][j].key for j in piece], chunk[i][1]) for i, piece in pieces]
        edits: list[list[words.Edit]] = [[] for _ in chunk]
        for (i, piece), found in zip(pieces, rewriter(examples)):
            edits[i] += [words.Edit(piece.start + edit.first, piece.start + edit.end, edit.text) for edit in found]
        for (line, _), line_words, line_edits in zip(chunk, split, edits):
            yield words.splice(line, line_words, line_edits)


def _pieces(model: StyleModel, line: Sequence[words.Word]) -> Iterator[range]:
    """Sentences, cut further where they pass the longest bucket. A word too long for any is passed over."""
    frame, *alone = systems.of(model.settings).lengths(model, [[], *([word.key] for word in line)])
    room = model.buckets[-1] - frame
    for sentence in words.sentences(line):
        first, used = sentence.start, 0
        for i in sentence:
            size = max(1, alone[i] - frame)
            if used + size > room:
                if i > first:
                    yield range(first, i)
                first, used = i, 0
            first, used = (i + 1, 0) if size > room else (first, used + size)
        if first < sentence.stop:
            yield range(first, sentence.stop)
