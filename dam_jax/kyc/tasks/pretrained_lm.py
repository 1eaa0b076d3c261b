"""The language model on a GPT-2. A sketch's words are cut into its tokens, whose counts then correct its logits."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from tokenizers import Encoding

from dam_jax import models
from dam_jax.data.text import word_rules
from dam_jax.errors import InputError
from dam_jax.kyc.backbones import Backbone, TokenizedText
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.tasks import lm, word_endings
from dam_jax.kyc.tasks.interface import Encoder, Estimator, Prediction, SketchReading, TiedOutput, WordReader
from dam_jax.kyc.vocabulary import Vocabulary, WordCounts
from dam_jax.models import gpt2

_MAX_WORDS, _MAX_WORD_LENGTH = 30_000, 24  # of a sketch's, the commonest are cut into tokens, up to so many characters
_UNSPACED_SHARE = 0.15  # of a word's uses that are taken to follow a line break or a mark, which gives other tokens
_LIGHT_PRIOR, _HEAVY_PRIOR = 0.3, 1.5  # uses that are added to a token's count, and to what is usual


def _load(name: epath.PathLike, settings: Settings) -> Backbone:
    assert settings.window is not None
    config, params, tokenizer = models.load(str(name), kinds=["gpt2"])
    tokenizer.encode_special_tokens = True  # text that spells a special token stays text
    return Backbone(gpt2.Gpt2States, config, params, tokenizer, False, min(settings.window, config.max_length))


def _save(backbone: Backbone, folder: epath.Path) -> None:
    assert backbone.tokenizer is not None
    models.save(models.Pretrained(backbone.config, backbone.params, backbone.tokenizer), folder)


def tokenize(backbone: Backbone, vocabulary: Vocabulary, text: str) -> TokenizedText:
    """Every token is predicted, marks and spaces too."""
    assert backbone.tokenizer is not None
    (encoded,) = backbone.tokenizer.encode_batch([word_rules.composed(text)], add_special_tokens=False)
    windows = lm.windows_for(encoded.ids, backbone.config.start_id, backbone.window)
    begun = ["", *word_endings.beginnings(encoded)][:-1]  # what each token follows
    return TokenizedText(windows, begun, spans=[], classes=encoded.ids, word_count=len(word_rules.words(text)))


def _predict(labels: list[str], text: TokenizedText, scores: np.ndarray) -> Prediction:
    return {"log_probability": lm.log_probability(scores), "words": text.word_count, "tokens": len(scores)}


def _check_settings(settings: Settings, has_parent: bool) -> None:
    if settings.hidden or settings.encoder_layers:
        raise InputError("a pretrained language model keeps its own layers, so leave hidden and encoder_layers out")


def _cut_words(backbone: Backbone, counts: WordCounts) -> list[tuple[Encoding, float]]:
    """Each word after a space and after none, with the uses of each."""
    assert backbone.tokenizer is not None
    spellings = [
        (space + word[:_MAX_WORD_LENGTH], share * count)
        for word, count in counts.cased.most_common(_MAX_WORDS)
        for space, share in ((" ", 1 - _UNSPACED_SHARE), ("", _UNSPACED_SHARE))
    ]
    encoded = backbone.tokenizer.encode_batch([text for text, _ in spellings], add_special_tokens=False)
    return [(own, uses) for own, (_, uses) in zip(encoded, spellings)]


def by_token(backbone: Backbone, counts: WordCounts) -> WordCounts:
    """With the trunk's tokens as the columns."""
    totals = np.zeros(backbone.config.vocab_size)
    for encoded, uses in _cut_words(backbone, counts):
        np.add.at(totals, encoded.ids, uses)
    return counts._replace(by_column=totals)


def _usual_rates(counts: Sequence[WordCounts], shares: np.ndarray, owners: Sequence[int]) -> Estimator:
    totals = np.sum([each.by_column for each in counts], 0)
    return {"rates": (totals / max(totals.sum(), 1)).astype(np.float32)}


def _token_evidence(vocabulary: Vocabulary, estimator: Estimator, counts: WordCounts) -> np.ndarray:
    """`[tokens, 5]`. No sketch counts a mark, so a mark is neither seen nor expected, and its ratios are 1."""
    seen, rates = counts.by_column, estimator["rates"]
    expected = rates * seen.sum()
    columns = [
        np.log((seen + _LIGHT_PRIOR) / (expected + _LIGHT_PRIOR)),
        np.log((seen + _HEAVY_PRIOR) / (expected + _HEAVY_PRIOR)),
        lm.on_a_log_scale(seen),
        lm.on_a_log_scale(expected),
        lm.on_a_log_scale(rates * len(rates)),
    ]
    return np.stack(columns, 1)


def _shift(params: Params, features: jax.Array, logits: jax.Array, biases: jax.Array, endings: jax.Array) -> jax.Array:
    # A few of GPT-2's features are hundreds of times the rest, and would throw the gate about.
    by_rate = lm.CORRECTION.shift(params, jnp.tanh(features) / 4, logits, biases, None)
    return by_rate + word_endings.mixed_in(logits + by_rate, endings)


TASK = lm.TASK._replace(
    encoder=Encoder(
        default_model=lambda is_trained: "distilgpt2",
        create=lambda name, settings, vocabulary, seed: _load(name, settings),
        save=_save,
        load=_load,
        tokenize=tokenize,
        tied_output=TiedOutput(
            init=lambda backbone, vocabulary: {"out": {"bias": np.zeros(backbone.config.vocab_size, np.float32)}},
            stays_tied=True,
        ),
    ),
    defaults={"window": 256, "trunk_steps": 1500, "trunk_rate": 5e-5, "folds": 1, "virtual_clients": 8}
    | {"head_steps": 100, "head_rate": 5e-4, "head_units": 64},
    frozen_rows=300,
    check_settings=_check_settings,
    predict=_predict,
    sketch_reading=SketchReading(
        lm.CORRECTION._replace(shift=_shift),
        _token_evidence,
        _usual_rates,
        carried_over=by_token,
        word_reader=WordReader(
            lambda backbone, counts: word_endings.table(_cut_words(backbone, counts)), word_endings.rows_for
        ),
    ),
)
