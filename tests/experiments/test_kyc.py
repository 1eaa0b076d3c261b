import json

import pytest

from dam_jax import kyc
from tests.experiments.helpers import experiment
from tests.kyc import toy
from tests.kyc.test_stored import STORED


@pytest.mark.slow
def test_the_tables_agree_with_evaluate(tmp_path):
    for task, name in (("classify", "sentiment"), ("lm", "lm")):
        toy.write(tmp_path, task)
        (tmp_path / "clients").rename(tmp_path / name)
    printed = experiment("kyc", tmp_path, tmp_path / "work", "--preset", "tiny", "--out", tmp_path)
    cell = json.loads((tmp_path / "kyc_tiny_test.json").read_text())["cells"]["lm/0/ours/0"]["clients"][toy.NEW]
    expected = kyc.evaluate(kyc.load(tmp_path / "work/lm/0/ours/0"), tmp_path / "lm")["clients"][toy.NEW]
    assert cell["with_sketch"] == pytest.approx(expected["with_sketch"], abs=0.01)
    assert f"| new | {cell['without_sketch']:.1f} |" in printed and (tmp_path / "kyc_tiny_test.png").exists()


@pytest.mark.slow
def test_the_speed_benchmark_runs(tmp_path):
    toy.write(tmp_path, "lm")
    experiment("kyc_speed", STORED / "lm_2", tmp_path / "clients/a", "--tiny", "--out", tmp_path)
    result = json.loads((tmp_path / "kyc_speed.json").read_text())
    assert result["sketches"]["largest_difference"] < 1e-5 and list(result["lm"]["latency"]) == ["10", "20"]
