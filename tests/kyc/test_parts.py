"""Windows, tags, heads and the Mogrifier, each against its plain definition."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from dam_jax import kyc
from dam_jax.kyc import heads, tasks, vocabulary
from dam_jax.kyc.tasks import classify, lm, ner
from dam_jax.kyc.tasks.bert import load_backbone
from dam_jax.models import mogrifier

VOCABULARY = vocabulary.build([["a b c"] * 2], 10, rule=2, min_rows=1)
TEXTS = st.lists(st.sampled_from(["a", "Bb", "c" * 40, "é,", "e\u0301", "🍲", "\n"]), max_size=60).map(" ".join)


@pytest.fixture(scope="module")
def bert():
    return load_backbone("bert-tiny", False, 32)


@given(TEXTS)
def test_the_tagger_reads_every_word_once_at_its_first_subword(bert, text):
    cut = ner.tokenize(bert, VOCABULARY, text)
    assert "".join(text[a:b] for a, b in cut.spans) == "".join(text.split())
    assert all(len(window.tokens) <= 32 for window in cut.windows)
    read = [window.tokens[at] for window in cut.windows for at in window.unit_positions]
    first_pieces = [bert.tokenizer.encode(word).ids[1] for word in cut.words]  # after that for a space
    assert read == first_pieces


@given(TEXTS)
def test_the_language_model_is_fed_the_word_before_each(bert, text):
    cut = lm.tokenize(bert._replace(window=16), VOCABULARY, text)
    fed = [window.tokens[at] for window in cut.windows for at in window.unit_positions]
    assert fed == [0, *VOCABULARY.look_up(cut.words)][:-1] and all(len(each.tokens) <= 16 for each in cut.windows)


@pytest.mark.parametrize("task", tasks.TASKS.values(), ids=tasks.TASKS)
def test_an_accent_saved_apart_from_its_letter_changes_no_token(bert, task):
    assert (
        task.encoder.tokenize(bert, VOCABULARY, "Zoe\u0308 a")[:2]
        == task.encoder.tokenize(bert, VOCABULARY, "Zoë a")[:2]
    )


def test_a_sketch_written_under_another_word_rule_is_cut_again():
    counts = VOCABULARY.count(kyc.Sketch(texts=1, words=9, counts={"a-b": 2, "A": 1, "": 3, "c": 0}))
    assert counts.cased == {"a": 2, "b": 2, "A": 1} and counts.by_column.tolist() == [0, 3, 2, 0]


def test_the_classifier_reads_all_of_a_long_text_and_every_window_counts(bert):
    text = "abcdefghij " + "x " * 99 + "end"
    tokenized = classify.tokenize(bert, VOCABULARY, text)
    lengths = [len(window.tokens) for window in tokenized.windows]
    read = bert.tokenizer.decode([token for window in tokenized.windows for token in window.tokens])
    assert read.split() == text.split()
    assert max(lengths) <= bert.window and max(lengths) - min(lengths) <= 1
    scores = np.log([[0.6, 0.4], [0.01, 0.99], [0.6, 0.4]])
    assert classify.TASK.predict(["a", "b"], tokenized, scores)["probabilities"]["b"] == pytest.approx(0.779, abs=1e-3)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(0, 4))
def test_the_tags_are_the_best_valid_sequence(seed, length):
    tags, scores = ["O", "B-A", "I-A", "B-B", "I-B"], np.random.default_rng(seed).normal(size=(length, 5))
    valid = [
        list(path)
        for path in itertools.product(range(5), repeat=length)
        if all(b not in (2, 4) or a in (b - 1, b) for a, b in itertools.pairwise((0, *path)))
    ]
    assert ner.viterbi(tags, scores) == max(valid, key=lambda path: scores[range(length), path].sum())


@pytest.mark.parametrize(("name", "kernels"), [("moe", True), ("moe", False), ("moe-g", True)])
def test_a_mixture_and_its_loss_are_as_defined(name, kernels, float64):
    rng = np.random.default_rng(0)
    head = heads.get(name)
    shapes = head.init(jax.random.key(0), heads.Sizes(4, 5, 2, 8, 3, experts=3, expert_kernels=kernels))
    params, x = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes), rng.normal(size=(6, 4))
    own = np.einsum("ud,edk->uek", x, params["experts"].get("kernel", np.zeros((3, 4, 5)))) + params["experts"]["bias"]
    experts = special.softmax((x @ params["out"]["kernel"] + params["out"]["bias"])[:, None] + own, -1)
    sketch, read = rng.normal(size=2), x
    if name == "moe-g":
        hidden = (sketch @ params["first"]["kernel"] + params["first"]["bias"]).clip(0)
        read = np.tile(hidden @ params["second"]["kernel"] + params["second"]["bias"], (6, 1))
    gate = read @ params["gate"]["kernel"] + params["gate"]["bias"]
    found = head.log_probabilities(params, x, read[0])
    np.testing.assert_allclose(np.exp(found), np.einsum("ue,uek->uk", special.softmax(gate, -1), experts), rtol=1e-9)

    right, others = experts[np.arange(5), :, np.arange(5)], special.softmax(gate[:5, 1:], -1)
    loss = -np.log(right[:, 0]) - 0.8 * np.log((others * right[:, 1:]).sum(1)) + 0.1 * special.entr(others).sum(1)
    batch = heads.HeadBatch(np.array([0, 1, 2, 3, 4, -1]), sketch, client=0)
    np.testing.assert_allclose(head.loss(params, x, batch), loss.mean(), rtol=1e-9)


def test_the_mogrifier_follows_its_equations(float64):
    config, rng = mogrifier.MogrifierConfig(7, width=6, rank=2), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) / 2, mogrifier.init(config, jax.random.key(0)))
    tokens, sigmoid, states = [3, 1, 6, 0], special.expit, np.zeros((2, 2, 6))
    found = mogrifier.Mogrifier(config).apply({"params": params}, np.array([tokens]))[0]
    for token, output in zip(tokens, found):
        x = params["embedding"][token] * 6**0.5
        for number, (h, c) in enumerate(states):
            layer = params[f"layer_{number}"]
            for turn, (a, b) in enumerate(zip(layer["down"], layer["up"]), 1):
                x, h = (2 * sigmoid(h @ a @ b) * x, h) if turn % 2 else (x, 2 * sigmoid(x @ a @ b) * h)
            i, f, j, o = np.split(np.r_[x, h] @ layer["kernel"] + layer["bias"], 4)
            c = sigmoid(f) * c + np.minimum(1 - sigmoid(f), sigmoid(i)) * np.tanh(j)
            x = sigmoid(o) * np.tanh(c)
            states[number] = x, c
        np.testing.assert_allclose(output, states[:, 0].sum(0) * params["gain"], atol=1e-12)
