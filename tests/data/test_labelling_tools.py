"""Exports of Prodigy, doccano and Label Studio, in the shapes that their writers give. The text is model-written."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax.data import Columns, Corpus, corpora, documents, domains, whole_rows
from dam_jax.data.rows import spans
from dam_jax.data.rows.reading import Notes
from dam_jax.errors import InputError
from tests.data.test_formats import saved

LABELLED = [("Cold soup, sadly.", "neg"), ("Fine tea.", "pos")]
TEXT, MARKED = "😀😀 Mara left Kiel", [("Mara", "PER"), ("Kiel", "LOC")]
IN_CODE_POINTS, IN_UTF16 = [(3, 7, "PER"), (13, 17, "LOC")], [(5, 9, "PER"), (15, 19, "LOC")]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(*rows):
    file = io.StringIO()
    writer = csv.DictWriter(file, sorted({name for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(
        {name: json.dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()} for row in rows
    )
    return file.getvalue()


def result(question, **value):
    return {"from_name": question, "to_name": "text", "type": next(reversed(value)), "value": value}


def annotation(*results, **more):
    return {"completed_by": 1, "result": list(results), "was_cancelled": False, "ground_truth": False} | more


def task(text, *annotations, key="text"):
    return {"id": 1, "annotations": list(annotations), "predictions": [], "data": {key: text}}


def chose(label, **more):
    return annotation(result("topic", choices=[label]), **more)


def short(number, text, **answers):
    return {"text": text, "id": number, **answers, "annotator": 1, "annotation_id": number, "lead_time": 2.5}


def prodigy(text, answer="accept", **more):
    return {"text": text, "_input_hash": 1, "_task_hash": 2, **more, "answer": answer}


def studio_spans(offsets):
    return [{"start": a, "end": b, "text": word, "labels": [kind]} for (a, b, kind), (word, _) in zip(offsets, MARKED)]


(COLD, NEG), (FINE, POS) = LABELLED
OPTIONS = [{"id": 0, "text": NEG}, {"id": 1, "text": POS}]
UNOPENED = {"text": "?", "id": 9, "annotator": None, "annotation_id": None}
# Each has one more text, which has no usable label.
CLASSIFIED = {
    "prodigy.jsonl": lines(prodigy(COLD, label=NEG), prodigy("?", "reject", label=NEG), prodigy(FINE, label=POS)),
    "choice.jsonl": lines(
        *(prodigy(text, options=OPTIONS, accept=ids, score=0.5) for text, ids in (("?", []), (COLD, [0]), (FINE, [1])))
    ),
    "doccano.jsonl": lines(
        *(
            {"id": 1, "text": text, "label": own, "Comments": []}
            for text, own in (("?", []), (COLD, [NEG]), (FINE, [POS]))
        )
    ),
    "older.jsonl": lines(
        *({"id": 1, "data": text, "label": own} for text, own in ((COLD, [NEG]), ("?", []), (FINE, [POS])))
    ),
    "doccano.csv": f'id,text,label,Comments\n1,"{COLD}",{NEG},\n2,?,,\n3,{FINE},{POS},\n',
    "fasttext.txt": f'"__label__{NEG} {COLD}"\n ?\n__label__{POS} {FINE}\n',
    "studio.json": json.dumps(
        [
            task(COLD, chose(POS, was_cancelled=True), chose(NEG), key="$undefined$"),
            task("?", chose(NEG, was_cancelled=True)),
            task(FINE, chose(NEG), chose(POS), chose(POS)),
        ]
    ),
    "truth.json": json.dumps(
        [task(COLD, chose(POS), chose(NEG, ground_truth=True)), task("?"), task(FINE, chose(POS))]
    ),
    "min.json": json.dumps(
        [short(1, COLD, sentiment=NEG), short(1, COLD, sentiment=NEG), UNOPENED, short(2, FINE, sentiment=POS)]
    ),
    "studio.csv": table(short(1, COLD, sentiment=NEG), UNOPENED, short(2, FINE, sentiment=POS)),
}
PLAIN = "No name here"
TAGGED = {
    "prodigy.jsonl": lines(
        prodigy(
            TEXT, tokens=[{"text": "😀😀"}], spans=[dict(zip(("start", "end", "label"), own)) for own in IN_CODE_POINTS]
        ),
        prodigy("Soup", "reject", spans=[{"start": 0, "end": 4, "label": "PER"}]),
        prodigy(PLAIN, _view_id="ner_manual"),
    ),
    "doccano.jsonl": lines(*({"text": a, "label": b, "Comments": []} for a, b in ((PLAIN, []), (TEXT, IN_UTF16)))),
    "imported.jsonl": lines(
        *({"text": a, "label": b, "Comments": []} for a, b in ((PLAIN, []), (TEXT, IN_CODE_POINTS)))
    ),
    "relations.jsonl": lines(
        {
            "text": TEXT,
            "entities": [dict(zip(("start_offset", "end_offset", "label"), own)) for own in IN_UTF16],
            "relations": [],
        },
        {"text": PLAIN, "entities": [], "relations": []},
    ),
    "studio.json": json.dumps(
        [
            task(
                TEXT, annotation(*(result("ner", **own) for own in studio_spans(IN_CODE_POINTS)), {"type": "relation"})
            ),
            task(PLAIN, annotation()),
        ]
    ),
    "min.json": json.dumps([short(1, TEXT, names=studio_spans(IN_UTF16)), short(2, PLAIN), UNOPENED]),
    "studio.csv": table(short(1, TEXT, label=studio_spans(IN_CODE_POINTS)), short(2, PLAIN)),
    "studio.conll": "-DOCSTART- -X- O\nMara -X- _ B-PER\n -X- _ O\nKiel -X- _ B-LOC\n\nNo -X- _ O\nname -X- _ O\n",
}


def read(path, labelled=True, notes=None, **columns):
    return list(documents.stream(corpora.need_split(Corpus(str(path), Columns(**columns)), "train"), labelled, notes))


@pytest.mark.parametrize("name", CLASSIFIED)
def test_labels_come_through_and_a_row_without_one_is_counted(tmp_path, name):
    path, notes = saved(tmp_path, name, CLASSIFIED[name]), Notes()
    assert [row[:2] for row in read(path, notes=notes)] == LABELLED
    assert (+notes.skipped).total() == 1
    assert {row.text for row in read(path, labelled=False)} == {COLD, FINE, "?"}


@pytest.mark.parametrize("name", TAGGED)
def test_entities_come_through_and_so_does_a_text_with_none(tmp_path, name):
    rows = read(saved(tmp_path, name, TAGGED[name]))
    assert [(row.text[start:end], kind) for row in rows for start, end, kind in row.entities] == MARKED
    assert len(rows) == 2


def test_the_answer_of_a_yes_or_no_project_can_be_its_label(tmp_path):
    rows = lines(*(prodigy(text, answer, label="FOOD") for text, answer in zip("abc", ("accept", "reject", "ignore"))))
    assert [row.label for row in read(saved(tmp_path, "a.jsonl", rows), label=["answer"])] == ["accept", "reject"]


def test_what_annotators_wrote_can_be_the_rewrites(tmp_path):
    written = [annotation(result("polite", text=[text])) for text in ("You are late.", "It is late.")]
    path = saved(tmp_path, "a.json", json.dumps([task("u late", *written)]))
    (pair,) = domains.read_split(Corpus(str(path), Columns(target=["polite"])), "train")
    assert (pair.text, pair.references, pair.to) == ("u late", ("You are late.", "It is late."), "target")


def test_an_export_is_written_back_whole(tmp_path):
    rows = whole_rows.read(corpora.need_split(saved(tmp_path, "a.json", CLASSIFIED["studio.json"]), "test"))
    assert [row.text for row in rows] == [COLD, "?", FINE]
    assert [row.fields for row in rows] == json.loads(CLASSIFIED["studio.json"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([task(COLD, chose(NEG), chose(POS))], "item 1: its annotators disagree"),
        ([task(COLD, annotation(result("a", choices=["x"]), result("b", choices=["y"])))], "both 'a' and 'b'"),
        ([task(COLD, annotation(result("a", choices=["x", "y"])))], "only one"),
        ([short(1, COLD, topic=NEG)], "--label-column"),
        ([short(1, "Ann left", label=[{"start": 1, "end": 5, "text": "left", "labels": ["X"]}])], "says that it is"),
        ([task(COLD, 7)], "looks like a labelling tool's export"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, "a.json", json.dumps(rows)))


@given(
    st.lists(st.sampled_from(["😀", "so ", "é ", "\r\n", "🇩🇪 "]), max_size=8),
    st.sampled_from(["utf-16-le", "utf-32-le"]),
    st.booleans(),
)
def test_a_span_that_says_what_it_holds_is_found_however_it_was_counted(before, encoding, joins_endings):
    opening = "".join(before)
    counted = opening.replace("\r\n", "\n") if joins_endings else opening
    start = len(counted.encode(encoding)) // len("a".encode(encoding))
    text, cell = opening + "Tobin sang on and on", {"start": start, "end": start + 5, "text": "Tobin", "label": "PER"}
    (found,) = spans.entities(text, [cell], Columns())
    assert text.strip()[found.start : found.end] == "Tobin"
