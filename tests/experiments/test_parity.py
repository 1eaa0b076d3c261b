"""These scripts need the `peers` extra. Without it, tests/models compares with PyTorch's stored outputs."""

import json

import pytest

from tests.experiments.helpers import experiment
from tests.kyc.test_stored import STORED
from tests.style import toy

pytest.importorskip("transformers")
pytest.importorskip("torch")


def test_a_model_agrees_with_pytorch(tmp_path):
    toy.write(tmp_path)
    experiment("parity", tmp_path / "model", "--out", tmp_path)
    (found,) = json.loads((tmp_path / "parity.json").read_text())["models"].values()
    assert found["largest_difference"] < 1e-4 * found["largest_output"] and found["same_greedy_tokens"]


def test_an_exported_run_agrees_with_pytorch(tmp_path):
    experiment("export_parity", STORED / "classify_2", STORED / "ner_2", "--out", tmp_path)
    found = json.loads((tmp_path / "export_parity.json").read_text())["runs"]
    assert len(found) == 2 and all(run["same_tokens"] and run["difference"] < 1e-3 for run in found)
