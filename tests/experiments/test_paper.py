import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from dam_jax import style
from dam_jax.style import strategies
from dam_jax.style.rewriter.distillation.teacher import Teacher
from experiments import common
from experiments.style.paper import cells, claims, presets, report, training
from tests.experiments.helpers import ROOT, in_process, write_style_data
from tests.style import toy


@pytest.fixture
def job(tmp_path, monkeypatch):
    write_style_data(tmp_path)
    tiny = presets.PRESETS["tiny"]._replace(backbones={"t5": str(tmp_path / "model")})
    monkeypatch.setitem(presets.PRESETS, "tiny", tiny)
    return training.Job(tmp_path, tmp_path / "work", tmp_path / "out", tmp_path / "scorer.py", tiny)


@pytest.fixture
def paper(job, capsys):
    def run(flags):
        in_process("style.paper.__main__", f"{job.data} {job.work} --preset tiny --out {job.out} {flags}")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("preset", presets.PRESETS.values(), ids=presets.PRESETS)
def test_cells_of_one_name_are_one_run(preset):
    for cell in (cell for table in cells.TABLES.values() for cell in table.values()):
        settings, named = presets.settings(cell, preset), cells.CELLS[cell.name]
        assert settings == presets.settings(named, preset) and cell.backbone == named.backbone
        assert cell.shots == named.shots or strategies.STRATEGIES[settings.strategy].target == "never"


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_daml_atm_is_the_default_rewriter_and_the_loss_as_written_a_row_of_its_own(preset):
    table = cells.TABLES["yelp-1pct"]
    rows = ("DAML-ATM", "ATM alone", "DAML-ATM, the loss as written")
    assert [presets.settings(table[row], presets.PRESETS[preset]).loss for row in rows] == [
        *["made-pairs"] * 2,
        "paper",
    ]


def test_every_row_gets_the_same_time(job):
    seconds = {"pretrain": 1.0, "plain": 2.0, "meta": 3.0}
    common.save(job.out / "step_seconds.json", {"controlgen": seconds, "t5": seconds})
    job, table = job._replace(preset=presets.PRESETS["cpu"]), cells.TABLES["yelp-1pct"]

    def steps(row):
        settings = training.sized(job, table[row])
        return settings.pretrain_steps, settings.meta_steps

    assert steps("DAML-ATM") == steps("ControlGen, maml") == (120, 30) and steps("ATM alone") == (120, 45)
    assert steps("ControlGen, joint") == (120, 90)  # which has no stage on the target alone
    assert [training._adapt_steps(job, table["DAML-ATM"], shots) for shots in (4440, 2)] == [45, 10]


@pytest.mark.slow
def test_rows_share_the_teachers_drafts_and_stage_one(job, monkeypatch):
    asked = []

    def flipped(self, task, texts, biases, key):  # a random teacher's drafts would seldom pass the filter
        asked.extend(texts)
        return [text.replace("good", "bad") if "good" in text else text.replace("bad", "good") for text in texts]

    monkeypatch.setattr(Teacher, "drafts", flipped)
    toy.write_teacher(teacher := job.data / "teacher")
    changes = {"loss": "made-pairs", "teacher": str(teacher), "drafts": 96, "batch_size": 8, "method": "first_order"}
    job = job._replace(preset=job.preset._replace(changes=job.preset.changes | changes))
    first = training.train(job, cells.CELLS["yelp.1pct.atm"])
    drafted = len(asked)
    shutil.rmtree(job.work / "sources")
    second = training.train(job, cells.CELLS["yelp.1pct.daml-atm"])
    assert len(asked) == drafted > 0
    assert len({(run / "training_text/pairs/target.jsonl").read_text() for run in (first, second)}) == 1
    assert len(list((job.work / "sources").iterdir())) == 2


@pytest.mark.slow
def test_a_shared_first_stage_gives_the_weights_of_a_run_from_the_start(job):
    cell = cells.CELLS["yelp.1pct.fgim"]
    settings = presets.settings(cell, job.preset)
    shared = training.on_sources(job, cell, settings)
    style.train(common.sources_for(job.data, "yelp"), job.work / "alone", settings=settings)
    assert len(list(shared.parent.iterdir())) == 2 and list(common.step_seconds(shared)) == ["pretrain", "plain"]
    jax.tree.map(
        np.testing.assert_array_equal, *(style.load(run).state.weights for run in (shared, job.work / "alone"))
    )


