"""Splits text into sentences, in any script."""

import re
from collections.abc import Iterator

import sentencex

_LANGUAGE = "en"  # this only chooses the abbreviations; every script's terminators are recognised
_BREAK = re.compile(r"<(?:br|/?p)\s*/?>", re.IGNORECASE)  # as scraped reviews have them


def starts(line: str) -> list[int]:
    """Returns the offset at which each sentence starts."""
    # sentencex rejects lone surrogates. Replacing each with "?" keeps the offsets.
    whole = line.encode(errors="replace").decode()
    return [sentence["start_index"] for sentence in sentencex.get_sentence_boundaries(_LANGUAGE, whole)]


def split(text: str) -> Iterator[str]:
    """Yields the sentences. A line break, or an HTML one, ends a sentence too."""
    for line in _BREAK.sub("\n", text).splitlines():
        offsets = sorted({0, *starts(line)})
        yield from filter(None, (line[start:end].strip() for start, end in zip(offsets, [*offsets[1:], None])))
