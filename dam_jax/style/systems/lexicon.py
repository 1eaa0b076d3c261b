"""What rewriting knows about words without running the model: their styles, and which are alike."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dam_jax.data import words
from dam_jax.models import decoding
from dam_jax.style import markers
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import blanks, seq2seq
from dam_jax.style.systems.interface import Example

STRONGEST = 10.0  # the strongest word's strength, however much text the markers came from
_NEVER = -1e4
_COMMON_TOKENS = 5000  # the first, and so commonest, of a vocabulary; a fill has these and those of the training text
_NOT_IN_A_FILL = re.compile(r"[\d!-&(-,./:-@\[-`{-~]")  # digits, and ASCII's marks other than ' and -


class Lexicon:
    """Tables made once from a model's markers, tokenizer and embedding."""

    def __init__(self, model: StyleModel) -> None:
        assert model.markers is not None
        self._model = model
        embedding = np.asarray(model.backbone.params["embedding"])
        self._directions = _unit(embedding - embedding.mean(0))  # by token
        texts = model.backbone.tokenizer.decode_batch([[token] for token in range(len(embedding))], False)
        plain = [text == text.lower() and not _NOT_IN_A_FILL.search(text) for text in texts]
        writable = np.array(plain) & (np.arange(len(plain)) < model.backbone.tokenizer.get_vocab_size())
        writable[blanks.sentinels(model)] = True

        spelled = (text.strip() for text, kept in zip(texts, plain) if kept)
        whole = [word for word in spelled if len(seq2seq.tokens(model, [word])) == 1]
        known = list(filter(words.is_lexical, dict.fromkeys([*model.markers.rows, *whole])))
        spread = markers.spread(model.markers, known, np.stack([self.direction([word]) for word in known]))
        scale = STRONGEST / max(np.ptp(spread.of(known), axis=1).max(), 1e-9)
        self.markers = spread._replace(weights=scale * spread.weights)

        seen = seq2seq.tokens(model, [word for word in model.markers.rows if " " not in word])
        kept = np.unique([*range(min(_COMMON_TOKENS, len(plain))), *seen, *blanks.sentinels(model)]).astype(np.int32)
        self.shortlist = decoding.shortlisted(seq2seq.network(model, training=False), model.backbone.params, kept)
        # By token of the shortlist. A fill is lower-case words alone.
        self.barred = np.where(writable[kept], 0, _NEVER).astype(np.float32)
        self.leanings, self.directions = self._leanings(known)[:, kept], self._directions[kept]

        self._before: defaultdict[str, set[str]] = defaultdict(set)
        self._after: defaultdict[str, set[str]] = defaultdict(set)
        for first, second in (feature.split(" ") for feature in spread.rows if " " in feature):
            self._after[first].add(second)
            self._before[second].add(first)

    def unwanted(self, example: Example) -> np.ndarray:
        """How far each word speaks against the wanted style."""
        return self.markers.word_strengths(example.words, self.markers.rival(*example), example.label)

    def direction(self, keys: Sequence[str]) -> np.ndarray:
        """Opposites, such as hot and cold, lie close together."""
        return _unit(self._directions[seq2seq.tokens(self._model, keys)].sum(0))

    def between(self, first: str, second: str) -> list[str]:
        """The words that the training text has both after `first` and before `second`."""
        return sorted(filter(words.is_lexical, self._after.get(first, set()) & self._before.get(second, set())))

    def _leanings(self, known: Sequence[str]) -> np.ndarray:
        """A token leans as its own word does, or else as the words that start with it."""
        spelled = [seq2seq.tokens(self._model, [word]) or [0] for word in known]
        first, share = [each[0] for each in spelled], np.where([len(each) == 1 for each in spelled], 1, 1e-3)
        weights, size = self.markers.of(known), len(self._directions)
        sums = [np.bincount(first, each * share, size) for each in (weights - weights.mean(1, keepdims=True)).T]
        return (sums / (np.bincount(first, share, size) + 1e-9)).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
