"""Which words of a sentence have a style."""

from collections.abc import Iterable, Sequence

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from dam_jax.data.text import words
from dam_jax.style.systems.infill.markers import Markers, Sentence
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.made_pairs import leanings, negation
from dam_jax.style.systems.made_pairs.state import Model

_COUNTS_WEIGHT = 0.125  # of the markers' weight for a word, beside its leaning
_STYLED, _STYLED_IN_A_LIST = 0.75, 0.35
_LIST_JOINTS = ("and", ",", "&")
# They keep company with a style, and so look like one, but they say only how much.
_DEGREES = frozenset(
    (
        *("absolutely", "completely", "definitely", "extremely", "highly", "just", "little"),
        *("pretty", "quite", "really", "super", "sure", "totally", "truly"),
    )
)


class StyleWords:
    """What the encoder makes of each word, which covers rare ones, and what the training text's counts say."""

    def __init__(self, model: Model, sentences: Iterable[Sentence]) -> None:
        self._model = model
        self.table = Markers({}, np.zeros((0, len(model.labels))))
        self._usual = leanings.usual_word(model)
        self.learn(sentences)

    def learn(self, sentences: Iterable[Sentence]) -> None:
        """A word that it has not learned has no style."""
        unknown = {word for sentence in sentences for word in sentence} - self.table.rows.keys()
        new = sorted(filter(_may_have_style, unknown))
        weights = leanings.of_words(self._model, new, self._usual) + _COUNTS_WEIGHT * self._model.state.markers.of(new)
        rows = {word: row for row, word in enumerate([*self.table.rows, *new])}
        self.table = Markers(rows, np.vstack([self.table.weights, weights]))

    def towards(self, sentence: Sentence, label: int) -> np.ndarray:
        """How far each word speaks for `label`; below 0, for another."""
        weights = self.table.of(sentence) if self.table.rows else np.zeros((len(sentence), len(self._model.labels)))
        return weights[:, label] - np.delete(weights, label, 1).max(1)

    def has_wanted(self, phrase: Sentence, label: int) -> bool:
        return bool((self.towards(phrase, label) >= _STYLED_IN_A_LIST).any())

    def unwanted(self, example: Example) -> list[int]:
        """The positions of those that speak against the example's label. Negations are dealt with apart."""
        strengths = -self.towards(example.words, example.label)
        clear = set(np.flatnonzero(strengths > _STYLED).tolist())
        faint = np.flatnonzero(strengths > _STYLED_IN_A_LIST).tolist()
        return [at for at in faint if at in clear or _is_listed_with(example.words, at, clear)]


def _may_have_style(word: str) -> bool:
    return words.is_lexical(word) and not (word in ENGLISH_STOP_WORDS or word in _DEGREES or negation.is_negation(word))


def _is_listed_with(sentence: Sequence[str], at: int, others: set[int]) -> bool:
    """As "fresh" is in "fresh and delicious"."""
    return any(at + 2 * step in others and sentence[at + step] in _LIST_JOINTS for step in (-1, 1))
