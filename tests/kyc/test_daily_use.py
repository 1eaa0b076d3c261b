"""Tables in and out of `predict`, a sketch's coverage, and the limit on the feature cache."""

import csv
import json
import os

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from dam_jax import kyc
from dam_jax.errors import InputError
from dam_jax.kyc import feature_cache, shrinkage
from tests.cli.helpers import dam
from tests.kyc.test_stored import SKETCH, STORED

PREDICT = f"kyc predict {STORED}/classify_2"
SAVED = 'Id;Review;Note;;Note\n007;"bax is joy";=1+1;a;-5\n8;;no text;;\n9;"woe;\nmore woe";é;;\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(SAVED, "utf-8-sig")
    return tmp_path


def answers(texts):
    return list(kyc.predict(kyc.load(STORED / "classify_2"), texts))


def test_every_labels_probability_comes_out():
    (found,) = answers(["bax is joy"])
    assert sum(found["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    assert found["probabilities"]["up"] == found["probability"] > found["probabilities"]["down"]


def test_a_table_gets_a_line_for_each_row(folder, capfd):
    assert dam(f"{PREDICT} in.csv") == 0
    assert list(map(json.loads, capfd.readouterr().out.splitlines())) == answers(["bax is joy", "", "woe;\nmore woe"])


def test_rows_are_written_back_whole_and_no_cell_is_a_formula(folder):
    assert dam(f"{PREDICT} in.csv --out out.csv") == dam(f"{PREDICT} in.csv --out out.xlsx") == 0
    with (folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, first, *others = csv.reader(file)
    assert header[:6] == ["Id", "Review", "Note", "column 4", "Note 5", "predicted_label"]
    assert header[6:] == ["predicted_probability", "predicted_probability_down", "predicted_probability_up"]
    assert first[:6] == ["007", "bax is joy", "'=1+1", "a", "-5", "up"]
    assert [row[1:3] for row in others] == [["", "no text"], ["woe;\nmore woe", "é"]]
    cells = openpyxl.load_workbook(folder / "out.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[:3]] == [("007", "s"), ("bax is joy", "s"), ("=1+1", "s")]
    assert cells[6].value == float(first[6])


def test_typed_columns_keep_their_types_and_entities_their_offsets(folder):
    rows = [{"body": "  bax Oslo dex", "stars": 4, "tags": ["a"]}, {"body": None, "stars": None, "tags": []}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    for out in ("out.parquet", "out.jsonl", "out.json"):
        assert dam(f"kyc predict {STORED}/ner_2 in.parquet --text-column body --out {out}") == 0
    found = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert found == json.loads((folder / "out.json").read_text())
    assert found == list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))
    entities, none = (row.pop("predicted_entities") for row in found)
    assert found == rows and entities and not none
    assert all(rows[0]["body"][each["start"] : each["end"]] == each["text"] for each in entities)


def test_lines_and_a_table_with_no_header_can_be_written_as_a_table(folder):
    (folder / "in.txt").write_text("bax is joy\n")
    (folder / "bare.tsv").write_text("1\tbax is joy\n2\tbax is woe\n")
    assert dam(f"{PREDICT} in.txt --out a.json") == dam(f"{PREDICT} bare.tsv --text-column 2 --out b.json") == 0
    (line,), (first, _) = (json.loads((folder / name).read_text()) for name in ("a.json", "b.json"))
    assert (line["text"], first["column 2"], first["predicted_label"]) == ("bax is joy", "bax is joy", "up")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.csv --out in.csv", "would overwrite"),
        ("in.csv --out out.pdf", "must end in"),
        ("again.csv --out out.csv", "predicted_label already"),
        ("--text-column a", "needs a FILE"),
    ],
)
def test_a_mistake_loses_nothing(folder, capfd, arguments, message):
    (folder / "again.csv").write_text("text,predicted_label\njoy,mine\n")
    assert dam(f"{PREDICT} {arguments}") == 2 and message in capfd.readouterr().err
    assert (folder / "in.csv").read_text("utf-8-sig") == SAVED and not list(folder.glob("out*"))


def test_coverage_counts_what_was_left_out_and_says_why_a_sketch_is_not_used(capfd):
    model, sketch = kyc.load(STORED / "classify_2"), kyc.sketch(["joy Joy zebra", "joy zebra once"], min_count=2)
    found = kyc.coverage(shrinkage.with_factor(model, 1), sketch)
    assert found == {
        "is_used": True, "words": 6, "counted": 4, "known": 2, "known_share": 0.3333, "distinct": 2, "known_distinct": 1
    }  # fmt: skip
    assert "did not help" in kyc.coverage(shrinkage.with_factor(model, 0), sketch)["reason"]
    assert dam(f"kyc coverage {STORED}/lm_2 {SKETCH} --json") == 0 and json.loads(capfd.readouterr().out)["is_used"]


def test_the_cache_keeps_to_its_limit_and_drops_the_longest_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DAM_FEATURE_CACHE_GB", "2e-5")
    computed = []

    def fetch(key, size=1000):
        for path in tmp_path.rglob("*.npy"):  # a second passes
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        return feature_cache.fetch(key, lambda: computed.append(key) or np.full(size, ord(key)))

    held = [fetch(key) for key in "abacab"]
    assert computed == list("abcb") and [each[-1] for each in held] == list(map(ord, "abacab"))
    assert len(fetch("z", 10**4)) == 10**4 and len(list(tmp_path.rglob("*.npy"))) == 2
    monkeypatch.setenv("DAM_FEATURE_CACHE_GB", "lots")
    with pytest.raises(InputError, match="number of gigabytes"):
        fetch("a")


def test_by_default_no_features_stay_and_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert feature_cache.fetch("a", lambda: np.ones((2, 3))).sum() == 6 and not list(tmp_path.iterdir())
    (tmp_path / "dam-jax").write_text("no folder")
    monkeypatch.setenv("DAM_FEATURE_CACHE_GB", "1")
    assert feature_cache.fetch("a", lambda: np.ones((2, 3))).sum() == 6


def test_an_empty_text_gets_no_label():
    assert answers([" "]) == [{"label": None, "probability": None, "probabilities": {"down": None, "up": None}}]
