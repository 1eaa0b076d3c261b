"""The models that judge rewrites. None of them ever trains or reranks a system."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dam_jax.data.domains import Row
from dam_jax.data.text import words
from dam_jax.models.frozen import framing, reading
from dam_jax.models.pretrained import load_helper
from dam_jax.style.classifiers import regression

ENCODER, LANGUAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
WORD_COUNTS, NO_MODEL = "tfidf", "none"
_FLUENT_SHARE = 0.95  # the perplexity limit lets this share of the inputs pass

Texts = tuple[str, ...]


class Judge(NamedTuple):
    """Gives each output a number from 0 to 1. An unavailable judge has no `verdicts`, and its name says why."""

    name: str
    verdicts: Callable[[Texts], np.ndarray] | None = None


class Encoder(NamedTuple):
    name: str
    pooled: Callable[[Texts], reading.Pooled] | None  # None for TF-IDF features


def _spelled(texts: Texts) -> list[str]:
    """Normalises case and spacing, so that no system is judged by how it tokenises its output."""
    return [" ".join(words.keys(text)) for text in texts]


def encoder(name: str | None) -> Encoder:
    if name == WORD_COUNTS:
        return Encoder("TF-IDF", None)
    loaded = load_helper(name, ENCODER, "bert", f"for a weaker judge that needs no model, pass --judge {WORD_COUNTS}")
    bert = framing.with_its_prefix(loaded, name or ENCODER)
    # Three judges read the same outputs, and two the same training rows.
    return Encoder(name or ENCODER, functools.lru_cache(4)(lambda texts: reading.pooled(bert, _spelled(texts))))


def _classifier(encoder: Encoder, groups: Sequence[Texts], labels: Sequence[Any]) -> Callable[[Texts], np.ndarray]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def features(texts: Texts) -> np.ndarray:
        return np.array(texts, object) if encoder.pooled is None else np.hstack(encoder.pooled(texts))

    if encoder.pooled is None:
        scaling = TfidfVectorizer(tokenizer=words.keys, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True)
        inverse_penalty = 10.0
    else:
        scaling, inverse_penalty = StandardScaler(), 0.01
    head = make_pipeline(scaling, LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000))
    head.fit(np.concatenate([features(texts) for texts in groups]), labels)
    return lambda texts: head.predict(features(texts))


def style(encoder: Encoder, training: Sequence[Row], description: str, wanted: Sequence[str]) -> Judge:
    """Whether each output has its wanted label. `description` says which training rows these are."""
    labels = [row.label for row in training]
    if len(set(labels)) < 2 or not set(wanted) <= set(labels):
        return Judge("none: the domain has no training rows of every label, apart from those being scored")
    predict = _classifier(encoder, [tuple(row.text for row in training)], labels)
    name = f"logistic regression on {encoder.name}, from {len(training)} training rows {description}"
    return Judge(name, lambda outputs: predict(outputs) == np.array(wanted))


def domain(encoder: Encoder, training: Sequence[Row], sources: Texts) -> Judge:
    """Whether each output reads as the target's text rather than the sources'."""
    if not sources or not training:
        return Judge("none: no source domains" if training else "none: the domain has no training rows")
    predict = _classifier(
        encoder, [tuple(row.text for row in training), sources], [1] * len(training) + [0] * len(sources)
    )
    name = f"logistic regression on {encoder.name}, from {len(training)} target and {len(sources)} source rows"
    return Judge(name, predict)


def similarity(encoder: Encoder, inputs: Texts) -> Judge:
    if (pooled := encoder.pooled) is None:
        return Judge("none: it needs an encoder")

    before = regression.normalised(pooled(inputs).mean)

    def cosines(outputs: Texts) -> np.ndarray:
        return (before * regression.normalised(pooled(outputs).mean)).sum(1).clip(0, 1)

    return Judge(f"cosine to the input in {encoder.name}", cosines)


def fluency(name: str | None, inputs: Texts) -> Judge:
    """Stands in for Krishna et al.'s (2020) RoBERTa on CoLA, and like it answers yes or no."""
    if name == NO_MODEL:
        return Judge("none: it needs a language model")
    gpt2 = load_helper(name, LANGUAGE_MODEL, "gpt2", f"to score without fluency, pass --fluency-model {NO_MODEL}")
    limit = np.quantile(reading.log_perplexities(gpt2, _spelled(inputs)), _FLUENT_SHARE, method="higher")
    return Judge(
        f"perplexity under {name or LANGUAGE_MODEL} within that of {_FLUENT_SHARE:.0%} of the inputs",
        lambda outputs: reading.log_perplexities(gpt2, _spelled(outputs)) <= limit,
    )
