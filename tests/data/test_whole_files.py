"""No row, file or client is lost or changed on the way in, or on the way back out. The text is model-written."""

import datetime
import json
import zipfile

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax.data import Columns, Corpus, corpora, documents, domains, whole_rows
from dam_jax.data.disk import files
from dam_jax.data.readers import number_formats, records
from dam_jax.data.rows.reading import Notes
from dam_jax.errors import InputError
from tests.data.test_folders import NEGATIVE, POSITIVE, ROWS, write
from tests.data.test_formats import TABLE, saved, workbook
from tests.data.test_tagged import entities


@pytest.mark.parametrize(
    "layout",
    [
        {"train_neg.txt": "cold tea", "train_pos.txt": "hot tea", "test_neg.txt": "flat tea"},
        {"tea-neg-train.txt": "cold tea", "tea-pos-train.txt": "hot tea", "tea-neg-test.txt": "flat tea"},
        {"training/neg.txt": "cold tea", "training/pos.txt": "hot tea", "testing/neg.txt": "flat tea"},
        {"tea_train.jsonl": f"{NEGATIVE}\n{POSITIVE}", "tea_test.jsonl": NEGATIVE.replace("cold", "flat")},
        {"X_train.txt": "cold tea\nhot tea", "y_train.txt": "neg\npos", "X_test.txt": "flat tea", "y_test.txt": "neg"},
        {"train_text.txt": "cold tea \nhot tea ", "train_labels.txt": "0\n1", "test_text.txt": "flat tea"}
        | {"test_labels.txt": "0", "../mapping.txt": "0\tneg\t_frown_\t\n1\tpos"},
        {"train/neg/license-due.txt": "cold tea", "train/pos/readme link.md": "hot tea", "train/pos/README": "?"}
        | {"test/neg/test-day.txt": "flat tea", "test/pos/.keep": ""},
    ],
)
def test_a_splits_name_is_never_a_label(tmp_path, layout):
    folder = write(tmp_path / "corpus", layout)
    assert domains.read_split(folder, "train") == ROWS
    assert domains.read_split(folder, "test") == [domains.Row("flat tea", "neg")]


def test_numbered_documents_are_no_labels(tmp_path):
    write(tmp_path, {"training/0.txt": "a b", "training/1.txt": "c d", "testing/2.txt": "e f"})
    assert [part.label for part in corpora.need_split(tmp_path, "train").parts] == [None, None]


@pytest.mark.parametrize(
    "other", ["train_2.csv", "train (1).jsonl", "Train copy.txt", "more-train.tsv", "train.xlsx", "train/a.csv"]
)
def test_a_second_file_of_a_split_is_named(tmp_path, other):
    with pytest.raises(InputError, match=r"has both train\.\w+ and .*keep one"):
        corpora.find_split(write(tmp_path, {"train.jsonl": NEGATIVE, other: POSITIVE}), "train")


def test_a_table_of_no_split_is_reported(tmp_path):
    notes = Notes()
    domains.read_split(write(tmp_path, {"train.jsonl": NEGATIVE, "extra.csv": "", "test.csv": ""}), "train", notes)
    assert list(+notes.skipped) == ["extra.csv"]


def test_clients_may_be_folders_and_files_together(tmp_path):
    ours = {"a.zip": "", "sketch.json": '{"version":2,"texts":0}', "run/run.json": '{"stages": {}}'}
    write(
        tmp_path,
        {"a/train.csv": "", "train_station.csv": "", "license-office/pos.txt": "x", "license-office/neg.txt": "y"}
        | ours,
    )
    assert list(corpora.clients_in(tmp_path)) == ["a", "license-office", "train_station"]
    with pytest.raises(InputError, match="and the client a too"):
        corpora.clients_in(write(tmp_path.with_name("mixed"), {"a/train.csv": "", "train.csv": ""}))
    with pytest.raises(InputError, match="bakery is among the clients"):
        corpora.clients_in(write(tmp_path, {"bakery/reviews.csv": ""}))


