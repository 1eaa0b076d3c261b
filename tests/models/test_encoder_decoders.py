"""`stored/` holds tiny random models with PyTorch's logits; `experiments.parity.networks --fixtures` wrote it."""

import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer
from tokenizers.models import BPE

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.models import decoding

STORED = Path(__file__).parent / "stored"


def stored_model(name, tmp_path):
    copy = shutil.copytree(STORED / name, tmp_path / "model")
    Tokenizer(BPE()).save(str(copy / "tokenizer.json"))
    return copy


@pytest.fixture(params=["v1_0", "v1_1", "bart"])
def folder(request, tmp_path):
    return stored_model(request.param, tmp_path)


def opened(folder, **options):
    model, stored = models.load(str(folder)), dict(np.load(folder / "outputs.npz"))
    network = model.network(**options)
    apply = jax.jit(lambda *inputs, key=None: network.apply({"params": model.params}, *inputs, rngs=key))
    return model, stored, apply


def test_logits_equal_pytorchs_on_a_padded_batch(folder):
    model, stored, apply = opened(folder)
    assert model.kind == "bart" or model.config.tied == (not model.config.gated)
    np.testing.assert_allclose(apply(stored["source"], stored["mask"], stored["fed"]), stored["logits"], atol=1e-4)


def test_saving_gives_back_the_hubs_tensors(folder, tmp_path):
    model = models.load(str(folder))
    models.save(model, tmp_path / "saved")
    np.testing.assert_equal(
        *(safetensors.numpy.load_file(f / "model.safetensors") for f in (tmp_path / "saved", folder))
    )
    assert models.load(str(tmp_path / "saved")).config == model.config


def test_dropout_follows_its_key_and_bfloat16_stays_close(folder):
    _, stored, apply = opened(folder, dropout=0.2)
    inputs = stored["source"], stored["mask"], stored["fed"]
    first, again, other = (apply(*inputs, key={"dropout": jax.random.key(seed)}) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)
    narrow = opened(folder, dtype="bfloat16")[2](*inputs)
    assert narrow.dtype == "float32" and 0 < np.abs(narrow - stored["logits"]).mean() < 0.05


def test_greedy_with_a_cache_equals_greedy_without(folder):
    model, stored, apply = opened(folder)
    fed = np.zeros((3, 15), int)
    for at in range(14):
        ended = (fed[:, 1:] == 1).any(1)
        fed[:, at + 1] = np.where(ended, 0, apply(stored["source"], stored["mask"], fed)[:, at].argmax(-1))
    tokens = decoding.greedy(model.network(), model.params, stored["source"], stored["mask"], 14)
    np.testing.assert_array_equal(tokens, fed[:, 1:])


def test_a_beam_as_wide_as_the_vocabulary_finds_the_best_pairs(folder):
    model, stored, apply = opened(folder)
    source, mask, stop = stored["source"], stored["mask"], np.array([5, 1, 7])
    found = decoding.beam_search(model.network(), model.params, source, mask, 2, 24, stop)
    log_p = np.array([jax.nn.log_softmax(apply(source, mask, np.full((3, 2), (0, a)))) for a in range(24)])
    for row in range(3):
        scores = {(a, b): log_p[a, row, 0, a] + log_p[a, row, 1, b] for a, b in itertools.product(range(24), repeat=2)}
        scores = {pair: score for pair, score in scores.items() if pair[0] not in (1, stop[row])}
        scores |= {(a, 0): log_p[a, row, 0, a] for a in (1, stop[row])}
        best = sorted(scores, key=scores.get, reverse=True)[:24]
        np.testing.assert_allclose(found.log_probability[row], [scores[pair] for pair in best], atol=1e-4)
        assert tuple(found.tokens[row, 0].tolist()) == best[0]
        np.testing.assert_array_equal(found.finished[row], np.isin(found.tokens[row], (1, stop[row])).any(1))


def test_a_bias_steers_the_search_but_not_the_probabilities(folder):
    model, stored, apply = opened(folder)
    source, mask, bias = stored["source"], stored["mask"], np.zeros((3, 24), np.float32)
    bias[[0, 1, 2], [7, 8, 9]] = 50
    found = decoding.beam_search(model.network(), model.params, source, mask, 4, 2, limit=2, bias=bias, opening=(5,))
    assert found.tokens[:, 0].tolist() == [[token, token, 0, 0] for token in (7, 8, 9)]
    log_p = jax.nn.log_softmax(apply(source, mask, np.array([[0, 5, token] for token in (7, 8, 9)])))
    np.testing.assert_allclose(found.log_probability[:, 0], log_p[[0, 1, 2], 1:, [7, 8, 9]].sum(1), atol=1e-4)


def test_a_shortlist_is_the_model_with_the_other_tokens_struck_out(folder):
    model, stored, apply = opened(folder)
    source, mask, kept = stored["source"], stored["mask"], np.array([3, 11, 20])
    among = decoding.shortlisted(model.network(), model.params, kept)
    found = decoding.beam_search(model.network(), model.params, source, mask, 1, 3, among=among)
    log_p = jax.nn.log_softmax(apply(source, mask, np.zeros((3, 1), int))[:, 0, kept])
    np.testing.assert_array_equal(found.tokens[..., 0], kept[np.argsort(-log_p)])
    np.testing.assert_allclose(found.log_probability, -np.sort(-log_p), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("v1_0", {"model_type": "mamba"}, "only t5"),
        ("v1_0", {"d_ff": 7}, "shape"),
        ("v1_0", {"num_layers": 5}, "lacks the weight"),
        ("v1_0", {"dense_act_fn": "mish"}, "activation mish"),
        ("bart", {"decoder_attention_heads": 2}, "differ in heads"),
        ("bert", {"position_embedding_type": "relative_key"}, "absolute"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_a_model_that_does_not_match_is_named(tmp_path, name, change, message):
    folder = stored_model(name, tmp_path)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        models.load(str(folder))
