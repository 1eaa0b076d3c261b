import importlib
import json

import pytest

from examples import train_at_test_time
from experiments import common
from experiments.meta import compare, language_models, measuring, report
from tests.examples import data
from tests.experiments.helpers import RESULTS_PAGES, experiment, in_process


def test_rates_climb_to_the_best_and_a_zero_stays():
    assert measuring.climb((0.003, 0.0), lambda rates: -abs(rates[0] - 0.11)) == (0.1, 0.0)
    assert measuring.climb((1.0, 1.0), lambda rates: -abs(rates[0] - 0.3) - abs(rates[1] - 10)) == (0.3, 10)


def test_a_model_is_chosen_on_dev_within_the_limit_and_never_a_diverged_one():
    scores = [(float("nan"), 0), (5, 1), (4, 9), (3, 2)]
    points = [{"updates": count, "dev": dev, "test": test} for count, (dev, test) in enumerate(scores, 1)]
    study = compare.Study(None, None, None, lower_is_better=True)
    assert compare.best_on_dev(study.merit, points, limit=3)["test"] == 9


@pytest.mark.slow
def test_the_scripts_measure_resume_and_report(tmp_path, capsys):
    arguments = "meta.compare", "learn_while_reading", data.posts(tmp_path / "posts"), "--quick", "--out", tmp_path
    assert "seed 2" in experiment(*arguments)
    result = json.loads((tmp_path / "meta_learn_while_reading.json").read_text())
    assert experiment(*arguments) == ""
    assert result["arms"]["exact"]["updates_in_equal_time"] == result["size"]["updates"]
    assert all(run["equal_updates"]["updates"] <= result["size"]["updates"] for run in result["arms"]["exact"]["runs"])

    in_process("meta.report", f"--out {tmp_path}")
    printed = capsys.readouterr().out
    assert "| plain, frozen |" in printed
    assert (tmp_path / "meta_curves.png").exists()


def test_the_page_shows_the_stored_results():
    tables = report.tables(report.load(common.RESULTS))
    assert len(tables) == 4 and all(table in RESULTS_PAGES for table in tables)


@pytest.mark.parametrize("name", compare.LOWER_IS_BETTER)
def test_an_examples_defaults_are_those_that_were_tuned_and_measured(name):
    example, result = importlib.import_module(f"examples.{name}"), report.load(common.RESULTS)[name]
    assert {arm: tuple(record["rates"]) for arm, record in result["arms"].items()} == example.ARMS
    assert result["size"] == example.Size()._asdict()


def test_the_page_and_the_example_agree_with_what_was_measured_on_a_pretrained_model():
    result = common.load(common.RESULTS / "language_read.json")
    assert language_models.table(result) in RESULTS_PAGES
    assert (result["model"], result["size"]) == (train_at_test_time.MODEL, train_at_test_time.Size()._asdict())
    tuned = {name: arm["rates"] for name, arm in result["arms"].items()}
    assert tuned == {name: [arm.outer_rate, arm.inner_rate] for name, arm in train_at_test_time.ARMS.items()}
