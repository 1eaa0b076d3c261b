import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from dam_jax import cli, style
from dam_jax.cli import devices
from dam_jax.data import corpora, domains
from dam_jax.data.text import words
from dam_jax.style import pair_files
from dam_jax.style.rewriter.distillation.drafting import ATTEMPTS
from dam_jax.tools import demo
from tests.style import toy
from tests.style.test_stored_run import STORED


@pytest.mark.slow
def test_bench_methods_agree(capfd):
    def bench(method):
        shape = "--model t5-tiny --tasks 2 --sentences 1 --tokens 4 --inner-lr 0.01 --repeats 1 --json"
        assert cli.run(["bench", *shape.split(), "--method", method]) == 0
        return json.loads(capfd.readouterr().out)

    auto, plain = bench("auto"), bench("autodiff")
    assert (auto["method"], plain["method"], plain["factored_share"]) == ("factored", "autodiff", 0)
    assert auto["factored_share"] > 0.99 and auto["temp_bytes"] < plain["temp_bytes"]
    assert [auto["loss"], auto["grad_norm"]] == pytest.approx([plain["loss"], plain["grad_norm"]], rel=1e-4)


@pytest.mark.slow
def test_bench_compares_the_methods_and_draws_them(capfd, tmp_path):
    shape = "--model stream --tasks 1 --tokens 2 --inner-steps 2 --inner-lr 30 --repeats 1 --json --compare"
    assert cli.run(["bench", *shape.split(), "--plot", str(tmp_path / "bench.png")]) == 0
    norms = {method: result["grad_norm"] for method, result in json.loads(capfd.readouterr().out).items()}
    assert [norms["auto"], norms["factored"]] == pytest.approx([norms["autodiff"]] * 2, rel=1e-4)
    assert norms["first_order"] != pytest.approx(norms["autodiff"], rel=1e-3)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert cli.run(["bench", "--plot", str(tmp_path / "bench.txt")]) != 0
    assert "must end in .png" in capfd.readouterr().err


def test_the_demo_shows_twenty_pairs():
    test = domains.read_split(demo.SAMPLE / demo.TARGET, "test")
    assert [row.label for row in test].count("positive") == 10 and len(test) == 20


def test_the_demo_prints_each_sentence_and_its_rewrite(tmp_path, monkeypatch, capfd):
    """On the toy task, from a model that has learned it: the bundled sample needs the real T5."""
    toy.write(tmp_path)
    monkeypatch.setattr(demo, "SAMPLE", tmp_path)
    monkeypatch.setattr(demo, "SOURCES", ("pets", "cars"))
    monkeypatch.setattr(demo, "TARGET", "food")
    assert cli.run(["demo", "--model", str(STORED / "model"), "--steps", "0", "--out", str(tmp_path / "kept")]) == 0
    assert style.load(tmp_path / "kept").labels == ["down", "up"]
    expected = "up {0} is good ! -> down {0} is bad ! down {0} is bad ! -> up {0} is good !"
    assert capfd.readouterr().out.split() == " ".join(map(expected.format, toy.NOUNS["food"].split())).split()


def test_the_sample_is_also_a_folder_of_clients():
    assert sorted(corpora.clients_in(demo.SAMPLE)) == [*demo.SOURCES, demo.TARGET]


def test_the_demo_bundles_every_draft_that_it_may_ask_for():
    wanted = {"negative": "positive", "positive": "negative"}
    rows = domains.read_split(demo.SAMPLE / demo.TARGET, "train")
    keys = {(row.text, wanted[row.label], attempt) for row in rows for attempt in ATTEMPTS}
    assert set(pair_files.drafts_of([demo.DRAFTS])) == keys


def test_the_demos_test_sentences_share_no_four_words_with_its_training_text():
    def phrases(names, split):
        sentences = [words.keys(row.text) for name in names for row in domains.read_split(demo.SAMPLE / name, split)]
        return {tuple(keys[i : i + 4]) for keys in sentences for i in range(len(keys) - 3)}

    assert not phrases([demo.TARGET], "test") & phrases([*demo.SOURCES, demo.TARGET], "train")


def test_help_does_not_import_jax():
    program = "import sys; from dam_jax import cli; cli.run(['--help']); sys.exit('jax' in sys.modules)"
    assert "bench" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_version(capfd):
    assert cli.run(["--version"]) == 0 and capfd.readouterr().out == f"dam {metadata.version('dam-jax')}\n"


@pytest.mark.parametrize(("status", "warns"), [(0, True), (9, False)])
def test_a_gpu_that_jax_cannot_see_gets_a_warning(tmp_path, monkeypatch, caplog, status, warns):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {status}")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(Path, "glob", lambda *_: [])  # whatever this machine has in /dev
    devices.announce.__wrapped__()
    assert ("JAX cannot see it" in caplog.text) == warns
