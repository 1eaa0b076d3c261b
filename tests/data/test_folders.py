"""Folders as the field's releases lay them out. The text is model-written."""

import json
import subprocess
import sys

import pytest

from dam_jax.data import corpora, domains
from dam_jax.data.domains import Row
from dam_jax.errors import InputError
from tests.cli.helpers import dam

ROWS = [Row("cold tea", "neg"), Row("hot tea", "pos")]
NEGATIVE, POSITIVE = (json.dumps({"text": row.text, "label": row.label}) for row in ROWS)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n", "utf-8")
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"train-00000-of-00002.jsonl": NEGATIVE, "train-00001-of-00002.jsonl": POSITIVE},
        {"data/train-00000-of-00001-9f3a.jsonl": f"{NEGATIVE}\n{POSITIVE}", "README.md": "# Tea"},
        {"train/0000.jsonl": NEGATIVE, "train/0001.jsonl": POSITIVE},
        {"train/part1.txt": NEGATIVE, "train/part2.txt": POSITIVE},
        {"train/neg": "cold tea", "train/pos": "hot tea"},
        {"train/neg/1.txt": "cold tea", "train/pos/1.txt": "hot tea", "train/unsup/1.txt": "tea", "train/urls.txt": ""},
        {"neg/1.txt": "cold tea", "pos/1.txt": "hot tea", "pos/.DS_Store": "?"},
        {"neg.txt": "cold tea", "pos.txt": "hot tea", "README": "Tea"},
        {"reviews.neg": "cold tea", "reviews.pos": "hot tea"},
        {"train.text": "cold tea\nhot tea", "train.labels": "neg\npos", "train.py": "print()"},
    ],
)
def test_each_layout_gives_the_same_rows(tmp_path, files):
    assert domains.read_split(write(tmp_path, files), "train") == ROWS
    assert corpora.find_split(tmp_path, "test") is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train-00000-of-00002.jsonl": NEGATIVE}, "one of 2 shards, but 1"),
        ({"train-00000-of-00001.jsonl": NEGATIVE, "train.csv": ""}, "keep one"),
        ({"train.de": "Ann B-PER", "train.en": "Ann B-PER"}, "looks like CONLL.* the label 'de'"),
        ({"train.en": "cold tea\nhot tea"}, "needs a column"),
        ({"train.src": "a\nb", "train.tgt": "c"}, r"train\.tgt ends before line 2"),
        ({"a/train.jsonl": NEGATIVE, "b/train.jsonl": POSITIVE}, "has no train"),
        ({"a/train.0": "cold tea", "b/train.1": "hot tea"}, "has no train"),
    ],
)
def test_a_name_is_not_taken_for_a_label_that_it_is_not(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        domains.read_split(write(tmp_path, files), "train")


def test_files_of_sources_and_targets_are_pairs(tmp_path):
    (pair,) = domains.read_split(write(tmp_path, {"train.src": "u late", "train.tgt": "You are late."}), "train")
    assert (*pair, pair.to) == ("u late", "src", ("You are late.",), "tgt")


def test_references_are_joined_by_text_or_else_by_line(tmp_path):
    references = {"reference.0": "Slow bar.\tfast bar\ncold tea\thot tea", "reference.1": "fine\tpoor"}
    assert domains.read_split(write(tmp_path, references), "test")[0] == Row("Slow bar.", "0", ("fast bar",))
    write(tmp_path, {"sentiment.test.0": "cold tea\nslow bar .", "sentiment.test.1": "fine", "reference1.0": "a\nb"})
    assert domains.read_split(tmp_path, "test") == [
        Row("cold tea", "0", ("hot tea", "a")),
        Row("slow bar .", "0", ("fast bar", "b")),
        Row("fine", "1", ("poor",)),
    ]


def test_the_rewrites_of_a_style_are_filed_under_the_other(tmp_path):
    write(tmp_path, {"tune/formal": "Hello.", "tune/informal": "u late", "tune/formal.ref0": "You are late."})
    expected = [Row("Hello.", "formal"), Row("u late", "informal", ("You are late.",))]
    assert domains.read_split(tmp_path, "dev") == expected


def test_clients_may_each_have_a_file_for_each_label(tmp_path):
    write(tmp_path, {f"{client}/{row.label}.txt": row.text for client in "ab" for row in ROWS})
    assert {name: domains.read_split(own, "train") for name, own in corpora.clients_in(tmp_path).items()} == {
        "a": ROWS,
        "b": ROWS,
    }


def test_a_client_may_have_the_name_of_a_split(tmp_path):
    write(tmp_path, {"a/train.jsonl": NEGATIVE, "test/test.jsonl": POSITIVE})
    assert list(corpora.clients_in(tmp_path)) == ["a", "test"]


def test_inspect_says_how_each_client_is_read_and_needs_no_jax(tmp_path):
    table = "Reviews of May\nid;review;stars\n1;cold tea;1\n;;\n2;hot\x1b[2J tea;5\n3;fine tea;5"
    write(tmp_path, {"a/train.csv": table, "a/test.conll": "Ann B-PER\nleft O", "b/train.txt": "just words"})
    program = "import sys; sys.modules['jax'] = None; from dam_jax import cli; cli.main()"
    printed = subprocess.check_output([sys.executable, "-c", program, "data", "inspect", tmp_path], text=True)
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert lines[:10] == [
        f"{tmp_path}/a",
        "train: 3 rows",
        f"files {tmp_path}/a/train.csv",
        "format a table with semicolons",
        "columns text: review; label: stars; not read: id",
        "labels 5 (2), 1 (1)",
        "skipped lines above the header (1), empty rows (1)",
        "first 'cold tea' (1)",
        "'hot\\x1b[2J tea' (5)",
        "'fine tea' (5)",
    ]
    assert {"first 'Ann left' [PER 'Ann']", "format a text on each line", "first 'just words'"} <= set(lines)


def test_inspect_gives_json_and_refuses_what_training_would(tmp_path, capfd):
    write(tmp_path, {"a.csv": "text,label\nCold. Slow!,neg", "b.csv": "text,class,style\na,b,c"})
    assert dam(f"data inspect {tmp_path}/a.csv --sentences --json") == 0
    assert json.loads(capfd.readouterr().out)[f"{tmp_path}/a.csv"]["train"]["labels"] == {"neg": 2}
    assert dam(f"data inspect {tmp_path}/b.csv") == 2 and "both 'class'" in capfd.readouterr().err
