import json

import pytest

from dam_jax import kyc
from experiments import common
from experiments.corpora import growth
from experiments.kyc import crowding, other_scripts, report, sketch_cost, trunks
from tests.experiments.helpers import RESULTS_PAGES, experiment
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
    experiment("kyc.speed", STORED / "lm_2", tmp_path / "clients/a", "--tiny", "--out", tmp_path)
    result = json.loads((tmp_path / "kyc_speed.json").read_text())
    assert result["sketches"]["largest_difference"] < 1e-5 and list(result["lm"]["latency"]) == ["10", "20"]


@pytest.mark.slow
def test_the_crowding_benchmark_runs(tmp_path):
    toy.write(tmp_path, "lm")
    flags = ("--seconds", 1, "--only", "most texts", "--out", tmp_path)
    printed = experiment("kyc.crowding", STORED / "lm_2", tmp_path / "clients/a", *flags)
    (load,) = json.loads((tmp_path / "kyc_crowding.json").read_text())["loads"].values()
    assert load["crowded"]["requests"] and f"| most texts | {load['usual']['p99']:.0f} |" in printed


@pytest.mark.slow
def test_a_trial_grows_its_lstm_and_agrees_with_evaluate(tmp_path, monkeypatch):
    toy.write(tmp_path, "lm")
    for name in "abcd":
        rows = (tmp_path / "clients" / name / "test.jsonl").read_text().splitlines(True)
        (tmp_path / "clients" / name / "dev.jsonl").write_text("".join(rows[::2]))  # the heads learn from these
    monkeypatch.setattr(trunks, "_LSTM_GROWTH", 10)
    trial = trunks.Trial("lm", "lstm-tiny", toy.SMALL | {"trunk_steps": 20, "head_steps": 5, "folds": 0})
    found = trunks.run_trial("lstm", trial, ["e", "f"], tmp_path / "clients", tmp_path / "work", "test")
    expected = kyc.evaluate(kyc.load(tmp_path / "work/lstm"), tmp_path / "clients")["clients"]["f"]
    assert found["dev_curve"]["20"] < found["dev_curve"]["10"]
    assert found["clients"]["f"]["own"] == pytest.approx(expected["with_sketch"], abs=0.01)


def test_the_sentences_in_other_scripts_lose_their_markup():
    assert [len(rows) for rows in other_scripts.sentences().values()] == [50, 50]
    row = other_scripts.unmarked("[李娜|PER]在[北京|LOC]。")
    assert (row.text, row.entities) == ("李娜在北京。", ((0, 2, "PER"), (3, 5, "LOC")))


def test_the_docs_show_the_stored_results():
    result = common.load(common.RESULTS / "kyc_cpu_test.json")
    assert all(table in RESULTS_PAGES for table in (report.claims(result), *report.tables(result).split("\n\n")))
    trials = common.load(common.RESULTS / "kyc_trunks_test.json")["trials"]
    assert all(table in RESULTS_PAGES for table in trunks.tables(trials).split("\n\n"))
    assert sketch_cost.table(common.load(common.RESULTS / "kyc_sketch_cost.json")) in RESULTS_PAGES
    assert growth.table(common.load(common.RESULTS / "growth.json")) in RESULTS_PAGES
    assert crowding.table(common.load(common.RESULTS / "kyc_crowding.json")["loads"]) in RESULTS_PAGES
