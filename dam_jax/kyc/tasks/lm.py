"""A word-level language model on a Mogrifier LSTM (Melis et al. 2020).

The counts head biases each word's logit by the log-ratio of its frequency in the sketch to its background frequency.
"""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from dam_jax.data.rows.checking import Document
from dam_jax.data.text import word_rules
from dam_jax.errors import InputError
from dam_jax.kyc.backbones import Backbone, TokenizedText, Window
from dam_jax.kyc.heads import Correction, Sizes, layers
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.settings import Settings
from dam_jax.kyc.tasks.interface import Adaptation, Encoder, Estimator, Prediction, Task, TiedOutput, rounded
from dam_jax.kyc.vocabulary import UNKNOWN, Vocabulary, WordCounts
from dam_jax.models import mogrifier
from dam_jax.models.mogrifier import Mogrifier, MogrifierConfig
from dam_jax.models.weights import tensor_files
from dam_jax.models.weights.model_files import CONFIG, WEIGHTS

_SIZES = {"lstm-tiny": {"width": 16, "rank": 4}, "lstm": {"width": 128}, "lstm-large": {"width": 512}}

_LIGHT_PRIOR, _HEAVY_PRIOR = 2e3, 2e4  # Dirichlet smoothing: pseudo-counts of background text
# The fixed correction's constants were fitted on the dev posts of seen and unseen newsgroups.
_UNIGRAM_SHARE = 0.033  # the interpolation weight of the client's unigrams, unless the setting gives one
_DAMPING = 0.25  # how fast a word's bias fades as the context makes the word likelier than its background frequency
_SLOPE = 0.8  # scales the whole bias
_RARE_WORD_LOG_RATIO = 1.2  # above this log-ratio the backbone has hardly seen the word, so the bias is steeper
_SLOPE_RATIO = 3.0  # about the ratio measured between unseen and seen newsgroups
_STATISTICS = 5
# These weights are stored divided by a multiplier, which under Adam multiplies their learning rate by it.
_WORD_LR_MULTIPLIER, _GATE_LR_MULTIPLIER = 40, 10


def _backbone(config: MogrifierConfig, params: Params, settings: Settings) -> Backbone:
    assert settings.window is not None
    return Backbone(Mogrifier, config, params, tokenizer=None, pooled=False, window=settings.window)


def _create(name: str, settings: Settings, vocabulary: Vocabulary, seed: int) -> Backbone:
    config = MogrifierConfig(len(vocabulary.words), **_SIZES[name])
    return _backbone(config, mogrifier.init(config, jax.random.key(seed)), settings)


def _save(backbone: Backbone, folder: epath.Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(dataclasses.asdict(backbone.config), indent=2))
    tensor_files.write(backbone.params, folder / WEIGHTS)


def _load(folder: epath.Path, settings: Settings) -> Backbone:
    config = MogrifierConfig(**json.loads((folder / CONFIG).read_bytes()))
    return _backbone(config, tensor_files.read(folder / WEIGHTS), settings)


def windows_for(tokens: Sequence[int], start: int, size: int) -> list[Window]:
    """Each token is predicted from those before it. Windows overlap by a fifth, to give later ones context."""
    inputs, context = [start, *tokens[:-1]], size // 5
    windows, first = [], 0
    while first < len(tokens):
        left = max(0, first - context)
        end = min(len(tokens), left + size)
        windows.append(Window(inputs[left:end], unit_positions=list(range(first - left, end - left))))
        first = end
    return windows


def tokenize(backbone: Backbone, vocabulary: Vocabulary, text: str) -> TokenizedText:
    words = word_rules.words(text, vocabulary.word_rule)
    columns = vocabulary.look_up(words).tolist()
    return TokenizedText(windows_for(columns, UNKNOWN, backbone.window), words, spans=[], classes=columns)


def _output_bias(backbone: Backbone, vocabulary: Vocabulary) -> Params:
    return {"out": {"bias": np.log(vocabulary.frequencies).astype(np.float32)}}


def _check_settings(settings: Settings, has_parent: bool) -> None:
    if settings.hidden or (settings.fine_tune is False and not has_parent):
        raise InputError("an LSTM needs fine_tune = true and hidden = 0: it is trained from scratch, with tied weights")


def log_probability(scores: np.ndarray) -> float:
    """The log-probability of a whole text. With a column for each of two heads, it is log((p_1 + p_2) / 2).

    In that Bayesian mixture, the text's own words weight the heads, and no sketch can cost it more than log 2.
    """
    if not len(scores):
        return 0.0
    by_head = np.ravel(scores.sum(0, dtype=float))
    return rounded(np.logaddexp.reduce(by_head) - math.log(len(by_head)))


def _predict(labels: list[str], text: TokenizedText, scores: np.ndarray) -> Prediction:
    return {"log_probability": log_probability(scores), "words": len(scores)}


def _describe(text: str, predicted: Prediction) -> str:
    return f"log-probability {predicted['log_probability']:.1f} over {predicted['words']} words"


