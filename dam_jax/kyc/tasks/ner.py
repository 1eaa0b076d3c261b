"""Named-entity recognition. The counts head uses how often the client writes each word, and how often capitalised."""

import bisect
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.data.rows.checking import Document
from dam_jax.data.rows.tags import chunks
from dam_jax.data.text import word_rules
from dam_jax.kyc.backbones import Backbone, TokenizedText, Window
from dam_jax.kyc.heads import Correction, Sizes, layers
from dam_jax.kyc.heads.layers import Params
from dam_jax.kyc.tasks import bert, subwords
from dam_jax.kyc.tasks.interface import Adaptation, Estimator, Prediction, Task, WordLookup, has_text, rounded
from dam_jax.kyc.vocabulary import Vocabulary, WordCounts
from dam_jax.kyc.word_tables import WORD_FEATURES

_FROZEN_DEPTH = 0.75  # a frozen BERT's last layers are specialised for pretraining, and give worse features
_FEW_CAPITALS, _MANY_CAPITALS = 0.04, 0.4  # the range of the fraction of capitalised words in ordinary text
_PRIOR_CAPITALS, _PRIOR_WORDS = 3, 20  # pseudo-counts, so that a tiny sketch counts as ordinary
_CASING_FEATURES = 2


def tokenize(backbone: Backbone, vocabulary: Vocabulary, text: str) -> TokenizedText:
    """A word is tagged at its first subword token. Windows overlap, so that a word near an edge still has context."""
    aligned = subwords.align(backbone, text, list(word_rules.spans(text, vocabulary.word_rule)), vocabulary.word_rule)
    prefix, suffix, words, capacity = aligned.prefix, aligned.suffix, aligned.words, aligned.capacity(backbone.window)
    by_word, context = [tokens[: capacity // 4] for tokens in aligned.by_word], backbone.window // 8
    body = list(itertools.chain(*by_word))
    starts = list(itertools.accumulate(map(len, by_word), initial=0))
    windows, first_word = [], 0
    while first_word < len(words):
        left = max(0, starts[first_word] - context)
        is_last = len(body) - left <= capacity
        end_word = len(words) if is_last else bisect.bisect_right(starts, left + capacity - context) - 1
        positions = [len(prefix) + start - left for start in starts[first_word:end_word]]
        windows.append(Window(prefix + body[left : left + capacity] + suffix, positions))
        first_word = end_word
    return TokenizedText(windows, words, aligned.spans)


def _tags(documents: Sequence[Document]) -> list[str]:
    kinds = sorted({entity.label for document in documents for entity in document.entities or ()})
    return ["O", *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")]


def _targets(tags: list[str], vocabulary: Vocabulary, document: Document, text: TokenizedText) -> np.ndarray:
    indices, word_starts = np.zeros(len(text.spans), np.int32), [start for start, _ in text.spans]
    for entity in document.entities or ():
        first, end = np.searchsorted(word_starts, (entity.start, entity.end))
        if f"B-{entity.label}" in tags and end > first:
            indices[first] = tags.index(f"B-{entity.label}")
            indices[first + 1 : end] = tags.index(f"I-{entity.label}")
    return indices


def viterbi(tags: Sequence[str], scores: np.ndarray) -> list[int]:
    """The likeliest tag sequence in which every I- tag continues an entity of the same type."""
    may_follow = np.array([[tag[0] != "I" or before[2:] == tag[2:] for tag in tags] for before in tags])
    penalties = np.where(may_follow, 0, -np.inf)
    totals = np.where(np.arange(len(tags)) == 0, 0, -np.inf)  # as if an O came before the text
    best_before = []
    for word_scores in scores:
        transitions = totals[:, None] + penalties
        best_before.append(transitions.argmax(0))
        totals = transitions.max(0) + word_scores
    backwards = [int(totals.argmax())]
    for before in reversed(best_before):
        backwards.append(int(before[backwards[-1]]))
    return backwards[-2::-1]  # without that O


def _predict(tags: list[str], text: TokenizedText, scores: np.ndarray) -> Prediction:
    path, by_tag, entities = viterbi(tags, scores), np.exp(scores), []
    of_path = by_tag[np.arange(len(path)), path]
    kinds = list(dict.fromkeys(tag[2:] or tag for tag in tags))
    by_kind = by_tag @ np.array([[(tag[2:] or tag) == kind for kind in kinds] for tag in tags])
    for first, last, label in chunks([tags[index] for index in path]):
        entity_words, offsets = slice(first, last + 1), {"start": text.spans[first][0], "end": text.spans[last][1]}
        probabilities = dict(zip(kinds, map(rounded, by_kind[entity_words].mean(0))))
        score = rounded(of_path[entity_words].mean())
        entities.append(offsets | {"label": label, "score": score, "probabilities": probabilities})
    return {"entities": entities}


def _describe(text: str, predicted: Prediction) -> str | list[tuple[str, str]]:
    return [(text[entity["start"] : entity["end"]], entity["label"]) for entity in predicted["entities"]] or "no entity"


def _f1(truth: Sequence[Document], predictions: Sequence[Prediction]) -> float:
    right = total = 0
    for document, predicted in zip(truth, predictions, strict=True):
        spans = {(entity["start"], entity["end"], entity["label"]) for entity in predicted["entities"]}
        true_spans = set(document.entities or ())
        right += len(spans & true_spans)
        total += len(spans) + len(true_spans)
    return 200 * right / total if total else 100.0


def _casing_features(vocabulary: Vocabulary, estimator: Estimator, counts: WordCounts) -> np.ndarray:
    """Two features from 0 to 1: that almost no word is capitalised, and that most are. Both are 0 for ordinary text."""
    capitalised = sum(count for word, count in counts.cased.items() if word[0].isupper())
    share = (capitalised + _PRIOR_CAPITALS) / (counts.cased.total() + _PRIOR_WORDS)
    return np.array([1 - share / _FEW_CAPITALS, share / _MANY_CAPITALS - 1]).clip(0, 1)


def _new_correction(key: jax.Array, sizes: Sizes) -> Params:
    return layers.new_mlp(key, sizes.classes + WORD_FEATURES + _CASING_FEATURES, sizes.classes)


def _shift(
    params: Params, features: jax.Array, logits: jax.Array, casing: jax.Array, word_features: jax.Array
) -> jax.Array:
    # The input is the plain head's probabilities. Given the features, it would memorise the training clients.
    casing_by_word = jnp.broadcast_to(casing, (len(logits), _CASING_FEATURES))
    return layers.mlp(params, jnp.concatenate([jax.nn.softmax(logits), word_features, casing_by_word], -1))


TASK = Task(
    encoder=bert.encoder(
        tokenize,
        frozen_model="bert-base-cased",
        tuned_model="bert-base-cased",
        pooled=False,
        frozen_depth=_FROZEN_DEPTH,
    ),
    defaults=bert.DEFAULTS | {"window": 128, "head_steps": 600, "head_units": 128},
    frozen_defaults={"hidden": 256},  # with a label for every word, there is enough data to train a hidden layer
    is_usable=has_text,
    has_answer=lambda document: document.entities is not None,
    needs="a tag for each word, or the spans of its entities",
    labels=_tags,
    targets=_targets,
    predict=_predict,
    describe=_describe,
    metric="f1",
    compute_metric=_f1,
    adaptation=Adaptation(
        # Recased text has its own shrinkage factor, since the gain on ordinary text does not predict the gain on it.
        correction=Correction(_shift, _new_correction, min_factor=jnp.max),
        client_features=_casing_features,
        word_lookup=WordLookup(),
        varies_case=True,
    ),
)
