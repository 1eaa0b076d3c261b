"""`dam attribute`, `dam select`, and the report."""

import csv
import html
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from dam_jax import models, training
from dam_jax.attribution import results
from dam_jax.data import whole_rows
from dam_jax.models import language
from dam_jax.training.recording import trajectory, verification
from tests.cli.helpers import assert_refused, dam

HOSTILE = "=1+1 <script>soup\x1b[2J"
TEXTS = ["hot soup", "12345678", "cold tea", "", "87654321", HOSTILE, "soup soup", "11223344", "tea time"]
QUERIES, STORED = ["soup", "4321"], Path(__file__).parent / "stored"
COMMAND = "attribute train.csv queries.jsonl --model llama-tiny --batch-size 4 --epochs 2 --out out"


def write_inputs(folder):
    with (folder / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TEXTS)])
    whole_rows.write([{"text": text} for text in QUERIES], folder / "queries.jsonl")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("attributed"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert dam(COMMAND) == 0
    return folder / "out"


@pytest.fixture
def finished(workspace, finished_once):
    return Path(shutil.copytree(finished_once, workspace / "out"))


def test_the_scores_name_the_rows_that_taught_each_query(finished, capfd):
    scores, record = np.load(finished / "scores.npy"), results.read(finished)
    assert scores.shape == (9, 2) and not scores[3].any() and scores.argmin(0).tolist() == [6, 4]
    assert abs(record.scoring.check.scale - 1) < 0.3
    with (finished / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["attribution_2"]) for row in rows] == scores[:, 1].tolist() and rows[5]["text"] == "'" + HOSTILE

    tuned, query = models.load(str(finished / "model")), record.scoring.queries[0]
    assert abs(language.loss(tuned)(tuned.params, language.encode(tuned, QUERIES[:1], 8)) - query.loss) < 1e-4
    assert abs(sum(score or 0 for _, score in query.helped[0].tokens) / scores[6, 0] - 1) < 1e-5
    capfd.readouterr()
    assert dam(COMMAND) == 0
    printed = capfd.readouterr().out
    assert "row 7      soup soup" in printed and "\x1b" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--all-weights --microbatches 2"])
def test_they_are_those_of_attribute_on_padded_batches(workspace, flags):
    plain = "--no-shuffle --schedule constant --warmup 0 --learning-rate 1e-3 --eps-root 1e-5 --no-check"
    assert dam(f"{COMMAND} {plain} {flags}") == 0
    key, model = jax.random.key(0), models.load("llama-tiny")
    model = model if flags else language.with_lora(model, key=key)
    texts, queries = list(filter(None, TEXTS)), language.encode(model, QUERIES, 8)
    expected = training.attribute(
        language.loss_terms(model),
        model.params,
        [language.encode(model, own, 24) for own in (texts[:4], texts[4:])] * 2,
        lambda params: language.token_losses(model)(params, queries).sum(1) / queries.scored.sum(1),
        key,
        optimizer=optax.adam(1e-3, eps_root=1e-5),
        mask=bool(flags) or language.select(model, parts=("lora",)),
    ).scores
    found = np.delete(np.load("out/scores.npy"), 3, 0)
    np.testing.assert_allclose(found, expected.sum(2).reshape(2, 8, 2).sum(0), atol=1e-3 * np.abs(found).max())


def test_new_queries_need_force_and_no_training(finished, workspace, capfd, monkeypatch):
    before = np.load(finished / "scores.npy")
    whole_rows.write([{"text": text} for text in QUERIES[::-1]], workspace / "queries.jsonl")
    assert_refused(COMMAND, "pass --force", workspace, capfd)
    assert_refused(f"{COMMAND} --force --rank 2", "differs in its rank", workspace, capfd)
    trained, train = [], trajectory.Trajectory._train
    monkeypatch.setattr(trajectory.Trajectory, "_train", lambda own: trained.append(own.count) or train(own))
    assert dam(f"{COMMAND} --force") == 0 and max(trained) == 1
    assert "With earlier queries, 2 retrainings" in capfd.readouterr().out
    np.testing.assert_allclose(np.load(finished / "scores.npy"), before[:, ::-1], rtol=1e-4, atol=1e-8)


@pytest.mark.slow
def test_noise_raises_eps_root_twice_and_is_then_refused(workspace, monkeypatch, capfd, caplog):
    monkeypatch.setattr(verification, "_MAX_SCALE_ERROR", 1)
    monkeypatch.setattr(verification, "_ROUNDING_ULPS", 0)
    monkeypatch.setattr(verification, "_MAX_ROUNDING", -1)
    caplog.set_level("INFO", "dam_jax")
    assert dam(COMMAND) == 2 and "the scores are noise" in capfd.readouterr().err
    assert caplog.text.count("training starts again") == 2 and "under plain Adam" in caplog.text
    assert len(list(workspace.glob("out/run-*"))) == 1 and not (workspace / "out/scores.npy").exists()
    assert dam(f"{COMMAND} --no-check --retrainings 4") == 0 and "(LDS)" in capfd.readouterr().out


def test_the_report_of_a_stored_folder_shades_tokens_and_keeps_text_as_text(workspace):
    assert dam(f"report {STORED / 'attribution_1'}") == 0
    page = (workspace / "report.html").read_text()
    assert page.count("<img") == 2 and "rgba(40, 120, 214, 0.60)" in page and "<script" not in page
    assert html.escape("<") in page


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (COMMAND.replace("train.csv", "none.csv"), "no such file"),
        (COMMAND.replace("llama-tiny", "bert-tiny"), "only gpt2 or llama"),
        (COMMAND.replace("--out out", "--out ."), "already holds something else"),
        (COMMAND.replace("--out out", "--out gs://bucket/out"), "a folder on a disk"),
        (COMMAND.replace("queries.jsonl", "train.csv"), "line 5: this query has no token"),
        (f"{COMMAND} --max-length 12", "line 7: has more than 12 tokens"),
        (f"{COMMAND} --learning-rate nan", "learning_rate"),
        ("select train.csv queries.jsonl --model llama-tiny --out train.csv --force", "which is an input"),
        ("select train.csv queries.jsonl --model llama-tiny --out kept.doc", "must end in"),
        ("select train.csv queries.jsonl --model llama-tiny --out kept.csv --drop 0.01", "is none of them"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(workspace, capfd, command, cause):
    assert_refused(command, cause, workspace, capfd)


@pytest.mark.slow
def test_select_drops_the_rows_with_wrong_answers_and_lowers_the_held_out_loss(workspace, capfd):
    def rows(count, wrong=()):
        return [{"prompt": f"{n}:", "completion": "zzz" if n in wrong else "aaa", "n": n} for n in range(count)]

    whole_rows.write(rows(40, wrong := range(2, 40, 5)), workspace / "rows.jsonl")
    whole_rows.write(rows(8), workspace / "asked.jsonl")
    assert dam("select rows.jsonl asked.jsonl --model llama-tiny --schedule constant --work work --out kept.jsonl") == 0
    kept = [json.loads(line)["n"] for line in (workspace / "kept.jsonl").read_text().splitlines()]
    words = capfd.readouterr().out.split()
    assert kept == [n for n in range(40) if n not in wrong] and float(words[-7]) < float(words[-3])