def _perplexity(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    units = sum(predicted["tokens" if "tokens" in predicted else "words"] for predicted in predictions)
    return math.exp(-sum(predicted["log_probability"] for predicted in predictions) / max(units, 1))


def log_scaled(count: np.ndarray) -> np.ndarray:
    return np.log1p(count).clip(max=9) / 3


def _word_statistics(vocabulary: Vocabulary, estimator: Estimator, counts: WordCounts) -> np.ndarray:
    """`[vocabulary, 5]`. The words that a sketch left out are assumed to follow the background distribution."""
    frequencies, seen = vocabulary.frequencies, counts.by_column
    total = max(counts.sketch.words, seen.sum())

    def smoothed_log_ratio(prior: float) -> np.ndarray:
        return np.log((seen / frequencies + prior + total - seen.sum()) / (total + prior))

    columns = [
        smoothed_log_ratio(_LIGHT_PRIOR),
        smoothed_log_ratio(_HEAVY_PRIOR),
        log_scaled(seen),
        log_scaled(total * frequencies),  # the expected count under the background distribution
        np.log(frequencies * len(frequencies)) / 3,
    ]
    return np.stack(columns, 1)


def _new_correction(key: jax.Array, sizes: Sizes) -> Params:
    word_network = jax.tree.map(lambda leaf: leaf / _WORD_LR_MULTIPLIER, layers.new_mlp(key, _STATISTICS, 1))
    return {"words": word_network, "gate": layers.new_linear(key, sizes.inputs, 1, scale=0.0)}


def _word_biases(params: Params, statistics: jax.Array) -> jax.Array:
    """Each word's bias, which at initialisation is half of its heavily smoothed log-ratio."""
    word_network = jax.tree.map(lambda leaf: _WORD_LR_MULTIPLIER * leaf, params["words"])
    return statistics[:, 1] / 2 + layers.mlp(word_network, statistics)[:, 0]


def _gated_by_context(
    params: Params, features: jax.Array, logits: jax.Array, biases: jax.Array, word_features: Any
) -> jax.Array:
    return 2 * jax.nn.sigmoid(_GATE_LR_MULTIPLIER * layers.linear(params["gate"], features)) * biases


CORRECTION = Correction(_gated_by_context, _new_correction, _word_biases)


def _digest(params: Params, statistics: jax.Array) -> jax.Array:
    """The words' biases, or what the fixed correction needs for them; then any unigram log-probabilities to mix in."""
    light_log_ratios, heavy_log_ratios, log_background = statistics[:, 0], statistics[:, 1], 3 * statistics[:, 4]
    log_unigrams = jax.nn.log_softmax(light_log_ratios + log_background)
    if "words" not in params:
        return jnp.concatenate([heavy_log_ratios, jax.nn.log_softmax(log_background), log_unigrams])
    biases = _word_biases(params, statistics)
    return jnp.concatenate([biases, log_unigrams]) if "unigram_share" in params else biases


def _fixed_biases(logits: jax.Array, log_ratios: jax.Array, background: jax.Array) -> jax.Array:
    """A word that the backbone already expects from the context gets a smaller bias, since the sketch adds less."""
    unexpected = jax.nn.sigmoid(-_DAMPING * (jax.nn.log_softmax(logits) - background))
    return _SLOPE * (unexpected * log_ratios + jax.nn.relu(log_ratios - _RARE_WORD_LOG_RATIO))


def _shift(params: Params, features: jax.Array, logits: jax.Array, digest: jax.Array, word_features: Any) -> jax.Array:
    """Adds the biases. With "unigram_share" = s, the result is then interpolated: (1 - s) p + s p_client_unigram.

    Interpolation can raise a word whose probability under the backbone is near zero, which a bounded bias cannot.
    """
    if "unigram_share" not in params:
        return _gated_by_context(params, features, logits, digest, word_features)
    parts, share = digest.reshape(-1, logits.shape[-1]), jax.lax.stop_gradient(params["unigram_share"])
    is_learned = "words" in params
    biases = (
        _gated_by_context(params, features, logits, parts[0], None) if is_learned else _fixed_biases(logits, *parts[:2])
    )
    corrected = jax.nn.log_softmax(logits + biases)
    return jnp.logaddexp(corrected + jnp.log1p(-share), parts[-1] + jnp.log(share)) - logits


def _candidates(learned: Params) -> dict[str, Params]:
    """Also offers a fixed correction. The learned one is too weak, since the backbone has seen the same clients."""
    fixed = {"unigram_share": learned.get("unigram_share", np.array(_UNIGRAM_SHARE, np.float32))}
    return {"fixed": fixed, "learned": learned}


TASK = Task(
    encoder=Encoder(
        default_model=lambda is_trained: "lstm",
        create=_create,
        save=_save,
        load=_load,
        tokenize=tokenize,
        tied_output=TiedOutput(_output_bias),
        sizes=_SIZES,
    ),
    defaults={
        "fine_tune": True,
        "window": 80,
        "trunk_steps": 1500,
        "trunk_rate": 5e-3,
        "head_steps": 150,
        "head_rate": 2e-4,
        "head_units": 64,
        "folds": 1,
    },
    check_settings=_check_settings,
    is_usable=lambda document: word_rules.has_word(document.text),
    has_answer=lambda document: True,
    needs="text",
    reads_labels=False,
    labels=None,
    targets=lambda labels, vocabulary, document, text: np.array(text.classes, np.int32),
    predict=_predict,
    describe=_describe,
    metric="perplexity",
    compute_metric=_perplexity,
    gain=lambda before, after: 100 * (1 - after / before),
    adaptation=Adaptation(
        Correction(_shift, _new_correction, _digest),
        _word_statistics,
        candidates=_candidates,
        slope_ratio=_SLOPE_RATIO,
        mixes_unigrams=True,
    ),
)
