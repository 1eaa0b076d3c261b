"""Entities, however a tool wrote them."""

import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax.data import Columns, Corpus, corpora, documents, domains
from dam_jax.data.domains import Row
from dam_jax.data.rows import tags
from dam_jax.errors import InputError
from tests.data.test_formats import saved

EXPECTED = [("Ann Lee", "PER"), ("Kiel", "LOC")]
WORDS = ["Ann", "Lee", "saw", "Kiel"]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def read(data, labelled=True, **columns):
    corpus = data if isinstance(data, list) else Corpus(str(data), Columns(**columns))
    return list(documents.stream(corpora.need_split(corpus, "train"), labelled))


def entities(path, **columns):
    return [(row.text[start:end], label) for row in read(path, **columns) for start, end, label in row.entities]


def hub_table(columns, features):
    return pyarrow.table(columns).replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "tokens": WORDS, "pos_tags": [1, 1, 2, 1], "ner_tags": ["B-PER", "I-PER", "O", "B-LOC"]},
        {"words": WORDS, "labels": ["PER", "PER", "O", "LOC"]},
        {"text": "Ann Lee saw Kiel", "tokens": WORDS, "tags": ["B-PER", "E-PER", "O", "S-LOC"]},
        {"text": "  Ann Lee saw Kiel\n", "label": [[14, 18, "LOC"], [1, 10, "PER"]], "Comments": []},
        {
            "text": "Ann Lee saw Kiel",
            "entities": [
                {"id": 7, "label": "PER", "start_offset": 0, "end_offset": 7},
                {"label": "LOC", "start": 12, "end": 16},
            ],
        },
    ],
)
def test_rows_of_json(tmp_path, row):
    assert entities(saved(tmp_path, "a.jsonl", json.dumps(row))) == EXPECTED
    assert [each.text for each in read(tmp_path / "a.jsonl", labelled=False)] == [" ".join(WORDS)]


@pytest.mark.parametrize("wrap", [lambda own: {"feature": own, "_type": "Sequence"}, lambda own: [own]])
def test_numbered_tags_get_their_names_from_the_metadata(tmp_path, wrap):
    table = hub_table({"tokens": [WORDS], "ner_tags": [[1, 2, 0, 3]]}, {"ner_tags": wrap({"names": NAMES})})
    pyarrow.parquet.write_table(table, tmp_path / "train-00000-of-00001.parquet")
    assert entities(tmp_path) == EXPECTED


def test_a_saved_dataset_has_named_labels_unless_the_numbers_are_renamed(tmp_path):
    table = hub_table({"text": ["cold", "fine"], "label": [0, 1]}, {"label": {"names": ["neg", "pos"]}})
    (tmp_path / "train").mkdir()
    saved(tmp_path / "train", "dataset_info.json", "{}")
    with pyarrow.ipc.new_stream(str(tmp_path / "train/data-00000-of-00001.arrow"), table.schema) as stream:
        stream.write_table(table)
    assert domains.read_split(tmp_path, "train") == [Row("cold", "neg"), Row("fine", "pos")]
    assert [row.label for row in read(tmp_path, renamed={"0": "down", "pos": "up"})] == ["down", "up"]


def test_numbered_tags_without_metadata_need_names(tmp_path):
    path = saved(tmp_path, "a.jsonl", json.dumps({"tokens": WORDS, "ner_tags": [1, 2, 0, 3]}))
    with pytest.raises(InputError, match=r"line 1: .*--rename-label 0=O"):
        read(path)
    assert entities(path, renamed={str(number): name for number, name in enumerate(NAMES)}) == EXPECTED


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("李 B-PER\n小 M-PER\n明 E-PER\n来 O\n", [("李 小 明", "PER")]),
        ("Ann\tPERSON\nLee\tPERSON\nsaw\tO\nKiel\tlocation-city\n", [("Ann Lee", "PERSON"), ("Kiel", "location-city")]),
        ("word\ttag\nhead\tB-Job Title\ncook\tI-Job Title\nleft\tO\n", [("head cook", "Job Title")]),
        ("B-ACTOR\tann\nI-ACTOR\tlee\nO\tfilms\n", [("ann lee", "ACTOR")]),
        ("lung B\ncancer I\nflu B\nor O\n", [("lung cancer", "ENTITY"), ("flu", "ENTITY")]),
    ],
)
@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv"])
def test_other_schemes_of_tags(tmp_path, name, content, expected):
    assert entities(saved(tmp_path, name, content)) == expected
    assert "O" not in read(tmp_path / name, labelled=False)[0].text


def test_of_two_columns_of_tags_one_must_be_chosen(tmp_path):
    path = saved(tmp_path, "a.tsv", "1\tUni\tB-ORG\tO\n2\tKiel\tI-ORG\tB-LOC\n")
    with pytest.raises(InputError, match=r"both column 3 \(B-ORG\) and column 4 \(B-LOC\)"):
        read(path)
    assert entities(path, label=["3"], renamed={"ORG": "GROUP"}) == [("Uni Kiel", "GROUP")]
    assert read(path, labelled=False)[0].text == "Uni Kiel"


def test_conllu_gives_the_words_as_they_were_written(tmp_path):
    words = {"1": "Vengo", "2-3": "del", "2": "de", "3": "el", "3.1": "gran", "4": "mercado"}
    path = saved(tmp_path, "a.txt", "".join(f"{number}\t{word}" + "\t_" * 8 + "\n" for number, word in words.items()))
    assert [row.text for row in read(path, labelled=False)] == ["Vengo del mercado"]
    with pytest.raises(InputError, match="no word has the tag O"):
        read(path)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ([[0, 7, "PER"], [4, 7, "LOC"]], "'Ann Lee' and 'Lee' overlap"),
        ([[4, 99, "PER"]], "from 4 to 99"),
        ([[0, 3]], "needs spans"),
        ([[0, 3, "PER"], [4, 7, "per"]], "differ only in case"),
    ],
)
def test_a_bad_span_is_named(label, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        read([{"text": "Ann Lee", "label": label}])


@given(
    st.lists(st.tuples(st.sampled_from(["", "A", "B"]), st.integers(1, 4))), st.sampled_from(["BIIB", "BMES", "BILU"])
)
def test_each_scheme_gives_back_the_entities_that_it_was_made_from(runs, letters):
    written, expected = [], []
    for label, length in runs:
        places = letters[0] + letters[1] * (length - 2) + letters[2] if length > 1 else letters[3]
        expected += [(len(written), len(written) + length - 1, label)] if label else []
        written += [f"{place}-{label}" if label else "O" for place in places]
    assert tags.chunks(written) == expected
