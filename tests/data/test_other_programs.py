"""Files as other programs write them, and tables that are written back. The texts are model-written."""

import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dam_jax.cli import shared
from dam_jax.data import corpora, documents, whole_rows
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError
from dam_jax.kyc import prediction_tables


def read(path, split="train"):
    return list(documents.stream(corpora.need_split(path, split), labelled=True))


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_spacys_categories_entities_and_sentences_on_a_line(tmp_path):
    cats = json_lines(tmp_path / "a.jsonl", [{"text": "Late.", "cats": {"BILLING": 0.0, "DELIVERY": 1.0}}])
    assert read(cats)[0].label == "DELIVERY"
    entity = {"start": 0, "end": 3, "label": "PER"}
    ents = json_lines(tmp_path / "b.jsonl", [{"text": "Ann sang", "ents": [entity], "tokens": [{"id": 0}]}])
    (iob := tmp_path / "c.iob").write_text("Ann|NNP|B-PER sang|VBD|O\nAnn|B-PER sang|O\n")
    assert [(row.text, row.entities) for row in read(ents) + read(iob)] == [("Ann sang", ((0, 3, "PER"),))] * 3


def test_a_posts_own_list_is_not_taken_for_the_rows(tmp_path):
    post = {"message": "Mira liked the soup.", "mentions": [{"text": "Mira", "label": "PER"}]}
    with pytest.raises(InputError, match="--text-column"):
        read(json_lines(tmp_path / "posts.jsonl", [post]))


def test_a_saved_dataset_is_one_corpus_without_its_cache(tmp_path):
    tables = {f"data-0000{n}-of-00002.arrow": pa.table({"text": [f"soup {n}"], "label": ["up"]}) for n in range(2)}
    for name, table in (tables | {"cache-0a1b2c3d4e5f6a7b.arrow": pa.table({"indices": [1, 0]})}).items():
        with pa.ipc.new_stream(str(tmp_path / name), table.schema) as stream:
            stream.write_table(table)
    (tmp_path / "state.json").write_text("{}")
    (corpus,) = corpora.clients_in(tmp_path).values()
    assert corpus.is_one_file and [row.text for row in read(corpus)] == ["soup 0", "soup 1"]


def test_a_name_may_have_a_split_a_style_and_a_suffix(tmp_path):
    for name in ("train.modern", "train.original", "test.modern", "test.original"):
        (tmp_path / f"{name}.nltktok").write_text(f"of {name}\n")
    assert [row[:2] for row in read(tmp_path, "test")] == [(f"of test.{own}", own) for own in ("modern", "original")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "Ann sang", "a.ann": "T1\tPER 0 3\tAnn"}, "brat's standoff"),
        ({"train.spacy": "x"}, "doc.to_json"),
        ({"train.csv": "text,label\ncold soup,negative\nold tea,negative.\n"}, "a last mark"),
        ({"train.csv": "text,label\ncold soup,neg\nold tea,ｎｅｇ\n"}, "width"),
        ({"train.csv": "text,label\ncold\0 soup,neg\n"}, "line 2: has a NUL"),
        (dict.fromkeys(("cafe_train.csv", "hotel_train.csv"), "text,label\na,b\n"), "if they are two clients"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_parquets_label_names_and_nanoseconds_are_written_back(tmp_path):
    names = {"info": {"features": {"label": {"names": ["down", "up"], "_type": "ClassLabel"}}}}
    table = pa.table({"text": ["soup"], "label": [1], "at": pa.array([10**18 + 1], pa.timestamp("ns"))})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(names)}), path := tmp_path / "a.parquet")
    whole_rows.write([row.fields for row in whole_rows.read(corpora.need_split(path, "test"))], path)
    assert pq.read_table(path).to_pylist() == [{"text": "soup", "label": "up", "at": "2001-09-09 01:46:40.000000001"}]


@pytest.mark.parametrize(
    ("sheets", "cell", "message"), [(["train", "test"], 1, "each split"), (["a"], "=1+1", "never")]
)
def test_a_workbook_that_would_lose_something_is_refused(tmp_path, sheets, cell, message):
    book = openpyxl.Workbook()
    for sheet in map(book.create_sheet, sheets):
        sheet.append(["text", "total"]), sheet.append(["soup", cell])
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=message), shared.texts_of(path, None, "utf-8", tmp_path / "b.xlsx"):
        pass


def test_offsets_are_those_of_the_written_cell(tmp_path):
    text, path = "@ann met\n- Bob", tmp_path / "a.csv"
    found = {"entities": [{"start": 0, "end": 4}, {"start": 11, "end": 14}]}
    whole_rows.write(prediction_tables.joined([whole_rows.Row(text, {"text": text})], [found], path), path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert [row["text"][own["start"] : own["end"]] for own in json.loads(row["predicted_entities"])] == ["@ann", "Bob"]


def test_of_two_commands_with_one_new_file_neither_result_is_lost(tmp_path):
    outputs.require_writable(path := tmp_path / "out.txt")
    path.write_text("quick")
    with pytest.raises(InputError, match="written meanwhile"):
        outputs.write_text(path, "slow")
    assert path.read_text() == "quick" and {each.read_text() for each in tmp_path.iterdir()} == {"quick", "slow"}


def test_a_label_is_the_same_however_its_accent_is_encoded(tmp_path):
    rows = [{"text": "soup", "label": label} for label in ("n\u00e9gatif", "ne\u0301gatif")]
    assert [row.label for row in read(json_lines(tmp_path / "a.jsonl", rows))] == ["n\u00e9gatif"] * 2
