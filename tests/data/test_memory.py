"""Rows in memory give what the same rows give from a file."""

import json

import numpy as np
import pytest

from dam_jax import kyc, style
from dam_jax.data import corpora, documents, domains
from dam_jax.errors import InputError
from dam_jax.runs import manifest

PAIRS = [("cold soup", 0), ("hot soup", 1)]
EXPECTED = [domains.Row("cold soup", "0"), domains.Row("hot soup", "1")]


class Table:
    """Behaves as a pandas table does, whose iteration gives the names of its columns."""

    itertuples = None

    def __iter__(self):
        return iter(["text", "label"])

    def to_dict(self, orient):
        return [{"text": text, "label": label} for text, label in PAIRS]


@pytest.mark.parametrize(
    "rows",
    [
        PAIRS,
        {"train": PAIRS, "test": []},
        iter(PAIRS),
        zip(np.array(["cold soup", "hot soup"]), np.arange(2)),
        [{"id": 7, "Review": f" {text}", "stars": float(label)} for text, label in PAIRS],
        EXPECTED,
        Table(),
    ],
)
def test_each_usual_shape_gives_the_same_rows(rows):
    assert domains.read_split(rows, "train") == EXPECTED


@pytest.mark.parametrize(
    "row",
    [
        (["Ann", "Lee", "sang"], ["B-PER", "I-PER", "O"]),
        {"tokens": ["Ann", "Lee", "sang"], "ner_tags": ["B-PER", "I-PER", "O"]},
    ],
)
def test_tagged_words_become_entities(row):
    (document,) = documents.stream(corpora.need_split([row], "train"), labelled=True)
    assert (document.text, document.entities) == ("Ann Lee sang", ((0, 7, "PER"),))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["no label"], 'row 1: needs a name or a number as its "label"'),
        ([PAIRS[0], 7], "row 2: needs a text"),
        ([{"prose": "a"}], 'row 1: needs a column "text"'),
        ({"text": ["a"], "label": [0]}, "has no split train"),
        ({"text": "a"}, "expected a list of rows"),
        ([(["Ann"], [1])], "for each a tag"),
        ([(["Ann", "Lee"], ["B-PER"])], "for each a tag"),
        ([], "has no rows"),
    ],
)
def test_a_mistake_names_its_row(rows, cause):
    with pytest.raises(InputError, match=cause):
        domains.read_split(rows, "train")


def test_a_run_from_memory_is_the_run_from_files(tmp_path):
    for name, rows in {"a": PAIRS, "b": PAIRS[::-1]}.items():
        lines = [json.dumps({"text": text, "label": label}) for text, label in rows]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    style_settings = style.Settings(system="fgim", pretrain_steps=0, meta_steps=0, adapt_steps=0, hidden=4, layers=1)
    kyc_settings = kyc.Settings(head="none", head_steps=0, window=16)
    for out, sources, clients in (
        ("files", files, files),
        ("memory", [PAIRS, PAIRS[::-1]], {"a": PAIRS, "b": PAIRS[::-1]}),
    ):
        style.train(sources, tmp_path / out / "style", settings=style_settings, target=sources[0], shots=2)
        kyc.train("classify", clients, tmp_path / out / "kyc", model="bert-tiny", settings=kyc_settings)
    for kind in ("style", "kyc"):
        assert manifest.read(tmp_path / "files" / kind) == manifest.read(tmp_path / "memory" / kind)
    with pytest.raises(InputError, match="need names"):
        kyc.train("classify", [PAIRS], tmp_path / "unnamed")
