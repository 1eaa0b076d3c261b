"""Where sentences end, in any script."""

import re
from collections.abc import Iterator

import sentencex

_LANGUAGE = "en"  # whose abbreviations are known; the marks that end a sentence are those of every script
_BREAK = re.compile(r"<(?:br|/?p)\s*/?>", re.IGNORECASE)  # as scraped reviews have them


def starts(line: str) -> list[int]:
    """The offset of each sentence."""
    # The library takes only whole characters, and a stand-in of the same length keeps the offsets.
    whole = line.encode(errors="replace").decode()
    return [sentence["start_index"] for sentence in sentencex.get_sentence_boundaries(_LANGUAGE, whole)]


def split(text: str) -> Iterator[str]:
    """A line break ends a sentence too."""
    for line in _BREAK.sub("\n", text).splitlines():
        offsets = sorted({0, *starts(line)})
        yield from filter(None, (line[start:end].strip() for start, end in zip(offsets, [*offsets[1:], None])))