@pytest.mark.parametrize(
    "texts",
    [
        ['Our "quiet" room', '"Best soup, I say', 'only 9"'],
        ['"Best soup in town', 'only 9"', "fine tea"],
        ['"Fresh"', "fine tea"],
        ['"Fresh, they say"', 'a "fine" tea'],
    ],
)
def test_quotes_that_no_program_wrote_are_text(tmp_path, texts):
    path = saved(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\tneg\n" for text in texts))
    assert [row.text for row in domains.read_split(path, "train")] == texts


def test_a_column_that_is_quoted_throughout_loses_its_quotes(tmp_path):
    assert (
        domains.read_split(saved(tmp_path, "a.tsv", 'text\tlabel\n"cold tea"\tneg\n"hot tea"\tpos\n'), "train") == ROWS
    )


@pytest.mark.parametrize(
    ("header", "row", "flag"),
    [
        ("source,target,comment", "u late {n},You are late {n}.,ok", "--target-column"),
        ("source,message,target", "web,cold tea {n},neg", "--text-column"),
        ("input,output", "cold tea {n},very bad", "--label-column"),
        ("source,target", "cold tea {n},{n}", "--label-column"),
    ],
)
def test_columns_that_are_only_named_like_pairs(tmp_path, header, row, flag):
    path = saved(tmp_path, "a.csv", "\n".join([header, *(row.format(n=n) for n in range(6))]))
    with pytest.raises(InputError, match=flag):
        domains.read_split(path, "train")


@pytest.mark.parametrize("blank", ["", " ", "\u00a0"])
@pytest.mark.parametrize("line", ["{word}\t{tag}", "{word} {tag}", "1\t{word}\t{tag}"])
def test_a_blank_word_is_passed_over(tmp_path, blank, line):
    tagged = [(blank, "O"), ("Ann", "B-PER"), (blank, "B-PER"), ("Lee", "I-PER"), ("in", "O"), ("Kiel", "B-LOC")]
    path = saved(tmp_path, "a.conll", "".join(line.format(word=word, tag=tag) + "\n" for word, tag in tagged))
    assert entities(path) == [("Ann", "PER"), ("Lee", "PER"), ("Kiel", "LOC")]


@pytest.mark.parametrize("first", ["", "to O\n"])
def test_a_space_in_most_tags_needs_tabs(tmp_path, first):
    with pytest.raises(InputError, match="put tabs"):
        entities(
            saved(tmp_path, "a.conll", first + "12 B-street number\nLarch B-street name\nLane I-street name\nnow O\n")
        )


@given(
    st.lists(st.text('a "\\\n]{,é😀', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from([None, 1]),
    st.integers(8, 40),
)
def test_an_array_is_read_in_parts_of_any_size(tmp_path_factory, texts, indent, chunk):
    path = saved(
        tmp_path_factory.getbasetemp(), "a.json", json.dumps([{"text": text} for text in texts], indent=indent)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHUNK", chunk)
        assert [row.text for row in documents.stream(corpora.need_split(path, "train"))] == list(map(str.strip, texts))


@pytest.mark.parametrize("ending", ["", ",", "] []", '{"text": "b"}]'])
def test_an_array_that_does_not_end_well_is_refused(tmp_path, ending):
    with pytest.raises(InputError, match="not JSON"):
        domains.read_split(saved(tmp_path, "a.json", f"[{NEGATIVE}{ending}"), "train")


def test_an_array_may_pass_the_limit_of_a_line_but_its_rows_may_not(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 200)
    monkeypatch.setattr(records, "_CHUNK", 64)
    assert len(domains.read_split(saved(tmp_path, "a.json", f"[{','.join([NEGATIVE] * 50)}]"), "train")) == 50
    with pytest.raises(InputError, match="a row has over 200"):
        domains.read_split(saved(tmp_path, "a.json", json.dumps([{"text": "x" * 999}])), "train")


@pytest.mark.parametrize(
    ("value", "pattern", "expected"),
    [
        (7, "000", "007"),
        (0.5, "0%", "50%"),
        (0.12345, "0.00%", "12.35%"),
        (2.5, "0", "3"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (-3, "0.0", "-3.0"),
        (9.5, "0.00\\ [$€-407]", "9.50 €"),
        (2025550143, "(000) 000-0000", "(202) 555-0143"),
        (4, '0" stars"', "4 stars"),
        (0.1 + 0.2, "General", "0.3"),
        (3.0, "@", "3"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(value, pattern, expected):
    assert number_formats.render(value, pattern) == expected


def test_a_stray_cell_far_away_changes_nothing(tmp_path):
    book = openpyxl.load_workbook(saved(tmp_path, "a.xlsx", workbook(Rows=TABLE)))
    book["Rows"]["XFD99999"] = " "
    book.save(tmp_path / "a.xlsx")
    assert len(domains.read_split(tmp_path / "a.xlsx", "train")) == 2


def test_an_open_document_is_read_as_it_is_shown_however_far_it_reaches(tmp_path):
    def row(*cells, copies=1):
        inside = "".join(f"<table:table-cell {own}><text:p>{text}</text:p></table:table-cell>" for text, own in cells)
        return f'<table:table-row table:number-rows-repeated="{copies}">{inside}</table:table-row>'

    rows = row(("text", ""), ("label", "")) + row(
        ('a<text:s text:c="2"/><text:span>b</text:span>c', ""), ("007", 'office:value="7"'), copies=2
    )
    rows += row(("", ""), copies=10**6) + row(("", 'table:number-columns-repeated="9999"'), (" ", ""))
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr(
            "content.xml", f'<office:body {spaces}><table:table table:name="A">{rows}</table:table></office:body>'
        )
    assert domains.read_split(tmp_path / "a.ods", "train") == [domains.Row("a  bc", "007")] * 2


def test_a_workbook_with_a_sheet_for_each_split_is_no_single_file(tmp_path):
    corpus = Corpus(str(saved(tmp_path, "a.xlsx", workbook(Training=TABLE, test=TABLE[:2]))))
    assert not corpus.is_one_file and corpora.find_split(corpus, "dev") is None
    assert [len(domains.read_split(corpus, split)) for split in ("train", "test")] == [2, 1]


@pytest.mark.parametrize(("content", "columns"), [(",,\n,,\n", ["1"]), ("text\na\n", ["9" * 5000])])
def test_what_has_no_such_column_gets_a_message(tmp_path, content, columns):
    with pytest.raises(InputError, match=r"a\.csv"):
        domains.read_split(Corpus(str(saved(tmp_path, "a.csv", content)), Columns(columns, ["2"])), "train")


def written_back(path, name):
    whole_rows.write(
        [row.fields for row in whole_rows.read(corpora.need_split(path, "test"))], out := path.with_name(name)
    )
    return out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'comment\ncold \n""\n\ncomment\nhot\n\n'),
        ("a.xlsx", workbook(Rows=[["comment"], ["cold "], [], [], ["comment"], ["hot"]])),
    ],
    ids=["csv", "xlsx"],
)
def test_every_row_of_a_table_gets_its_answer(tmp_path, name, content):
    rows = whole_rows.read(corpora.need_split(saved(tmp_path, name, content), "test"))
    assert [row.text for row in rows] == ["cold ", "", "", "comment", "hot"]


def test_cells_keep_their_types_and_formats(tmp_path):
    cells = {
        "text": "=cold",
        "day": datetime.datetime(2024, 3, 1),
        "paid": True,
        "share": 0.123456,
        "zip": "24103",
        "n": 7,
    }
    book = openpyxl.load_workbook(saved(tmp_path, "a.xlsx", workbook(Rows=[list(cells), list(cells.values())])))
    book["Rows"]["A2"].data_type, book["Rows"]["F2"].number_format = "s", "000"
    book.save(tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(written_back(tmp_path / "a.xlsx", "b.xlsx")).active
    assert repr(dict(zip(*sheet.values))) == repr(cells)
    assert (sheet["A2"].data_type, sheet["F2"].number_format) == ("s", "000")
    assert pyarrow.parquet.read_table(written_back(tmp_path / "a.xlsx", "b.parquet")).to_pylist() == [cells]
    assert (
        written_back(tmp_path / "a.xlsx", "b.csv").read_text().endswith("'=cold,2024-03-01,TRUE,0.123456,24103,007\n")
    )


@pytest.mark.parametrize("name", ["b.parquet", "b.xlsx", "b.csv", "b.jsonl"])
def test_whatever_json_holds_can_be_written(tmp_path, name):
    row = {"text": "cold", "meta": {}, "half\ud83d": "So \ud83d", "id": 2**70, "nan": float("nan"), "zip": "24103"}
    (found,) = whole_rows.read(
        corpora.need_split(written_back(saved(tmp_path, "a.jsonl", json.dumps(row)), name), "test")
    )
    assert found.text == "cold" and str(found.fields["id"]) == str(2**70) and found.fields["zip"] == "24103"
