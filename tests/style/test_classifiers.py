"""The two classifiers that guide rewriting: the markers and the reranker."""

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from dam_jax import models
from dam_jax.models.frozen import reading
from dam_jax.style.classifiers import markers, regression, reranker
from dam_jax.style.classifiers.embeddings import Encoder

SENTENCES = [s.split() for s in ("good film", "bad film", "a good plot", "a bad plot", "so so film", "so so")]
LABELS = [0, 1, 0, 1, 2, 2]
FITTED = markers.fit(SENTENCES, LABELS, markers.empty(3))


def test_around_zero_the_regression_is_scikit_learns():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(40, 5)), rng.choice(3, 40, p=(0.6, 0.3, 0.1)).tolist()
    peer = LogisticRegression(C=0.3, fit_intercept=False, class_weight="balanced", tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(regression.fit_offset(features, labels, np.zeros((5, 3)), 0.3), peer.coef_.T, atol=1e-3)


@pytest.mark.parametrize(("shared_noise", "expected"), [(0, 1e-5), (10, 1.0)])
def test_the_prior_is_loosened_only_where_the_labels_means_do_not_separate_them(shared_noise, expected):
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    # The second feature has only the noise, so it takes a free regression to subtract that from the first.
    features = np.outer(labels - 0.5, [4, 0]) + rng.normal(size=(300, 2)) / 2 + shared_noise * rng.normal(size=(300, 1))
    assert regression.select_prior_variance(features, labels, np.zeros((2, 2)), (1e-5, 1.0), 0.025) == expected


def test_shots_add_markers_and_keep_the_sources():
    adapted = markers.fit([["tasty", "soup"], ["bland", "soup"]], [0, 1], FITTED)
    good, soup, bland = adapted.word_strengths(["good", "soup", "bland"], 0, 1)
    assert bland < -0.1 and abs(soup) < 0.05 and good > 0.1


@given(st.lists(st.sampled_from(["a", "good", "bad", "film", "new"]), min_size=1, max_size=5, unique=True))
def test_the_words_share_all_of_their_pairs_weight(sentence):
    shares = FITTED.word_strengths(sentence, 0, 1)
    ends = FITTED.of([f" {sentence[0]}", f"{sentence[-1]} "]).sum(0) / 2  # half stays with the sentence's edge
    rest = ends + FITTED.of([""])[0]
    scores = FITTED.log_probabilities(sentence) - rest
    np.testing.assert_allclose(shares.sum(), scores[0] - scores[1], atol=1e-9)


def test_a_word_never_seen_gets_its_neighbours_weights():
    vectors = np.array([[1, 0], [0, 1], [1, 0.1], [0.1, 1]])
    superb, awful = markers.smoothed(FITTED, ["good", "bad", "superb", "awful"], vectors).of(["superb", "awful"])
    assert superb.argmax() == 0 and awful.argmax() == 1


def test_the_reranker_learns_is_saved_and_keeps_its_past_as_a_prior(tmp_path):
    fitted = reranker.fit(reranker.Reranker(Encoder(models.load("bert-tiny")), {}), SENTENCES * 30, LABELS * 30, 3)
    margins = fitted.margins(SENTENCES, LABELS)
    assert (margins > 0).all() and (fitted.margins(SENTENCES, np.roll(LABELS, 1))[:4] < 0).all()
    reranker.save_in_run(fitted, epath.Path(tmp_path))
    np.testing.assert_allclose(
        reranker.load_from_run(epath.Path(tmp_path)).margins(SENTENCES, LABELS), margins, atol=1e-4
    )
    assert (reranker.fit(fitted, [["tasty"], ["bland"]], [0, 1], 3).margins(SENTENCES, LABELS) > 0).all()


def test_a_sentence_is_embedded_once_for_each_encoder_and_as_without_a_cache(monkeypatch):
    asked, pooled = [], reading.pooled
    monkeypatch.setattr(reading, "pooled", lambda bert, texts, dtype: asked.append(texts) or pooled(bert, texts, dtype))
    bert, texts = models.load("bert-tiny", seed=71), ["hot soup", "tea", "hot soup", "a much longer sentence"]
    Encoder(bert).embed(texts[:3])
    found = Encoder(models.load("bert-tiny", seed=71)).embed(texts)
    assert asked == [texts[:2], texts[3:]]
    np.testing.assert_allclose(found, pooled(bert, texts).mean, atol=1e-6)

    other = models.load("bert-tiny", seed=72)
    np.testing.assert_allclose(Encoder(other).embed(texts), pooled(other, texts).mean, atol=1e-6)
    assert not np.allclose(Encoder(bert).embed(texts, jnp.bfloat16), found, atol=1e-6)
