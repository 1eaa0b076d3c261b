"""The sketch file: how often each word occurs in a client's text. docs/kyc.md has the format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from dam_jax.data import stored
from dam_jax.errors import InputError

FORMAT_VERSION = 1
MOST_WORDS = 500_000  # distinct ones, in a sketch
MOST_BYTES = 16 * 2**20
LONGEST_WORD = 100
SUMMARY_SENTENCES, LONGEST_SENTENCE = 10, 1000

WORD = re.compile(r"\w+")
LETTERS = r"\w[\w\u0300-\u036f]*"  # a word in text that cannot be composed first, since its offsets matter

_Count = Annotated[int, Field(strict=True, ge=0, le=2**53)]


class Sketch(pydantic.BaseModel):
    """How often each word occurs in a client's text.

    `texts` and `words` are totals, taken before any word was left out of `counts`.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    version: Literal[1] = 1
    texts: _Count
    words: _Count
    counts: Annotated[dict[str, _Count], Field(max_length=MOST_WORDS, fail_fast=True)]
    summary: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_SENTENCE)]], Field(max_length=SUMMARY_SENTENCES)
    ] = []

    @pydantic.model_validator(mode="after")
    def _adds_up(self) -> Self:
        if (total := sum(self.counts.values())) > self.words:
            raise ValueError(f"the counts add up to {total}, which is more than words ({self.words})")
        return self

    def to_json(self) -> str:
        return self.model_dump_json(exclude=None if self.summary else {"summary"})


def composed(text: str) -> str:
    """An accented letter as one character, however it was saved."""
    return unicodedata.normalize("NFC", text)


def words(text: str) -> list[str]:
    return WORD.findall(composed(text))


def sketch(texts: Iterable[str], *, min_count: int = 1) -> Sketch:
    """Counts a client's words in one pass. It needs no model.

    Args:
        texts: The client's texts, without labels.
        min_count: Words seen fewer times than this are left out.

    Returns:
        The sketch. Its `to_json()` is what the client sends to the service.

    >>> sketch(["the cat", "the dog"]).counts
    {'the': 2, 'cat': 1, 'dog': 1}
    """
    if isinstance(texts, str):
        raise TypeError("sketch takes an iterable of texts; wrap a single string in a list")
    counts, seen = Counter[str](), 0
    for text in texts:
        counts.update(words(text))
        seen += 1
    # By count and then by spelling: the order in which words first came would give away the first sentences.
    ranked = sorted(
        (-count, word) for word, count in counts.items() if count >= min_count and len(word) <= LONGEST_WORD
    )
    return Sketch(texts=seen, words=counts.total(), counts={word: -count for count, word in ranked[:MOST_WORDS]})


def word_counts(given: Sketch) -> Counter[str]:
    """Under the word rule, even where the sketch's writer cut words another way."""
    keys = list(given.counts)
    if words(" ".join(keys)) == keys:  # the usual case, and half the time of registering otherwise
        return Counter({word: count for word, count in given.counts.items() if count})
    counts = Counter[str]()
    for key, count in given.counts.items():
        for word in words(key):
            counts[word] += count
    return +counts


def read(path: Path) -> Sketch:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES >> 20} MB, too large for a sketch")
    return stored.read(path, Sketch, FORMAT_VERSION, "a sketch")
