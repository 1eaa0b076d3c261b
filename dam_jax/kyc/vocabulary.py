"""The lower-case words that a model knows, and their background frequencies among its training clients.

Both are frozen at training, unlike in the paper, so that registering a client changes no other's predictions.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dam_jax.data import counting
from dam_jax.data.counting import Sketch
from dam_jax.data.text import privacy, word_rules

UNKNOWN = 0  # the column that stands for all other words


class WordCounts(NamedTuple):
    """A sketch as a model reads it."""

    sketch: Sketch
    cased: Counter[str]  # by each word as the client spells it
    by_column: np.ndarray  # indexed like `Vocabulary.words`


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    words: list[str]  # the commonest first, after "" for UNKNOWN
    counts: list[int]
    spread: list[int]  # document frequency: how many clients use each word
    clients: int
    stop_columns: list[int]  # the stop words, which the paper's sketches leave out
    word_rule: word_rules.Rule = 1  # the format of the sketches that it was built from

    @cached_property
    def columns(self) -> dict[str, int]:
        return {word: column for column, word in enumerate(self.words)}

    @cached_property
    def frequencies(self) -> np.ndarray:
        return (np.array(self.counts) + 1.0) / (sum(self.counts) + len(self.counts))

    @cached_property
    def is_content(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.words)), [UNKNOWN, *self.stop_columns])

    @cached_property
    def content_frequencies(self) -> np.ndarray:
        """The paper's background distribution p over content words, smoothed to keep log p and log(1 - p) finite."""
        counts = np.where(self.is_content, self.counts, 1e-12)
        return (counts / (counts.sum() + 1)).astype(np.float32)

    @cached_property
    def idf(self) -> np.ndarray:
        return (1 + np.log((1 + self.clients) / (1 + np.array(self.spread)))).astype(np.float32)

    def look_up(self, words: Sequence[str]) -> np.ndarray:
        return np.array([self.columns.get(word.lower(), UNKNOWN) for word in words], np.int32)

    def count(self, sketch: Sketch) -> WordCounts:
        cased = counting.word_counts(sketch, self.word_rule)
        if sketch.version != self.word_rule:  # splitting its words by another rule also changes their total
            gained = cased.total() - sum(sketch.counts.values())
            sketch = sketch.model_copy(update={"words": sketch.words + max(gained, 0)})
        by_column = np.bincount(self.look_up(list(cased)), np.array(list(cased.values()), float), len(self.words))
        return WordCounts(sketch, cased, by_column)


def build(
    clients: Sequence[Sequence[str]],
    size: int,
    rule: word_rules.Rule,
    min_rows: int,
    privacy_rule: privacy.Rule = privacy.NEWEST,
) -> Vocabulary:
    """The `size` commonest words in the clients' texts. Unless `min_rows` is 1, `privacy.common_words` filters them."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    def words_of(text: str) -> list[str]:
        return [word.lower() for word in word_rules.words(text, rule) if len(word) <= counting.MAX_WORD_LENGTH]

    totals, spread = Counter[str](), Counter[str]()
    for texts in clients:
        client_counts = Counter(word for text in texts for word in words_of(text))
        totals.update(client_counts)
        spread.update(client_counts.keys())
    common = (
        privacy.common_words(itertools.chain(*clients), words_of, min_rows, privacy_rule) if min_rows > 1 else totals
    )
    # A word seen once stays unknown, so that a language model learns how often to expect unknown words.
    repeated = [word for word in totals if totals[word] > 1 and word in common]
    words = ["", *sorted(repeated, key=lambda word: (-totals[word], word))][:size]
    counts = [totals[word] for word in words]
    counts[UNKNOWN] = totals.total() - sum(counts)
    stops = [column for column, word in enumerate(words) if word in ENGLISH_STOP_WORDS]
    return Vocabulary(words, counts, [spread[word] for word in words], len(clients), stops, rule)
