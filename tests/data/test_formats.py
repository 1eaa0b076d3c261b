"""Every way of saving the same rows gives the same rows; a file that could mean two things gets a message."""

import csv
import gzip
import hashlib
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dam_jax.data import Columns, Corpus, corpora, documents, domains
from dam_jax.data.disk import files
from dam_jax.data.domains import Row
from dam_jax.data.rows.checking import Document
from dam_jax.data.rows.tags import Entity
from dam_jax.errors import InputError

ROWS = [Row('"Café", he said;\u2028no', "0"), Row("two\nlines", "1")]
JSON = "".join(json.dumps({"text": row.text, "label": row.label}, ensure_ascii=False) + "\n" for row in ROWS)
QUOTED = '"""Café"", he said;\u2028no"'
CSV = f'text,label\n{QUOTED},0\n"two\nlines",1\n'


def parquet():
    file = io.BytesIO()
    table = {"idx": [7, 8], "Sentence": [row.text for row in ROWS], "label": [0.0, 1.0]}
    pyarrow.parquet.write_table(pyarrow.table(table), file)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


TABLE = [["Text", "Label"], *([row.text, int(row.label)] for row in ROWS)]
SAME = {
    "json": ("train.jsonl", JSON),
    "json from windows": ("Train.JSON", "\ufeff" + JSON.replace("\n", "\r\n\r\n")),
    "json as txt": ("train.txt", JSON.replace('"text"', '"Review"').replace('"label": "0"', '"score": 0')),
    "csv": ("train.csv", CSV),
    "csv from windows": ("train.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
    "csv from a mac": ("train.csv", CSV.replace("\n", "\r")),
    "semicolons": ("train.csv", f'sep=;\nLABEL;Review Text;\n0,0;{QUOTED};\n;;\n1,0;"two\nlines";\n'),
    "title": ("train.csv", 'Reviews\n"From May, 2024",\n\n' + CSV),
    "joined": ("train.csv", CSV.replace('"two', '\ufefftext,label\n"two')),
    "index": ("train.csv", f',text, label\n0, {QUOTED}, 0\n1, "two\nlines", 1'),
    "tsv": ("train.tsv", f'text\tlabel\n{QUOTED}\t0\n"two\nlines"\t1\n'),
    "parquet": ("train.parquet", parquet()),
    "json array": ("train.json", json.dumps([row._asdict() for row in ROWS], indent=1)),
    "json array in an object": ("train.json", json.dumps({"data": [row._asdict() for row in ROWS]})),
    "json with arrays of its own": ("train.jsonl", JSON.replace("{", '{"items": [{"id": 1}], ')),
    "doccano": ("train.jsonl", "\n".join(json.dumps({"text": row.text, "label": [row.label]}) for row in ROWS)),
    "counts of words": ("train.csv", f'text,words,tags,label\n{QUOTED},3,food,0\n"two\nlines",2,,1\n'),
    "unknown suffix": ("train.dat", CSV),
    "spreadsheet": ("train.xlsx", workbook(Notes=[["Ask Ann"]], Rows=[["Reviews"], [], *TABLE])),
    "a sheet for each split": ("train.xlsx", workbook(Train=TABLE, dev=TABLE[:2], test=TABLE)),
}


def saved(folder, name, content):
    data = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder / name


@pytest.mark.parametrize("packed", ["", ".gz"])
@pytest.mark.parametrize("case", SAME)
def test_files_as_people_save_them(tmp_path, case, packed):
    path = saved(tmp_path, SAME[case][0] + packed, SAME[case][1])
    assert domains.read_split(tmp_path, "train") == domains.read_split(path, "test") == ROWS


@settings(max_examples=40)
@given(st.lists(st.text('ab ,;\t"\n|', min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_what_a_csv_writer_writes_comes_back(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert domains.read_split(path, "train") == [Row(text.strip(), "1") for text in texts]


def test_a_corpus_tsv_has_no_quoting(tmp_path):
    path = saved(tmp_path, "a.tsv", 'sentence\tlabel\n"Good" food\tTRUE\n" so so\tfalse\n')
    assert domains.read_split(path, "train") == [Row('"Good" food', "True"), Row('" so so', "False")]


def test_a_file_for_each_label(tmp_path):
    for name in ("sentiment.train.0", "train.pos.txt.gz", "train.bak", "valid.0", "reference.0"):
        saved(tmp_path, name, f"\ufeff{name}\r\n\r\n")
    corpus = Corpus(str(tmp_path), Columns(renamed={"0": "neg"}))
    assert domains.read_split(corpus, "train") == [Row("sentiment.train.0", "neg"), Row("train.pos.txt.gz", "pos")]
    assert domains.read_split(corpus, "dev") == [Row("valid.0", "neg")]
    saved(tmp_path, "train.csv", CSV)
    with pytest.raises(InputError, match=r"both train\.csv and"):
        domains.read_split(corpus, "train")


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("text,Avis,note\nno,fine,1\n", Columns(["other", "avis"], ["NOTE"])),
        ('"1","fine"\n', Columns(["2"], ["1"])),
        ("fine\t1\n", Columns(["1"], ["2"])),
    ],
)
def test_columns_named_by_a_flag(tmp_path, content, columns):
    assert domains.read_split(Corpus(str(saved(tmp_path, "a.csv", content)), columns), "train") == [Row("fine", "1")]


NUMBERED = Columns(["1"], ["2"])


@pytest.mark.parametrize("header", ["", "0,1\n", "1,2\n", "Kommentar,Note\n"])
def test_with_numbered_columns_a_header_is_no_row(tmp_path, header):
    path = saved(tmp_path, "a.csv", header + "gut,5\nkalt,1\n")
    assert domains.read_split(Corpus(str(path), NUMBERED), "train") == [Row("gut", "5"), Row("kalt", "1")]


def test_a_first_row_whose_label_never_comes_again_could_be_a_header(tmp_path):
    rows = "gut,pos\nkalt,neg\nfein,pos\n"
    assert len(domains.read_split(Corpus(str(saved(tmp_path, "a.csv", rows)), NUMBERED), "train")) == 3
    with pytest.raises(InputError, match="'Kommentar', 'Urteil' could be a header or a row"):
        domains.read_split(Corpus(str(saved(tmp_path, "a.csv", "Kommentar,Urteil\n" + rows)), NUMBERED), "train")


def test_references_in_numbered_columns(tmp_path):
    path = saved(tmp_path, "a.csv", "text,label,ref0,ref1\na,1,b,c\nd,0,e,\n")
    assert domains.read_split(path, "test") == [Row("a", "1", ("b", "c")), Row("d", "0", ("e",))]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "gb18030"])
@pytest.mark.parametrize("content", ["text,label\r\ncafé,1\r\n", '[{"text": "café", "label": 1}]'])
def test_another_encoding_is_read_only_if_it_is_named(tmp_path, encoding, content):
    path = saved(tmp_path, "a.txt", content.encode(encoding))
    assert domains.read_split(Corpus(str(path), encoding=encoding), "train") == [Row("café", "1")]
    with pytest.raises(InputError, match="--encoding"):
        domains.read_split(path, "train")


@pytest.mark.parametrize(
    ("encoding", "message"), [("klingon", "no encoding"), ("hex", "no encoding"), ("utf-16", "not UTF-16")]
)
def test_a_wrong_encoding_is_named(tmp_path, encoding, message):
    with pytest.raises(InputError, match=message):
        domains.read_split(Corpus(str(saved(tmp_path, "a.csv", CSV)), encoding=encoding), "train")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_bad_byte_far_into_a_file_is_named_with_its_line(tmp_path, name, ending):
    first, row = ("text,label", "é,1") if name == "a.csv" else ("[", '{"text": "é", "label": 1},')
    content = ending.join([first, *[row] * 9998, ""]).encode() + row.encode("cp1252")
    with pytest.raises(InputError, match=r"line 10000: not UTF-8.*--encoding"):
        domains.read_split(saved(tmp_path, name, content), "train")


def test_a_folder_of_clients_may_hold_json_in_another_encoding(tmp_path):
    saved(tmp_path, "books.json", JSON.encode("utf-16"))
    assert domains.read_split(corpora.clients_in(Corpus(str(tmp_path), encoding="utf-16"))["books"], "train") == ROWS


def test_whole_reviews_are_cut_into_sentences(tmp_path):
    path = saved(
        tmp_path,
        "a.csv",
        'review,stars\n"Dr. Lee took 2.5 hours! Why?<br /><BR>***\nSt. Ives shuts at 5 p.m. daily.",1',
    )
    found = domains.read_split(Corpus(str(path), sentences=True), "train")
    assert found == [Row(text, "1") for text in ("Dr. Lee took 2.5 hours!", "Why?", "St. Ives shuts at 5 p.m. daily.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", "text,label\n", "line 1: not JSON"),
        ("a.jsonl", JSON + '{"text": "x"}', 'line 3: needs .* "label"'),
        ("a.jsonl", '["x", "a"]', 'line 1: needs .* "text"'),
        ("a.json", '[{"text": "x", "label": 1},\n 7]', 'item 2: needs .* "text"'),
        ("a.json", '[{"text": "x", "label": 1},\n\n {"text"}]', "line 3: not JSON"),
        ("a.jsonl", '{"text": "x", "label": ["a", "b"]}', "labels 'a' and 'b'"),
        ("a.csv", "Sentence #,Word,POS,Tag\nSentence: 1,Ann,NNP,B-per\n", "a word on each row"),
        ("a.csv", "tokens,ner_tags\n['Ann'],['O']\n", "line 2: needs a list of words"),
        ("a.tsv", "fine\t1\nreview\t0\nbad\t0\n", "line 1: .*--text-column"),
        ("a.zip", "PK", "cannot read .zip"),
        ("a.jsonl", "[" * 10**5, "line 1: not JSON"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "a"}', "surrogate"),
        ("a.jsonl", JSON.encode("utf-16"), "line 1: not UTF-8"),
        ("a.csv", b"text,label\na,1\ncaf\xe9,1", "line 3: not UTF-8.*--encoding"),
        ("a.csv", CSV + "good, cheap,1", "line 5: 3 cells for 2 columns"),
        ("a.csv", CSV + '"open,1\nnext,0', "line 5: a quote is not closed"),
        ("a.csv", CSV + "no label", 'line 5: needs .* "label"'),
        ("a.csv", "review,comment,label\na,b,1", "line 1: both 'review' .* and 'comment'"),
        ("a.csv", "text,label\na,Good\nb,good", "line 3: .* differ only in case"),
        ("a.tsv", "fine\t1\n", "line 1: .*--text-column"),
        ("a.xlsx", workbook(May=TABLE, June=TABLE), "both the sheets 'May' and 'June'"),
        ("a.parquet", CSV, "as Parquet"),
        ("a.xlsx", "PK", "as a spreadsheet"),
        ("a.conll", "Ann B-PER", "a label for each sentence"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        domains.read_split(saved(tmp_path, name, content), "train")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_BYTES", "limit for one file"), ("MAX_LINE_LENGTH", "line 1: over")]
)
def test_past_a_limit_nothing_is_parsed(tmp_path, monkeypatch, name, limit, message):
    monkeypatch.setattr(files, limit, 500)
    with pytest.raises(InputError, match=message):
        domains.read_split(saved(tmp_path, name, "x" * 1000), "train")


WORDS = ["New", "York", "Ann", "#", "Lee"]
TAGGED = Document(" ".join(WORDS), entities=(Entity(0, 8, "LOC"), Entity(9, 12, "LOC"), Entity(15, 18, "PER")))
BIO = "B-LOC I-LOC B-LOC O B-PER"
ONTONOTES = "bc/a 0 {i} {word} NNP (NP*) - - - Speaker {tag} (ARG0*) (3)"


@pytest.mark.parametrize("name", ["train.conll", "train.txt.gz", "train.v4_gold_conll", "train.tsv", "train.en"])
@pytest.mark.parametrize(
    ("before", "line", "tags"),
    [
        ("", "{word}\t{tag}", BIO),
        ("\ufeff-DOCSTART- -X- -X- O\r\n\r\n", "{word} NNP B-NP {tag}\r", "I-LOC I-LOC B-LOC O I-PER"),
        ("\n\n", "{word}   {tag} ", "B-LOC E-LOC S-LOC O S-PER"),
        ("", "{word} {tag}", "B-LOC L-LOC U-LOC O U-PER"),
        ("# sent_id = 1\n", "{i}\t{word}\t{tag}\t-\t-", BIO),
        ("#begin document (bc/a); part 000\n", ONTONOTES, "(LOC* *) (LOC) * (PER)"),
        ("", "{word} {tag}", "LOC-B LOC-I LOC-B O PER-B"),
        ("# id 0a1b\tdomain=en\n", "{word} _ _ {tag}", BIO),
        ("# from the first file\n", "{word} {tag}", BIO),
        ("# text = New York\n", "{i}\t{word}\t_\tPROPN\t_\t_\t0\troot\t_\tSpaceAfter=No|NER={tag}", BIO),
    ],
    ids=["bio", "iob1", "bioes", "bilou", "numbered", "ontonotes", "suffixed", "id", "comment", "conllu"],
)
def test_every_kind_of_conll(tmp_path, name, before, line, tags):
    lines = [line.format(i=i, word=word, tag=tag) + "\n" for i, (word, tag) in enumerate(zip(WORDS, tags.split()))]
    saved(tmp_path, name, (before + "".join(lines) + "\n") * 2)
    split = corpora.need_split(tmp_path, "train")
    assert list(documents.stream(split, labelled=True)) == [TAGGED] * 2
    assert [each.text for each in documents.stream(split)] == [TAGGED.text] * 2


@pytest.mark.parametrize(
    "lines",
    [
        ["a B-NP B-LOC", "b B-NP PER"],
        ["a O", "b"],
        ["a O", "b 3"],
        ["a O", "cook B-Job Title", "c O"],
        ["a O", "New York B-LOC", "c O"],
        [ONTONOTES.format(i=0, word="a", tag=tag) for tag in ("(ORG*", "*")],
        [ONTONOTES.format(i=0, word="a", tag=tag) for tag in ("*", "*)")],
    ],
)
def test_a_bad_tag_is_named_with_its_line(tmp_path, lines):
    split = corpora.need_split(saved(tmp_path, "a.conll", "\n".join(lines)), "train")
    with pytest.raises(InputError, match=r"a\.conll, line 2"):
        list(documents.stream(split, labelled=True))


def test_prose_that_opens_with_a_word_like_a_tag_stays_prose(tmp_path):
    lines = ["O gato dorme", "O cão ladra muito", "E-mail me now"]
    split = corpora.need_split(saved(tmp_path, "a.txt", "\n".join(lines)), "train")
    assert [each.text for each in documents.stream(split)] == lines


def test_a_client_is_a_folder_or_a_file(tmp_path):
    for name in ("books.csv", "games.jsonl.gz", "README.txt"):
        saved(tmp_path, name, "")
    assert list(corpora.clients_in(tmp_path)) == ["books", "games"]
    (tmp_path / "toys").mkdir()
    saved(tmp_path / "toys", "test.csv", "")
    assert list(corpora.clients_in([tmp_path / "toys", tmp_path / "books.csv"])) == ["toys", "books"]


def test_fingerprints_are_those_that_stored_runs_have():
    rows = ROWS * 3000  # more than one chunk
    expected = hashlib.sha256(json.dumps([row[:2] for row in rows]).encode()).hexdigest()[:16]
    assert domains.fingerprint(rows) == expected
