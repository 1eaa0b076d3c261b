"""The language model on a pretrained GPT-2. A sketch's words are tokenised, and the tokens' counts bias the logits."""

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
from dam_jax.kyc.tasks import lm, word_completions
from dam_jax.kyc.tasks.interface import Adaptation, Encoder, Estimator, Prediction, TiedOutput, WordLookup
from dam_jax.kyc.vocabulary import Vocabulary, WordCounts
from dam_jax.models import gpt2

_MAX_WORDS, _MAX_WORD_LENGTH = 30_000, 24  # only a sketch's commonest words are tokenised, and truncated
_UNSPACED_SHARE = 0.15  # the assumed fraction of a word's uses with no space before it, which gives other tokens
_LIGHT_PRIOR, _HEAVY_PRIOR = 0.3, 1.5  # pseudo-counts, added to a token's observed and expected counts


def _load(name: epath.PathLike, settings: Settings) -> Backbone:
    assert settings.window is not None
    config, params, tokenizer = models.load(str(name), kinds=["gpt2"])
    tokenizer.encode_special_tokens = True  # text that spells a special token stays text
    return Backbone(gpt2.Gpt2States, config, params, tokenizer, False, min(settings.window, config.max_length))


def _save(backbone: Backbone, folder: epath.Path) -> None:
    assert backbone.tokenizer is not None
    models.save(models.Pretrained(backbone.config, backbone.params, backbone.tokenizer), folder)


def tokenize(backbone: Backbone, vocabulary: Vocabulary, text: str) -> TokenizedText:
    """Every token is predicted, including punctuation and spaces."""
    assert backbone.tokenizer is not None
    (encoded,) = backbone.tokenizer.encode_batch([word_rules.composed(text)], add_special_tokens=False)
    windows = lm.windows_for(encoded.ids, backbone.config.start_id, backbone.window)
    prefixes = ["", *word_completions.word_prefixes(encoded)][:-1]  # the part of a word that precedes each token
    return TokenizedText(windows, prefixes, spans=[], classes=encoded.ids, word_count=len(word_rules.words(text)))


def _predict(labels: list[str], text: TokenizedText, scores: np.ndarray) -> Prediction:
    return {"log_probability": lm.log_probability(scores), "words": text.word_count, "tokens": len(scores)}


def _check_settings(settings: Settings, has_parent: bool) -> None:
    if settings.hidden or settings.encoder_layers:
        raise InputError("a pretrained language model keeps its own layers, so leave hidden and encoder_layers out")


def _tokenize_words(backbone: Backbone, counts: WordCounts) -> list[tuple[Encoding, float]]:
    """Tokenises each word with a leading space and without, and divides its count between the two."""
    assert backbone.tokenizer is not None
    spellings = [
        (space + word[:_MAX_WORD_LENGTH], share * count)
        for word, count in counts.cased.most_common(_MAX_WORDS)
        for space, share in ((" ", 1 - _UNSPACED_SHARE), ("", _UNSPACED_SHARE))
    ]
    encoded = backbone.tokenizer.encode_batch([text for text, _ in spellings], add_special_tokens=False)
    return [(encoding, uses) for encoding, (_, uses) in zip(encoded, spellings)]


def by_token(backbone: Backbone, counts: WordCounts) -> WordCounts:
    """Converts word counts to counts of the backbone's tokens."""
    totals = np.zeros(backbone.config.vocab_size)
    for encoded, uses in _tokenize_words(backbone, counts):
        np.add.at(totals, encoded.ids, uses)
    return counts._replace(by_column=totals)


def _fit_background(counts: Sequence[WordCounts], class_priors: np.ndarray, owners: Sequence[int]) -> Estimator:
    totals = np.sum([each.by_column for each in counts], 0)
    return {"rates": (totals / max(totals.sum(), 1)).astype(np.float32)}


def _token_statistics(vocabulary: Vocabulary, estimator: Estimator, counts: WordCounts) -> np.ndarray:
    """`[tokens, 5]`. Sketches count no punctuation, so its observed and expected counts are 0, and its ratios are 1."""
    seen, frequencies = counts.by_column, estimator["rates"]
    expected = frequencies * seen.sum()
    columns = [
        np.log((seen + _LIGHT_PRIOR) / (expected + _LIGHT_PRIOR)),
        np.log((seen + _HEAVY_PRIOR) / (expected + _HEAVY_PRIOR)),
        lm.log_scaled(seen),
        lm.log_scaled(expected),
        lm.log_scaled(frequencies * len(frequencies)),
    ]
    return np.stack(columns, 1)


def _shift(
    params: Params, features: jax.Array, logits: jax.Array, biases: jax.Array, completions: jax.Array
) -> jax.Array:
    # A few of GPT-2's features are outliers, hundreds of times the rest, and would saturate the gate.
    bias = lm.CORRECTION.shift(params, jnp.tanh(features) / 4, logits, biases, None)
    return bias + word_completions.interpolation_shift(logits + bias, completions)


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
    adaptation=Adaptation(
        lm.CORRECTION._replace(shift=_shift),
        _token_statistics,
        _fit_background,
        retokenize=by_token,
        word_lookup=WordLookup(
            lambda backbone, counts: word_completions.table(_tokenize_words(backbone, counts)), word_completions.look_up
        ),
    ),
)
