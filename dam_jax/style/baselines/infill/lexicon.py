"""What rewriting knows about words without running the model: their styles, and which are similar."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dam_jax.data.text import words
from dam_jax.models import decoding
from dam_jax.style import seq2seq
from dam_jax.style.baselines.infill import blanks
from dam_jax.style.classifiers import markers, regression
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.records import Example

STRONGEST = 10.0  # weights are rescaled to give the strongest word this, whatever the corpus's size
_FORBIDDEN = -1e4  # the logit bias of a token that a fill may not contain
_COMMON_TOKENS = 5000  # fills use this many of the vocabulary's first tokens, and those of the training text
_NOT_IN_A_FILL = re.compile(r"[\d!-&(-,./:-@\[-`{-~]")  # digits, and ASCII's marks other than ' and -
_LONGER_WORD_WEIGHT = 1e-3  # in a token's style, the weight of a longer word that starts with it


class Lexicon:
    """Tables made once from a model's markers, tokenizer and embedding.

    Attributes:
        markers: `counted`, smoothed over the embedding to cover rare words, and scaled to `STRONGEST`.
        shortlist: The tokens that fills are made of. The next three have an entry for each.
        penalties: 0 for a lower-case word or a sentinel, and a prohibitive score for any other token.
        token_styles: `[labels, shortlist]`, each token's centred marker weight for each label.
        token_directions: `[shortlist, width]`, unit vectors.
    """

    def __init__(self, model: seq2seq.Model, counted: Markers) -> None:
        self._model, self._counted, backbone = model, counted, model.state.backbone
        embedding = np.asarray(backbone.params["embedding"])
        self._directions = regression.normalised(embedding - embedding.mean(0))  # by token
        spellings = backbone.tokenizer.decode_batch([[token] for token in range(len(embedding))], False)
        is_plain = np.array([text == text.lower() and not _NOT_IN_A_FILL.search(text) for text in spellings])

        known_words = self._known_words([text.strip() for text, plain in zip(spellings, is_plain) if plain])
        self.markers = self._smoothed_markers(known_words)

        is_writable = is_plain & (np.arange(len(is_plain)) < backbone.tokenizer.get_vocab_size())
        is_writable[blanks.sentinels(backbone)] = True
        tokens = self._fill_tokens()
        self.shortlist = decoding.shortlisted(seq2seq.network(model, training=False), backbone.params, tokens)
        self.penalties = np.where(is_writable[tokens], 0, _FORBIDDEN).astype(np.float32)
        self.token_styles = self._token_styles(known_words)[:, tokens]
        self.token_directions = self._directions[tokens]

        self._words_before: defaultdict[str, set[str]] = defaultdict(set)
        self._words_after: defaultdict[str, set[str]] = defaultdict(set)
        for first, second in (feature.split(" ") for feature in self.markers.rows if " " in feature):
            self._words_after[first].add(second)
            self._words_before[second].add(first)

    def unwanted_strengths(self, example: Example) -> np.ndarray:
        """Each word's contribution to the log-odds against the wanted style."""
        return self.markers.strengths_against(example.words, example.label)

    def direction(self, phrase: Sequence[str]) -> np.ndarray:
        """A unit vector in the model's embedding. Opposites, such as hot and cold, lie close together."""
        return regression.normalised(self._directions[seq2seq.tokens(self._model, phrase)].sum(0))

    def words_between(self, first: str, second: str) -> list[str]:
        """The words that the training text has both after `first` and before `second`."""
        between = self._words_after.get(first, set()) & self._words_before.get(second, set())
        return sorted(filter(words.is_lexical, between))

    def _known_words(self, token_spellings: Sequence[str]) -> list[str]:
        """The markers' words, and those that are a single token."""
        single_tokens = [word for word in token_spellings if len(seq2seq.tokens(self._model, [word])) == 1]
        return list(filter(words.is_lexical, dict.fromkeys([*self._counted.rows, *single_tokens])))

    def _smoothed_markers(self, known_words: Sequence[str]) -> markers.Markers:
        vectors = np.stack([self.direction([word]) for word in known_words])
        smoothed = markers.smoothed(self._counted, known_words, vectors)
        strongest = np.ptp(smoothed.of(known_words), axis=1).max()
        return smoothed._replace(weights=STRONGEST / max(strongest, 1e-9) * smoothed.weights)

    def _fill_tokens(self) -> np.ndarray:
        common = range(min(_COMMON_TOKENS, len(self._directions)))
        in_training = seq2seq.tokens(self._model, [feature for feature in self._counted.rows if " " not in feature])
        return np.unique([*common, *in_training, *blanks.sentinels(self._model.state.backbone)]).astype(np.int32)

    def _token_styles(self, known_words: Sequence[str]) -> np.ndarray:
        """A token has the style of its own word, or else the mean style of the words that start with it."""
        spelled = [seq2seq.tokens(self._model, [word]) or [0] for word in known_words]
        first_tokens = [tokens[0] for tokens in spelled]
        word_weights = np.where([len(tokens) == 1 for tokens in spelled], 1, _LONGER_WORD_WEIGHT)
        styles = self.markers.of(known_words)
        centred = styles - styles.mean(1, keepdims=True)
        size = len(self._directions)
        sums = [np.bincount(first_tokens, of_label * word_weights, size) for of_label in centred.T]
        return (sums / (np.bincount(first_tokens, word_weights, size) + 1e-9)).astype(np.float32)
