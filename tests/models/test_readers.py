"""The encoders and decoders against PyTorch's stored outputs, and as readers of whole texts."""

import contextlib
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers.processors import TemplateProcessing

from dam_jax import models
from dam_jax.errors import InputError
from dam_jax.models.frozen import reading
from tests.models.test_encoder_decoders import stored_model

TEXTS = ["a long one " * 30, "", "short", "somewhat longer than that", "tiny"]


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "llama", "llama3", "qwen2", "qwen3"]
)
def test_outputs_equal_pytorchs_and_survive_saving(name, tmp_path):
    folder = stored_model(name, tmp_path)
    models.save(models.load(str(folder)), tmp_path / "saved")
    model, stored = models.load(str(tmp_path / "saved")), dict(np.load(folder / "outputs.npz"))
    expected = stored.pop("logits")
    np.testing.assert_allclose(model.network().apply({"params": model.params}, *stored.values()), expected, atol=1e-4)


def test_bert_loads_from_under_a_head_and_with_tensorflows_names(tmp_path):
    folder = stored_model("bert", tmp_path)
    expected, tensors = models.load(str(folder)).params, safetensors.numpy.load_file(folder / "model.safetensors")
    old = {
        f"bert.{k}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in tensors.items()
    }
    safetensors.numpy.save_file(old, folder / "model.safetensors")
    np.testing.assert_equal(models.load(str(folder)).params, expected)


def test_pooling_ignores_padding_keeps_order_and_reads_a_long_text_whole():
    bert = models.load("bert-tiny")
    bert.tokenizer.post_processor = TemplateProcessing("<unk> $A </s>", special_tokens=[("<unk>", 2), ("</s>", 1)])
    pooled = reading.pooled(bert, [*TEXTS, TEXTS[0] + "and an end"])
    for i in (1, 2, 3):
        ids = np.array([bert.tokenizer.encode(TEXTS[i]).ids])
        (states,) = jax.jit(bert.network().apply)({"params": bert.params}, ids, ids >= 0)
        np.testing.assert_allclose([pooled.mean[i], pooled.peak[i]], [states.mean(0), states.max(0)], atol=1e-5)
    assert np.abs(pooled.mean[0] - pooled.mean[-1]).max() > 1e-3


def test_log_perplexity_is_the_mean_surprise_of_a_texts_tokens():
    gpt2 = models.load("gpt2-tiny")
    found = reading.log_perplexities(gpt2, TEXTS)
    ids = np.array([gpt2.config.start_id, *gpt2.tokenizer.encode(TEXTS[3]).ids])
    log_p = jax.nn.log_softmax(jax.jit(gpt2.network().apply)({"params": gpt2.params}, ids[None, :-1])[0])
    assert found[3] == pytest.approx(-log_p[np.arange(len(ids) - 1), ids[1:]].mean().item(), abs=1e-5)
    assert np.isfinite(found).tolist() == [True, False, True, True, True]


def test_dropout_acts_in_a_gpt2():
    gpt2 = models.load("gpt2-tiny")
    apply = jax.jit(
        lambda key: gpt2.network(dropout=0.5).apply(
            {"params": gpt2.params}, np.ones((1, 3), int), rngs={"dropout": key}
        )
    )
    assert not np.allclose(apply(jax.random.key(0)), apply(jax.random.key(1)))


@pytest.mark.parametrize(
    ("name", "changes", "refused"),
    [
        ("gpt2-tiny", {"bos_token_id": 50256, "eos_token_id": 1}, None),
        ("gpt2-tiny", {"bos_token_id": 50256, "eos_token_id": 50256}, "bos_token_id = 50256"),
        ("t5-tiny", {"decoder_start_token_id": 384}, "decoder_start_token_id = 384"),
    ],
)
def test_a_special_token_outside_the_vocabulary_is_never_used(tmp_path, name, changes, refused):
    models.save(models.load(name), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(InputError, match=refused) if refused else contextlib.nullcontext():
        assert models.load(str(tmp_path)).config.start_id == 1
