"""Cuts a text into the pieces that a model reads at once, in training and in rewriting."""

from collections.abc import Iterator, Sequence

from dam_jax.data.text import words
from dam_jax.data.text.words import Word
from dam_jax.style.model import StyleModel


def of(model: StyleModel, text: str, line: Sequence[Word]) -> Iterator[range]:
    """Groups of as many sentences as the system reads at once, split further if they exceed the longest bucket."""
    empty_length, *lengths_alone = model.text_form.lengths([[], *([word.key] for word in line)])
    sizes = [max(1, length - empty_length) for length in lengths_alone]
    room, at_once = model.buckets[-1] - empty_length, model.text_form.sentences_at_once
    sentences = words.sentences(text, line)
    first = 0
    while group := sentences[first : first + at_once]:
        count = len(group) if sum(sizes[group[0].start : group[-1].stop]) <= room else 1
        yield from _cut_to_fit(range(group[0].start, group[count - 1].stop), sizes, room)
        first += count


def _cut_to_fit(span: range, sizes: Sequence[int], room: int) -> Iterator[range]:
    """Splits a span into pieces of at most `room` tokens. A word that is longer than that is left out."""
    first, used = span.start, 0
    for position in span:
        if used + sizes[position] > room:
            if position > first:
                yield range(first, position)
            first, used = position, 0
        if sizes[position] > room:
            first = position + 1
        else:
            used += sizes[position]
    if first < span.stop:
        yield range(first, span.stop)
