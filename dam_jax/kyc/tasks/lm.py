"""A word-level language model on a Mogrifier LSTM. A sketch tells which words the client uses more than is usual."""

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

_LIGHT_PRIOR, _HEAVY_PRIOR = 2e3, 2e4  # words of usual text that a client's counts are smoothed with
# The fixed correction's numbers were fitted on dev posts of newsgroups, seen and unseen.
_UNIGRAM_SHARE = 0.033  # unless the setting gives one
_DAMPING = 0.25  # how fast a word's bias fades as the context makes it likelier than usual
_SLOPE = 0.8  # the most that a bias takes of a word's log-ratio, and what it takes again past the next number
_RARE_WORD_LOG_RATIO = 1.2  # a word so far above its usual rate is one that the trunk has hardly met
_SLOPE_RATIO = 3.0  # about what dev posts of unseen newsgroups showed, beside those of seen ones
_STATISTICS = 5
# The correction's few weights may learn faster than the output layer, so they are stored this much smaller.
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
    """Each token is predicted from those before it. A later window first reads the end of the one before."""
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
        raise InputError("an LSTM needs fine_tune = true and hidden = 0: it starts from nothing, and is tied")


def log_probability(scores: np.ndarray) -> float:
    """Of a whole text. Two columns of scores make a Bayesian mixture with equal priors.

    Its words then decide how far the sketch is believed, and no sketch can cost a text more than log 2.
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
    """`[vocabulary, 5]`. The words that a sketch left out are taken to follow the usual rates."""
    frequencies, seen = vocabulary.frequencies, counts.by_column
    total = max(counts.sketch.words, seen.sum())

    def smoothed_log_ratio(prior: float) -> np.ndarray:
        return np.log((seen / frequencies + prior + total - seen.sum()) / (total + prior))

    columns = [
        smoothed_log_ratio(_LIGHT_PRIOR),
        smoothed_log_ratio(_HEAVY_PRIOR),
        log_scaled(seen),
        log_scaled(total * frequencies),  # the count that the usual rate predicts
        np.log(frequencies * len(frequencies)) / 3,
    ]
    return np.stack(columns, 1)


def _new_correction(key: jax.Array, sizes: Sizes) -> Params:
    word_network = jax.tree.map(lambda leaf: leaf / _WORD_LR_MULTIPLIER, layers.new_mlp(key, _STATISTICS, 1))
    return {"words": word_network, "gate": layers.new_linear(key, sizes.inputs, 1, scale=0.0)}


def _word_biases(params: Params, statistics: jax.Array) -> jax.Array:
    """They start as half of the heavily smoothed log-ratio."""
    word_network = jax.tree.map(lambda leaf: _WORD_LR_MULTIPLIER * leaf, params["words"])
    return statistics[:, 1] / 2 + layers.mlp(word_network, statistics)[:, 0]


def _gated_by_context(
    params: Params, features: jax.Array, logits: jax.Array, biases: jax.Array, word_features: Any
) -> jax.Array:
    return 2 * jax.nn.sigmoid(_GATE_LR_MULTIPLIER * layers.linear(params["gate"], features)) * biases


CORRECTION = Correction(_gated_by_context, _new_correction, _word_biases)


def _digest(params: Params, statistics: jax.Array) -> jax.Array:
    """The words' biases, and for a mixture the logarithms of the client's lightly smoothed rates."""
    light_log_ratios, heavy_log_ratios, log_background = statistics[:, 0], statistics[:, 1], 3 * statistics[:, 4]
    log_unigrams = jax.nn.log_softmax(light_log_ratios + log_background)
    if "words" not in params:
        return jnp.concatenate([heavy_log_ratios, jax.nn.log_softmax(log_background), log_unigrams])
    biases = _word_biases(params, statistics)
    return jnp.concatenate([biases, log_unigrams]) if "unigram_share" in params else biases


def _fixed_biases(logits: jax.Array, log_ratios: jax.Array, background: jax.Array) -> jax.Array:
    """Where the trunk expects a word already, it has guessed the topic, and the sketch has less to add."""
    unexpected = jax.nn.sigmoid(-_DAMPING * (jax.nn.log_softmax(logits) - background))
    return _SLOPE * (unexpected * log_ratios + jax.nn.relu(log_ratios - _RARE_WORD_LOG_RATIO))


def _shift(params: Params, features: jax.Array, logits: jax.Array, digest: jax.Array, word_features: Any) -> jax.Array:
    """A bias cannot lift a word that the trunk has all but ruled out. A share of the client's unigrams can."""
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
    """On clients whose words the trunk knows well, the correction learns to do too little."""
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
