import json
import re
import shutil
from html.parser import HTMLParser

import fsspec
import numpy as np
import pytest
import tokenizers
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

from dam_jax import kyc, models, style
from dam_jax.kyc import features, inference
from dam_jax.models.weights import tensor_files
from dam_jax.style import seq2seq
from tests.cli.helpers import dam
from tests.kyc import toy as kyc_toy
from tests.kyc.test_stored import STORED as KYC
from tests.style import toy
from tests.style.test_stored_run import STORED

HOSTILE = '<script>alert("x")</script><img src=//a onerror=b>'


def test_a_style_export_has_the_runs_weights_and_names_its_tokens(tmp_path):
    assert dam(f"export {STORED} {tmp_path}") == 0
    found, stored = (tensor_files.read(epath.Path(each, "model.safetensors")) for each in (tmp_path, STORED / "model"))
    np.testing.assert_equal(found, stored)
    named = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (named["pad_token"], named["eos_token"]) == ("<pad>", "</s>") and models.load(str(tmp_path)).kind == "t5"


@pytest.mark.parametrize("task", ["classify", "ner"])
def test_an_exported_head_gives_the_runs_probabilities(tmp_path, task):
    assert dam(f"export {KYC}/{task}_2 {tmp_path}") == 0
    model, head = kyc.load(KYC / f"{task}_2"), tensor_files.read(epath.Path(tmp_path, "head.safetensors"))
    (encoded,) = features.encode(model, ["Ann is joy"])
    x = encoded.features
    if "hidden.weight" in head:
        x = np.hstack([x, (x @ head["hidden.weight"].T + head["hidden.bias"]).clip(0)])
    logits = x @ head["out.weight"].T + head["out.bias"]
    (expected,) = inference.scores(model, [encoded], inference.ANONYMOUS)
    np.testing.assert_allclose(logits - np.logaddexp.reduce(logits, 1, keepdims=True), expected, atol=2e-3)


def test_a_language_model_cannot_be_exported(tmp_path, capfd):
    assert dam(f"export {KYC}/lm_2 {tmp_path}/new") == 2
    assert "no class" in capfd.readouterr().err and not (tmp_path / "new").exists()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def report(run, options=""):
    assert dam(f"report {run} --out {run}.html --force {options}") == 0
    page = Page(run.with_suffix(".html"))
    assert "script" not in page.tags and all(link.startswith("data:") for link in page.links)
    return page


def test_a_style_report_shows_curves_metrics_and_rewrites_as_text(tmp_path):
    toy.write(tmp_path)
    run = shutil.copytree(STORED, tmp_path / "run")
    (run / "samples.json").write_text(json.dumps([[f"{HOSTILE}. pie is good", "up"]]))
    assert "pie is" not in report(run).text
    page = report(run, "--training-text")
    assert page.links and f"{HOSTILE}. pie is bad" in page.text and "s_acc" not in page.text
    assert re.search(r"s_acc\s+100\.0", report(run, f"--data {tmp_path}/food --judge tfidf --fluency-model none").text)
    (run / "samples.json").write_text('[["pie is good", "sideways"]]')
    assert dam(f"report {run} --out {tmp_path}/new.html --training-text") == 2
    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished": true', '"finished": false'))
    assert "has not finished" in report(run).text


@pytest.mark.parametrize(("task", "said"), [("classify", "%)"), ("ner", "PER"), ("lm", "log-probability")])
def test_a_kyc_report_shows_each_client(tmp_path, task, said):
    kyc_toy.write(tmp_path, task)
    (tmp_path / "clients/a").rename(tmp_path / "clients/<script>")
    page = report(shutil.copytree(KYC / f"{task}_2", tmp_path / "run"), f"--data {tmp_path}/clients --limit 2")
    assert "<script>" in page.text and "With its sketch" in page.text and said in page.text


def test_a_run_lives_behind_a_buckets_address(tmp_path):
    """With a file system in memory. Orbax reaches buckets by itself, so no step is taken."""

    class Bucket(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("s3://"))

    fsspec.register_implementation("s3", Bucket, clobber=True)
    toy.write(tmp_path)
    parent = shutil.copytree(STORED, tmp_path / "parent")
    record = json.loads((parent / "run.json").read_text())
    (parent / "run.json").write_text(json.dumps(record | {"stages": {}}))  # or it would take an inner step
    assert dam(f"style adapt {parent} {tmp_path}/food --shots 4 --steps 0 --out s3://own/run") == 0
    assert Bucket().exists("/own/run/model/model.safetensors")
    assert list(style.transfer(style.load("s3://own/run"), ["pie is good"], "down")) == ["pie is bad"]
    assert (
        dam("export s3://own/run s3://own/export")
        == dam(f"report s3://own/run --out {tmp_path}/a.html --training-text")
        == 0
    )
    assert "Rows that the run trained on" in Page(tmp_path / "a.html").text


def test_an_exported_bart_spells_its_label_as_training_did(tmp_path):
    bart = models.load("bart-tiny")
    bart.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)  # as bart-base has it
    models.save(bart, tmp_path / "bart")
    settings = style.Settings(pretrain_steps=0, meta_steps=0)
    style.train(
        [[{"source": "u late", "target": "you are late"}]],
        tmp_path / "run",
        model=str(tmp_path / "bart"),
        settings=settings,
    )
    assert dam(f"export {tmp_path}/run {tmp_path}/out") == 0
    model, exported = style.load(tmp_path / "run"), models.load(str(tmp_path / "out")).tokenizer
    assert exported.encode("target: U late.").ids == seq2seq.tokens(model, ["target", ":", "U", "late", "."])