@pytest.mark.slow
def test_a_step_is_timed_once_and_the_curve_is_drawn(job, paper, monkeypatch):
    monkeypatch.setitem(presets.PRESETS, "tiny", job.preset._replace(seconds=0.2))
    assert "shots.in-domain.1024\n" in paper("--table shots --list")
    printed = paper(f"--table shots --only shots.in-domain.1024 --scorer {job.scorer}")
    result = json.loads((job.out / "shots.in-domain.1024.json").read_text())
    seconds = common.load(job.out / "step_seconds.json")["t5"]
    assert result["steps"] == pytest.approx([0.08 / seconds["pretrain"], 0.12 / seconds["plain"]], abs=1)
    assert result["rows"] == 4 and (job.out / "shots.png").exists()
    bad = (job.work / "outputs/shots.in-domain.1024.txt").read_text().count("bad")
    assert result["scorer"]["g"] == bad
    assert f"| In-domain | not run | not run | not run | {result['figures']['g_score'][0]:.1f} ± " in printed
    assert "shots.in-domain.1024\n" not in paper("--table shots --list")


@pytest.mark.parametrize(("own", "verdict"), [(50, "yes"), (43, "not significantly"), (40, "no")])
def test_a_claim_holds_only_if_its_interval_lies_above_its_rivals(tmp_path, own, verdict):
    for name, value in {"yelp.1pct.daml-atm": own, "yelp.1pct.atm": 41}.items():
        common.save(tmp_path / f"{name}.json", {"figures": {"g_score": [value, value - 2, value + 2]}})
    printed = claims.table(tmp_path)
    assert f"| 48.9 against 42.4 | {own}.0 against 41.0 | {verdict} |" in printed
    assert "| 48.9 against 39.7 | not run | - |" in printed


def test_each_point_of_a_curve_stands_under_its_shots(tmp_path):
    for shots, figure in {2: [40, 37, 43], 1024: [50, 48, 52]}.items():
        common.save(tmp_path / f"{cells.curve_point('DAML', shots).name}.json", {"figures": {"g_score": figure}})
    assert "| DAML | 40.0 ± 3.0 | not run | not run | 50.0 ± 2.0 |" in report._shots(tmp_path)
    assert "| a plot | 50.0 against 40.0 | yes |" in claims.table(tmp_path)


@pytest.mark.slow
def test_a_cell_stands_beside_released_outputs_and_the_rest_are_not_run(job, paper):
    (job.data / "published/yelp").mkdir(parents=True)
    inputs = [json.loads(line)["text"] for line in (job.data / "yelp/test.jsonl").read_text().splitlines()]
    (job.data / "published/yelp/copy.txt").write_text("\n".join(inputs))
    printed = paper(f"--table yelp-1pct --only yelp.1pct.fgim --published {job.data}/published")
    assert "| FGIM | 2 + 2 + 6 |" in printed and "Another 12 rows were not run" in printed
    assert "| copy | - | 0.0 ± 0.0 | 100.0 ± 0.0 | 0.0 ± 0.0 |" in report.sections(job.out)["yelp-published"]
    assert not list((job.work / "cells").iterdir())


@pytest.mark.slow
def test_the_tsne_figure_has_every_sentence(job, paper, monkeypatch):
    untrained = dataclasses.replace(
        presets.settings(cells.CELLS["yelp.1pct.daml-atm"], job.preset), pretrain_steps=0, meta_steps=0
    )
    monkeypatch.setattr(presets, "settings", lambda *_: untrained)  # a DAML step takes long to compile
    assert "| 0 |" in paper("--table tsne") and (job.out / "tsne.png").exists()
    panel = json.loads((job.out / "tsne.json").read_text())["panels"]["0"]
    assert np.shape(panel["source"]) == (24, 2) and np.shape(panel["generated"]) == (8, 2)


def test_the_papers_page_shows_the_stored_results():
    page = (ROOT / "docs/results/daml-atm.md").read_text("utf-8")
    assert report.filled(page, common.RESULTS / "paper_cpu") == page
    shown = {cell.name for name, table in cells.TABLES.items() if f"<!-- {name} -->" in page for cell in table.values()}
    assert {path.stem for path in (common.RESULTS / "paper_cpu").glob("*.json")} & cells.CELLS.keys() <= shown
