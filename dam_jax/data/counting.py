"""KYC's client sketch: the word counts of a client's text. docs/reference/formats.md has the format."""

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
MAX_WORDS = 500_000  # distinct words in one sketch
MAX_BYTES = 16 * 2**20
MAX_WORD_LENGTH = 100
MIN_COUNT = 2  # the default, because a word that occurs once is the most likely to be a secret
SUMMARY_SENTENCES, MAX_SENTENCE_LENGTH = 10, 1000

_OTHER_BYTES = 2**16  # reserved for the totals and the summary
_KEYS_PER_BATCH = 4096  # a regex call holds the GIL, so a long one would stall the service's other threads

_Count = Annotated[int, Field(strict=True, ge=0, le=2**53)]


class Sketch(pydantic.BaseModel):
    """How often each word occurs in a client's text.

    `texts` and `words` are totals, taken before any word was left out of `counts`. `version` names the rule that
    split the text into words.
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
        min_count: Words seen fewer times than this are left out. Unless it is 1, a word must also occur in two
            different texts, neither of which is a copy or a quotation of the other.
        version: The sketch's format. Pass 1 for a service that only reads that format.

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
    # Ties are broken by spelling, because the order of first occurrence would leak the first sentences.
    ranked = sorted((-counts[word], word) for word in allowed if counts[word] >= min_count)[:MAX_WORDS]
    sizes = itertools.accumulate(len(f'"{word}":{-count},'.encode()) for count, word in ranked)
    kept = {word: -count for (count, word), size in zip(ranked, sizes) if size <= MAX_BYTES - _OTHER_BYTES}
    return Sketch(version=version, texts=seen, words=total, counts=kept)


def word_counts(given: Sketch, rule: word_rules.Rule) -> Counter[str]:
    """Returns the counts under a tokenisation rule and the size limits, even if the sketch's writer used another."""
    keys, counts = [key for key, count in given.counts.items() if count and len(key) <= MAX_WORD_LENGTH], Counter[str]()
    for first in range(0, len(keys), _KEYS_PER_BATCH):
        batch = keys[first : first + _KEYS_PER_BATCH]
        # Usually every key is one word already. Checking a whole batch at once halves the time to register a client.
        if word_rules.words(" ".join(batch), rule) == batch:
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
