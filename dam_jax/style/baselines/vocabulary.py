"""The comparison systems read whole words. This is their vocabulary, and their weights, as a run stores them."""

import json
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from etils import epath

from dam_jax.models.weights import tensor_files

# Splitting a text never gives these words. `models.recurrent` expects the first two at 0 and 1.
SPECIAL = ("<pad>", "<end>", "<unknown>", "<hidden>")
UNKNOWN, HIDDEN = 2, 3
_WORDS, _WEIGHTS = "vocabulary.json", "weights.safetensors"


class WordModel(NamedTuple):
    numbers: dict[str, int]  # each word's id; the embedding has spare rows for a target's own words
    params: dict[str, Any]
    has_target: bool = False  # whether it has been given a target's shots

    def extended(self, sentences: Iterable[Sequence[str]], size: int, keepable: Container[str] | None) -> "WordModel":
        """Adds the commonest new words that are `keepable`, up to `size` in all. Known words keep their ids."""
        counts = Counter(word for sentence in sentences for word in sentence if word not in self.numbers)
        allowed = [word for word, _ in counts.most_common() if keepable is None or word in keepable]
        new = allowed[: max(0, size - len(self.numbers))]
        return self._replace(numbers={word: i for i, word in enumerate([*self.numbers, *new])})

    def tokens(self, sentence: Sequence[str]) -> list[int]:
        return [self.numbers.get(word, UNKNOWN) for word in sentence]


def empty() -> WordModel:
    return WordModel({word: i for i, word in enumerate(SPECIAL)}, {})


def save(model: WordModel, folder: epath.Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WORDS).write_text(json.dumps({"words": list(model.numbers), "has_target": model.has_target}))
    tensor_files.write(model.params, folder / _WEIGHTS)


def load(folder: epath.Path) -> WordModel:
    stated = json.loads((folder / _WORDS).read_bytes())
    numbers = {word: i for i, word in enumerate(stated["words"])}
    return WordModel(numbers, tensor_files.read(folder / _WEIGHTS), stated["has_target"])
