"""The sketch file: how often each word occurs in a client's text. docs/reference/formats.md has the format."""

import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

import pydantic
from pydantic import Field

from dam_jax.data.disk import stored
from dam_jax.data.text import privacy, word_rules
from dam_jax.errors import InputError

FORMAT_VERSION = word_rules.NEWEST
MAX_WORDS = 500_000  # distinct ones, in a sketch
MAX_BYTES = 16 * 2**20
MAX_WORD_LENGTH = 100
MIN_COUNT = 2  # by default; a word that is said once is the likeliest to be a secret
SUMMARY_SENTENCES, MAX_SENTENCE_LENGTH = 10, 1000

_OTHER_BYTES = 2**16  # of a sketch's totals and summary
_KEYS_PER_BATCH = 4096  # so that no single call keeps a service's other threads waiting

_Count = Annotated[int, Field(strict=True, ge=0, le=2**53)]


class Sketch(pydantic.BaseModel):
    """How often each word occurs in a client's text.

    `texts` and `words` are totals, taken before any word was left out of `counts`. `version` says by which rule the
    text was cut into words.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    version: word_rules.Rule = 1
    texts: _Count
    words: _Count
    counts: Annotated[dict[str, _Count], Field(max_length=MAX_WORDS, fail_fast=True)]
    summary: Annotated[
        list[Annotated[str, Field(max_length=MAX_SENTENCE_LENGTH)]], Field(max_length=SUMMARY_SENTENCES)
    ] = []

    @pydantic.model_validator(mode="after")
    def _check_total(self) -> Self:
        if (total := sum(self.counts.values())) > self.words:
            raise ValueError(f"the counts add up to {total}, which is more than words ({self.words})")
        return self

    def to_json(self) -> str:
        return self.model_dump_json(exclude=None if self.summary else {"summary"})


def sketch(texts: Iterable[str], *, min_count: int = MIN_COUNT, version: word_rules.Rule = FORMAT_VERSION) -> Sketch:
    """Counts a client's words in one pass. It needs no model.

    Addresses and long numbers are left out, however often they occur.

    Args:
        texts: The client's texts, without labels.
        min_count: Words seen fewer times than this are left out. Unless it is 1, so are those that no two distinct
            texts have. A copy or a quotation is no second text.
        version: The sketch's format. 1 is for a service that was not upgraded.

    Returns:
        The sketch. Its `to_json()` is what the client sends to the service.

    >>> sketch(["the cat", "the dog", "mail ann@example.org", "do mail ann@example.org"]).counts
    {'mail': 2, 'the': 2}
    """
    if isinstance(texts, str):
        raise TypeError("sketch takes an iterable of texts; wrap a single string in a list")
    counts, shared = Counter[str](), privacy.SharedWords(lambda text: word_rules.words(text, version))
    seen = total = 0
    for text in texts:
        words, redacted = word_rules.words(text, version), privacy.without_identifiers(text)
        counted = words if redacted == text else Counter(word_rules.words(redacted, version)) & Counter(words)
        counts.update(counted)
        shared.add(text, counted)
        seen, total = seen + 1, total + len(words)
    allowed = (word for word in (shared.words if min_count > 1 else counts) if len(word) <= MAX_WORD_LENGTH)
    # By count and then by spelling: the order in which words first came would give away the first sentences.
    ranked = sorted((-counts[word], word) for word in allowed if counts[word] >= min_count)[:MAX_WORDS]
    sizes = itertools.accumulate(len(f'"{word}":{-count},'.encode()) for count, word in ranked)
    kept = {word: -count for (count, word), size in zip(ranked, sizes) if size <= MAX_BYTES - _OTHER_BYTES}
    return Sketch(version=version, texts=seen, words=total, counts=kept)


def word_counts(given: Sketch, rule: word_rules.Rule) -> Counter[str]:
    """Under that word rule and its limits, even where the sketch's writer cut words another way."""
    keys, counts = [key for key, count in given.counts.items() if count and len(key) <= MAX_WORD_LENGTH], Counter[str]()
    for first in range(0, len(keys), _KEYS_PER_BATCH):
        batch = keys[first : first + _KEYS_PER_BATCH]
        if (
            word_rules.words(" ".join(batch), rule) == batch
        ):  # the usual case, and half the time of registering otherwise
            counts.update({word: given.counts[word] for word in batch})
            continue
        for key in batch:
            for word in word_rules.words(key, rule):
                if word in counts or len(counts) < MAX_WORDS:
                    counts[word] += given.counts[key]
    return counts


def read(path: Path) -> Sketch:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, too large for a sketch")
    return stored.read(path, Sketch, FORMAT_VERSION, "a sketch")
