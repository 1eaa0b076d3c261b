"""The ratings here are made up by the tests."""

import csv
import json
from pathlib import Path

import pytest

from dam_jax import cli
from dam_jax.errors import InputError
from dam_jax.style.scoring import ratings

STORED = Path(__file__).parent / "stored" / "ratings_1"
HEADER = "id,original,wanted style,rewrite,content (0-5),style (0-5),fluency (0-5)"


def test_a_sheet_is_blind_and_its_ratings_return_to_their_systems(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"row {i}", "label": i % 2}) + "\n" for i in range(150)))
    for name, word in {"ours": "fine", "twin": "fine", "theirs": "poor"}.items():
        Path(f"{name}.txt").write_text("".join(f"{word} {i}\n" for i in range(150)))
    assert cli.run(["style", "sheet", "rows.jsonl", "ours.txt", "twin.txt", "theirs.txt", "--out", "sheet.csv"]) == 0
    text = Path("sheet.csv").read_text("utf-8-sig")
    rows = list(csv.reader(text.splitlines()))[1:]
    assert len(rows) == 200 and len({row[1] for row in rows}) == 100 and "ours" not in text
    assert (
        30 < sum("fine" in row[3] for row in rows[::2]) < 70 and 30 < sum("fine" in row[3] for row in rows[:100]) < 70
    )

    for rater, low in {"a": 1, "b": 2}.items():
        filled = [",".join([*row[:4], "5" if "fine" in row[3] else str(low), "3", ""]) for row in rows]
        Path(f"{rater}.csv").write_text("\n".join([HEADER, *filled]))
    assert cli.run(["style", "ratings", "sheet.key.json", "a.csv", "b.csv", "--json"]) == 0
    summary = json.loads(capfd.readouterr().out)
    assert {name: each["content"]["mean"] for name, each in summary["systems"].items()} == {
        "ours": 5,
        "twin": 5,
        "theirs": 1.5,
    }
    assert summary["agreement"]["content"] > 0.9 and summary["agreement"]["style"] is None
    assert summary["systems"]["ours"]["fluency"] is None


def test_no_cell_is_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " \r=1", "a;=1", "a\n=1"]
    ratings.write(ratings.make(texts, texts, {"x": texts}, 100, 0), tmp_path / "sheet.csv", tmp_path / "key")
    for separator in ",;\t":
        rows = csv.reader((tmp_path / "sheet.csv").read_text("utf-8-sig").splitlines(), delimiter=separator)
        assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


def test_agreement_on_krippendorffs_own_example():
    # From "Computing Krippendorff's Alpha-Reliability" (2011): four observers, twelve units, interval alpha 0.849.
    units = ["111", "2232", "3333", "3333", "2222", "1234", "4444", "1121", "2222", "555", "11", "3"]
    assert ratings.agreement([list(map(int, unit)) for unit in units]) == pytest.approx(0.849, abs=5e-4)


@pytest.mark.parametrize(
    "saved",
    [
        f"{HEADER}\nr1,a,b,é,4.5,,0\n".encode(),
        f"\ufeffMy ratings\r\n\r\n{HEADER.upper().replace(',', ';')}\r\n;;;;;;\r\nr1;a;b;é; 4,5 ;;0\r\n".encode(),
        'fluency\tnote\tID\tstyle\tcontent\n0\t"é\né"\tr1\t\t4.5'.encode("cp1252"),
        f'{HEADER}\r\nr1,a,b,"say ""é""",4.5,,0\r\n'.replace(",", "\t").encode("utf-16"),  # Excel's "Unicode text"
        f'{HEADER}\nr1,"a,b,é,4.5,,0'.replace(",", "\t").encode(),  # tabs, with a quote that is only text
        f'sep=,\r{HEADER},,\r"r1","a; b","b","é",4.5,,0,,a note\r\r'.encode("mac_roman"),
    ],
)
def test_a_sheet_as_people_save_it(tmp_path, saved):
    (tmp_path / "sheet.csv").write_bytes(saved)
    key = ratings.read_key(STORED / "sheet.key.json")
    assert ratings.read(tmp_path / "sheet.csv", key) == {"r1": {"content": 4.5, "fluency": 0}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("r1,a,b,c,6,1,1", "line 2: content must be a number from 0 to 5"),
        ("r1,a,b,c,1,nan,1", "line 2: style must"),
        ("r9,a,b,c,1,1,1", "not in the key"),
        ("r1,a,b,c,1,1,1\nr1,a,b,c,2,2,2", "line 3: the id 'r1' comes twice"),
        ("r1,a,b,c,,,", "no ratings"),
    ],
)
def test_a_mistake_in_a_sheet_is_named(tmp_path, body, cause):
    (tmp_path / "sheet.csv").write_text(f"{HEADER}\n{body}")
    with pytest.raises(InputError, match=cause):
        ratings.read(tmp_path / "sheet.csv", ratings.read_key(STORED / "sheet.key.json"))


@pytest.mark.parametrize("header", ["a,b,c,d", "id,content,style,note", "id,content,style,fluency,style"])
def test_a_sheet_needs_each_of_its_columns_once(tmp_path, header):
    (tmp_path / "sheet.csv").write_text(f"{header}\nr1,1,1,1")
    with pytest.raises(InputError, match="has no header with id, content, style, fluency"):
        ratings.read(tmp_path / "sheet.csv", ratings.read_key(STORED / "sheet.key.json"))
