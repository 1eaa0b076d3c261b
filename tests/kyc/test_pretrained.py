"""Pretrained backbones: a GPT-2, and encoders that were fine-tuned for the task."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from etils import epath

from dam_jax import kyc, models
from dam_jax.kyc import features
from dam_jax.kyc.tasks import pretrained_lm, word_completions
from dam_jax.models import gpt2, task_heads
from dam_jax.models.weights import tensor_files
from dam_jax.tools import export
from tests.kyc import toy

UNTRAINED = kyc.Settings(**toy.SMALL, head_steps=0, folds=0, virtual_clients=1, fine_tune=False)
TAGGED = {"a": [(["Ann", "in", "Rio"], ["B-PER", "O", "B-LOC"])] * 4}
LABELLED = {"a": [("joy", "up"), ("woe", "down")] * 2}


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    toy.write(folder, "lm")
    small = models.load("gpt2-tiny")._replace(config=gpt2.Gpt2Config(384, 16, 2, 16, 1, 32, start_id=1))
    models.save(small.with_random_weights(0), folder / "gpt2")
    settings = dataclasses.replace(UNTRAINED, head_steps=20, virtual_clients=3)
    return folder, toy.train(folder, "lm", settings=settings, model=str(folder / "gpt2"))


def test_without_a_sketch_the_language_model_is_the_gpt2_and_a_bias(language_model):
    folder, model = language_model
    gpt, text = models.load(str(folder / "gpt2")), "Bax, </s>!"
    ids = np.array([1, *model.backbone.tokenizer.encode(text).ids])
    logits = gpt.network().apply({"params": gpt.params}, ids[None, :-1])[0] + model.weights["none"]["out"]["bias"]
    expected = jax.nn.log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]].sum()
    found, empty = kyc.predict(model, [text, ""])
    assert found == {"log_probability": pytest.approx(float(expected), abs=1e-4), "words": 2, "tokens": 11}
    assert empty == {"log_probability": 0, "words": 0, "tokens": 0} and "kernel" not in model.weights["none"]["out"]


def test_a_sketch_is_converted_to_tokens_even_where_no_word_is_in_the_vocabulary(language_model):
    model, sketch = language_model[1], kyc.sketch(["zzq"] * 100, min_count=1)
    by_token = pretrained_lm.by_token(model.backbone, model.vocabulary.count(sketch)).by_column
    assert by_token[[model.backbone.tokenizer.token_to_id(letter) for letter in "zqa"]] == pytest.approx([200, 100, 0])
    (fitted,), (plain,) = kyc.predict(model, ["zzq"], sketch), kyc.predict(model, ["zzq"])
    assert fitted["log_probability"] > plain["log_probability"] + 2 and kyc.coverage(model, sketch)["known_share"] == 1


def test_a_clients_word_completions_are_interpolated(float64):
    tokenizer = models.load("gpt2-tiny").tokenizer
    table = word_completions.table((tokenizer.encode(word), count) for word, count in [("ab", 6), ("ac", 2), ("a", 1)])
    begun = word_completions.word_prefixes(tokenizer.encode("x a"))
    logits = np.random.default_rng(0).normal(size=(4, 384))
    shift = word_completions.interpolation_shift(logits, word_completions.look_up(table, None, begun, 4))
    own = np.zeros(384)
    own[[tokenizer.token_to_id(letter) for letter in "bc"]] = 0.5 * 6 / 10, 0.5 * 2 / 10
    assert begun == ["Ġ", "Ġx", "Ġ", "Ġa"] and not shift[1].any()
    np.testing.assert_allclose(jax.nn.softmax(logits + shift)[3], own + 0.6 * jax.nn.softmax(logits[3]), rtol=1e-6)


def test_the_language_model_is_exported_with_its_bias(language_model):
    folder, model = language_model
    export.write(folder / "run", folder / "exported")
    np.testing.assert_equal(models.load(str(folder / "exported")).params, jax.device_get(model.backbone.params))
    bias = tensor_files.read(epath.Path(folder / "exported/head.safetensors"))["out.bias"]
    np.testing.assert_array_equal(bias, model.weights["none"]["out"]["bias"])


@pytest.mark.slow
def test_a_gpt2_can_be_fine_tuned_under_the_papers_head(language_model):
    folder, frozen = language_model
    changes = {"fine_tune": True, "trunk_steps": 20, "trunk_rate": 2e-2, "head": "decompose", "head_steps": 2}
    tuned = toy.train(folder, "lm", "tuned", dataclasses.replace(UNTRAINED, **changes), model=str(folder / "gpt2"))
    before, after = (next(kyc.predict(each, ["bax dex"])) for each in (frozen, tuned))
    assert after["log_probability"] > before["log_probability"] + 5


def fine_tuned_tagger(folder, labels, likeliest):
    """Its head gives every word the one label."""
    model = models.load("bert-tiny")
    models.save(model, folder := epath.Path(folder))
    out = {"kernel": np.zeros((64, len(labels)), "float32"), "bias": np.float32(9) * (np.array(labels) == likeliest)}
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensor_files.write(
        task_heads.to_hub(model.config, tensor_files.read(weights), task_heads.TaskHead(labels, out, None)), weights
    )
    stated = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(labels))}
    config.write_text(json.dumps(json.loads(config.read_text()) | stated))
    return str(folder)


def test_a_fine_tuned_taggers_head_is_loaded_by_its_labels_names(tmp_path, caplog):
    name = fine_tuned_tagger(tmp_path / "tagger", ["I-MISC", "I-loc", "O"], "I-loc")
    kyc.train("ner", TAGGED, tmp_path / "run", model=name, settings=UNTRAINED)
    ((entity,),) = (each["entities"] for each in kyc.predict(kyc.load(tmp_path / "run"), ["Rio"]))
    assert entity["label"] == "LOC" and entity["probabilities"] == pytest.approx({"O": 0, "LOC": 1, "PER": 0}, abs=1e-3)
    assert "no help with B-PER, I-PER" in caplog.text


def test_a_head_with_other_labels_is_left_out(tmp_path):
    name = fine_tuned_tagger(tmp_path / "tagger", ["O", "B-GENE", "I-GENE"], "B-GENE")
    kyc.train("ner", TAGGED, tmp_path / "run", model=name, settings=UNTRAINED)
    assert not kyc.load(tmp_path / "run").weights["none"]["out"]["bias"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "kind"),
    [("classify", "bert"), ("classify", "distilbert"), ("classify", "roberta"), ("ner", "xlm-roberta")],
)
def test_a_fine_tuned_model_answers_as_in_pytorch_and_is_exported_as_one(tmp_path, task, kind):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    labels = ["UP", "DOWN"] if task == "classify" else ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    auto = getattr(transformers, f"AutoModelFor{'Sequence' if task == 'classify' else 'Token'}Classification")
    sizes = {"vocab_size": 384, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.3, id2label=dict(enumerate(labels)))
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(tmp_path / "theirs")
    (tokenizer := models.load("bert-tiny").tokenizer).save(str(tmp_path / "theirs/tokenizer.json"))
    rows, settings = LABELLED if task == "classify" else TAGGED, dataclasses.replace(UNTRAINED, hidden=0)
    kyc.train(task, rows, tmp_path / "run", model=str(tmp_path / "theirs"), settings=settings)
    export.write(tmp_path / "run", tmp_path / "exported")
    model = kyc.load(tmp_path / "run")
    ours = kyc.inference.scores(model, kyc.features.encode(model, ["Rio"]), kyc.inference.ANONYMOUS)[0][0]
    for folder in ("theirs", "exported"):
        theirs = auto.from_pretrained(tmp_path / folder).eval()
        log_p = theirs(torch.tensor([tokenizer.encode("Rio").ids])).logits[0].log_softmax(-1).tolist()
        by_name = dict(zip(map(str.lower, theirs.config.id2label.values()), log_p[1] if task == "ner" else log_p))
        assert ours == pytest.approx([by_name[label.lower()] for label in model.labels], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "text_prefix", "read"),
    [("e5-small-v2", None, " query: joy"), ("e5-small-v2", False, " joy"), ("bert", None, " joy")],
)
def test_e5_reads_its_prefix_and_so_does_its_export(tmp_path, name, text_prefix, read):
    models.save(models.load("bert-tiny"), tmp_path / name)
    settings = dataclasses.replace(UNTRAINED, head="none", text_prefix=text_prefix)
    kyc.train("classify", LABELLED, tmp_path / "run", model=str(tmp_path / name), settings=settings)
    model = kyc.load(tmp_path / "run")
    (((window,), *_),) = features.tokenize(model, ["joy"])
    export.write(tmp_path / "run", tmp_path / "out")
    assert model.backbone.tokenizer.decode(window.tokens) == read
    assert models.load(str(tmp_path / "out")).tokenizer.encode("joy").ids == window.tokens
    limit = json.loads((tmp_path / "out/tokenizer_config.json").read_text())["model_max_length"]
    assert limit == model.backbone.config.max_length
