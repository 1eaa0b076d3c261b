import dataclasses
import json

import jax
import numpy as np
import pytest

from dam_jax import style
from dam_jax.style import strategies
from experiments import common
from experiments.style.paper import cells, presets, report, training
from tests.experiments.helpers import ROOT, in_process, write_style_data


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


def test_the_headline_cell_has_the_default_size():
    cell, cpu = cells.TABLES["yelp-1pct"]["DAML-ATM"], presets.PRESETS["cpu"]
    assert presets.settings(cell, cpu) == style.Settings() and presets.adapt_steps(cell, cpu, 4440) == 200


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
def test_a_quicker_step_is_taken_more_often_and_the_curve_is_drawn(job, paper):
    common.save(job.out / "step_seconds.json", {"DAML": 3, "Fine-tuning": 1})
    assert "shots.in-domain.1024.0\n" in paper("--table shots --list")
    printed = paper(f"--table shots --only shots.in-domain.1024.0 --scorer {job.scorer}")
    result = json.loads((job.out / "shots.in-domain.1024.0.json").read_text())
    assert result["steps"] == [2, 3 * 2 + 24 // 4] and result["rows"] == 4 and (job.out / "shots.png").exists()
    assert 0 < result["style_loss"] < 2 * np.log(384)  # twice that of a guess among the toy model's tokens
    bad = (job.work / "outputs/shots.in-domain.1024.0.txt").read_text().count("bad")
    assert f"| In-domain | not run | not run | not run | {bad:.1f} |" in printed
    assert "shots.in-domain.1024.0\n" not in paper("--table shots --list")


def test_curves_are_compared_draw_by_draw(tmp_path):
    for curve, scores in {"DAML": (10, 30, 50), "MAML": (11, 32, 53)}.items():
        for draw, g in enumerate(scores):
            result = {"scorer": {"g": g}, "figures": {"g_score": [0, 0, 0]}, "style_loss": g / 10}
            common.save(tmp_path / f"{cells.curve_point(curve, 2, draw).name}.json", result)
    printed = report._shots(tmp_path)
    # The differences 1, 2 and 3 have a standard error of 1/√3, and t is 4.30 at two degrees of freedom.
    assert "| MAML | 32.0 (11.0 to 53.0) | not run | not run | not run | +2.0 ± 2.5 |" in printed
    assert printed.count("| +0.200 ± 0.248 |") == 1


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


def test_the_benchmarks_page_shows_the_stored_results():
    page = (ROOT / "docs/results/style.md").read_text("utf-8")
    assert report.filled(page, common.RESULTS / "paper_cpu") == page
    shown = {cell.name for name, table in cells.TABLES.items() if f"<!-- {name} -->" in page for cell in table.values()}
    assert {path.stem for path in (common.RESULTS / "paper_cpu").glob("*.json")} & cells.CELLS.keys() <= shown
