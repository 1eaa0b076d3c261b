"""Rewriting lines whose own label is known: from `from_label`, `--from`, or a table's label column."""

import json

import pytest

from dam_jax import style
from dam_jax.errors import InputError
from dam_jax.style import rewriting
from dam_jax.style.records import Outcome
from tests.cli.helpers import assert_refused, dam
from tests.style.test_distillation import DOWN, RUN, UP


@pytest.fixture(scope="module")
def model():
    return style.load(RUN)


def statuses(model, lines, from_label):
    return [record.status for record in style.rewrites(model, lines, "down", from_label=from_label)]


def test_a_known_label_overrides_the_classifier(model):
    lines = ["pie is good"] * 3
    assert statuses(model, lines, ["down", "up", None]) == ["already", "rewritten", "rewritten"]
    assert list(style.transfer(model, lines, "down", from_label="down")) == lines


def test_labels_that_do_not_fit_the_run_or_the_lines_are_refused(model):
    with pytest.raises(InputError, match="unknown label 'sideways'"):
        style.rewrites(model, ["pie"], "down", from_label="sideways")
    with pytest.raises(InputError, match="from_label has fewer or more labels than there are lines"):
        statuses(model, ["pie is good", "tea is good"], ["up"])


def test_a_long_lines_sentences_are_told_its_label_only_if_none_is_rewritten_without_it(model):
    told = []

    def propose(examples):
        told.extend((" ".join(each.words), each.own_label) for each in examples)
        return [Outcome("rewritten" if "good" in each.words else "no_style") for each in examples]

    texts = ("tea", "It is. It is good.", "We sat. We ate.")
    lines = [rewriting._Line(model, rewriting.Request(text, DOWN, UP), (), None) for text in texts]
    rewriting._outcomes(propose, lines, retries=True)
    assert [text for text, own in told if own == UP] == ["tea", "We sat .", "We ate ."]


@pytest.mark.parametrize(
    ("header", "labels", "flags", "expected"),
    [
        ("label", ("down", "up"), "", ["already", "rewritten"]),
        ("label", ("down", ""), "", ["already", "rewritten"]),
        ("label", ("down", "down"), "--from up", ["rewritten", "rewritten"]),
        ("stars", ("1", "5"), "--rename-label 1=down --rename-label 5=up", ["already", "rewritten"]),
        ("mood", ("down", "up"), "--label-column mood", ["already", "rewritten"]),
        ("category", ("down", "cakes"), "", ["rewritten", "rewritten"]),  # it holds something else
        ("target", ("down", "down"), "", ["rewritten", "rewritten"]),  # it may be the wanted label
    ],
)
def test_a_tables_labels_are_used_where_they_are_clearly_the_runs(tmp_path, capfd, header, labels, flags, expected):
    (tmp_path / "in.csv").write_text(f"text,{header}\n" + "".join(f"pie is good,{label}\n" for label in labels))
    assert dam(f"style transfer {RUN} {tmp_path}/in.csv --to down --json {flags}") == 0
    assert [json.loads(line)["status"] for line in capfd.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in.csv --from sideways", "unknown label 'sideways'"),
        ("in.csv --label-column mood", "has the unknown label 'odd'"),
        ("in.csv --label-column missing", 'needs a column "missing"'),
        ("in.txt --label-column mood", "give their label with --from"),
    ],
)
def test_a_wrong_label_or_column_gets_one_line(tmp_path, monkeypatch, capfd, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("text,mood\npie is good,odd\n")
    (tmp_path / "in.txt").write_text("pie is good\n")
    assert_refused(f"style transfer {RUN} {arguments} --to down", cause, tmp_path, capfd)
