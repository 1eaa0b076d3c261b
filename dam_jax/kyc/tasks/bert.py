"""What the tasks on a pretrained BERT share: loading and storing it, and cutting words into its pieces."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from etils import epath
from tokenizers import Tokenizer

from dam_jax import models
from dam_jax.data import counting
from dam_jax.errors import InputError
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.tasks.interface import Encoder
from dam_jax.kyc.trunks import TokenizedText, Trunk
from dam_jax.kyc.vocabulary import Vocabulary

DEFAULTS = {"trunk_steps": 3000, "trunk_rate": 3e-5, "head_rate": 1e-3, "folds": 3}
WORD_OR_MARK = re.compile(rf"{counting.LETTERS}|\S")  # a sketch's words, and every other visible character


def load_trunk(name: str, pooled: bool, window: int) -> Trunk:
    config, params, tokenizer = models.load(name, kinds=["bert"])
    return Trunk(models.Bert, config, params, tokenizer, pooled, min(window, config.max_length))


def _first_layers(trunk: Trunk, count: int) -> Trunk:
    if count > trunk.config.layers:
        raise InputError(f"encoder_layers is {count}, but the model has {trunk.config.layers}")
    layers = jax.tree.map(lambda stacked: stacked[:count], trunk.params["layers"])
    config = dataclasses.replace(trunk.config, layers=count)
    return trunk._replace(config=config, params=trunk.params | {"layers": layers})


def encoder(
    tokenize: Callable[[Trunk, Vocabulary, str], TokenizedText],
    *,
    frozen_model: str,
    tuned_model: str,
    pooled: bool,
    frozen_depth: float = 1.0,
) -> Encoder:
    """With `pooled` a text is one unit. A frozen BERT keeps the share `frozen_depth` of its layers."""

    def load(folder: epath.PathLike, settings: Settings) -> Trunk:
        assert settings.window is not None
        return load_trunk(str(folder), pooled, settings.window)

    def create(name: str, settings: Settings, vocabulary: Vocabulary, seed: int) -> Trunk:
        trunk, depth = load(name, settings), 1 if settings.fine_tune else frozen_depth
        return _first_layers(trunk, settings.encoder_layers or max(1, round(depth * trunk.config.layers)))

    def save(trunk: Trunk, folder: epath.Path) -> None:
        assert trunk.tokenizer is not None
        models.save(models.Pretrained(trunk.config, trunk.params, trunk.tokenizer), folder)

    return Encoder(lambda is_trained: tuned_model if is_trained else frozen_model, create, save, load, tokenize)


class Pieces(NamedTuple):
    opening: list[int]  # [CLS]
    by_word: list[list[int]]
    closing: list[int]  # [SEP]
    room: int  # in a window, between those two


def pieces(trunk: Trunk, words: Sequence[str]) -> Pieces:
    assert trunk.tokenizer is not None
    frame = trunk.tokenizer.encode("").ids
    by_word = [_word_pieces(trunk.tokenizer, word[: counting.LONGEST_WORD + 1]) for word in words]
    return Pieces(frame[:1], by_word, frame[1:], trunk.window - len(frame))


@functools.lru_cache(maxsize=2**17)
def _word_pieces(tokenizer: Tokenizer, word: str) -> list[int]:
    # Word by word, so that text which spells a special token stays text.
    return tokenizer.encode(word, add_special_tokens=False).ids or [0]
