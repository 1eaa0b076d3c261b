"""A stored run whose pairs were made by rules goes on rewriting as it did, and can be adapted and resumed."""

import dataclasses
import json
import shutil

import pytest

from dam_jax import models, style
from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.errors import InputError
from dam_jax.runs import manifest
from dam_jax.style.records import Example, Outcome, Proposal
from dam_jax.style.rewriter.decoding import Output
from dam_jax.style.rewriter.distillation import before_teachers, teacher
from dam_jax.training import machine
from tests.cli.helpers import dam
from tests.style import toy
from tests.style.test_stored_run import STORED

RUN = STORED.with_name("format_5")
DOWN = 0


def test_a_stored_run_says_what_became_of_each_line():
    records = style.rewrites(style.load(RUN), ["Pie is GOOD", "pie is bad", "12"], "down")
    assert [record[:2] for record in records] == [
        ("Pie is BAD", "rewritten"),
        ("pie is bad", "already"),
        ("12", "no_style"),
    ]


def test_adapting_it_asks_this_machines_teacher_and_goes_on_reading_lower_case(tmp_path, monkeypatch):
    rows = [("pie is good", "up"), ("pie is bad", "down")]
    monkeypatch.setattr(teacher, "ON_A_CPU", f"{tmp_path}/missing")
    monkeypatch.setattr(teacher, "ON_AN_ACCELERATOR", f"{tmp_path}/missing")
    (tmp_path / "missing").mkdir()
    with pytest.raises(InputError, match=r"cannot load the teacher.*missing"):
        style.adapt(RUN, rows, tmp_path / "drafted", shots="all")
    style.adapt(RUN, rows, tmp_path / "run", shots="all", settings=style.Settings(adapt_steps=0, buckets=(24,)))
    model = style.load(tmp_path / "run")
    assert (model.settings.loss, model.settings.teacher) == ("made-pairs", f"{tmp_path}/missing")
    assert list(style.transfer(model, ["Pie is GOOD"], "down")) == ["Pie is BAD"]


@pytest.mark.parametrize("finished", [True, False])
def test_its_command_finds_it_trained_or_else_drafts_again(tmp_path, monkeypatch, caplog, finished):
    toy.write(tmp_path)
    toy.write_teacher(tmp_path / "teacher")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "mesh", lambda: None)
    run, chosen = shutil.copytree(RUN, tmp_path / "run"), style.load(RUN).settings.chosen_values()
    if not finished:
        record = dataclasses.replace(manifest.read(run), finished=False, stages={"pretrain": 1, "plain": 0})
        (run / "run.json").write_text(json.dumps(dataclasses.asdict(record)))
        chosen |= {"pretrain_steps": 1, "meta_steps": 0}
    with caplog.at_level("INFO", "dam_jax"):
        style.train(["food"], run, model="model", settings=style.Settings(**chosen | {"teacher": "teacher"}))
    assert ("already trained" in caplog.text, "drafts rewrites" in caplog.text) == (finished, not finished)
    assert style.load(run).settings.teacher == (None if finished else "teacher")


COPY = Output(["a"], [], -0.1, -0.05)
HALF, WHOLE = Output(["b"], [Edit(0, 1, "b")], -1.0, -0.5), Output(["c"], [Edit(0, 1, "c")], -2.0, -1.0)


@pytest.mark.parametrize(
    ("outputs", "margins", "status", "texts"),
    [
        ([COPY, WHOLE], [0.0, 1.0], "no_style", []),
        ([COPY, WHOLE], [1.0, 1.0], "already", []),
        ([COPY, WHOLE], [-1.5, 1.0], "rewritten", ["c"]),
        ([COPY], [-1.5], "failed", []),
        ([HALF, WHOLE], [-0.2, 1.0], "rewritten", ["c", "b"]),
        ([HALF, WHOLE], [0.7, 2.0], "rewritten", ["c", "b"]),
        ([COPY._replace(words=["not", "c"]), HALF, WHOLE], [0.0, 0.5, 1.5], "rewritten", ["c"]),
        ([Output(["fine", "fine"], [Edit(0, 1, "fine")], -1.0, -0.5), WHOLE], [2.0, 2.0], "rewritten", ["c", "fine"]),
        ([], [], "failed", []),
    ],
)
def test_selecting_among_outputs(outputs, margins, status, texts):
    outcome = before_teachers.outcome(outputs, margins)
    assert (outcome.status, [each.edits[0].text for each in outcome.proposals]) == (status, texts)


def test_a_draft_that_loses_much_of_its_sentence_or_is_unlikely_is_no_rewrite():
    source = words.keys("i like the last part where he fights a duck")
    written = [("i hate the", -1), ("i hate the last part where he fights", -4), ("i hate a part where he fights", -8)]
    outputs = [Output(text.split(), [Edit(1, 2, "hate")], score, score / 5) for text, score in written]
    unlikely = outputs[1]._replace(log_probability=-10)
    assert before_teachers.plausible(Example(source, 0), [*outputs, unlikely]) == outputs[1:]


def test_a_rewrite_that_the_model_would_not_have_chosen_scores_less():
    chosen, forced = before_teachers.outcome([WHOLE], [1.0]), before_teachers.outcome([COPY, WHOLE], [-1.5, 1.0])
    assert forced.proposals[0].score < chosen.proposals[0].score / 2


def test_a_stored_run_is_exported_and_reported(tmp_path):
    assert (
        dam(f"export {RUN} {tmp_path}/model") == 0
        and dam(f"report {RUN} --out {tmp_path}/run.html --training-text") == 0
    )
    tokenizer = models.load(str(tmp_path / "model")).tokenizer
    assert tokenizer.encode("Pie").ids == tokenizer.encode("pie").ids
    assert "Rewrites" in (tmp_path / "run.html").read_text("utf-8")


def test_a_clause_that_a_rewrite_left_alone_gets_its_own_edits():
    sentence, whole = words.keys("Tea was hot, fresh and the bun was fine!"), Proposal([Edit(2, 3, "cold")], 0.9)
    (clause,) = before_teachers.unedited_clauses(sentence, whole.edits)
    assert before_teachers.as_a_sentence(sentence, clause) == ["the", "bun", "was", "fine", "."]
    both = before_teachers.with_clause(whole, clause, Proposal([Edit(3, 4, "stale")], 0.6))
    assert (" ".join(words.edited(sentence, both.edits)), both.score) == (
        "tea was cold , fresh and the bun was stale !",
        0.6,
    )
    assert before_teachers.with_clause(both, clause, Proposal([Edit(3, 4, "dry")], 0.5)) == both
    assert (
        before_teachers.with_clause(whole, clause, Proposal([Edit(3, 5, "dry")], 0.5)) == whole
    )  # it takes the added stop


@pytest.mark.parametrize(
    ("score", "margin", "expected"),
    [(0.5, -0.7, Proposal([Edit(0, 1, "bad")], 0.5)), (0.01, -0.7, None), (0.01, -1.0, Proposal([], 0.01))],
)
def test_a_clause_that_cannot_be_flipped_lowers_the_score_if_its_style_is_clear(score, margin, expected):
    assert (
        before_teachers.clause_change(Outcome("rewritten", [Proposal([Edit(0, 1, "bad")], score)]), margin) == expected
    )


def test_both_clauses_are_flipped_by_a_model_that_flips_one_at_a_time():
    class OneWordDecoder:
        def outputs(self, examples):
            edits = [[Edit(at := each.words.index("good"), at + 1, "bad")] for each in examples]
            return [[Output(words.edited(each.words, own), own, -0.1, -0.01)] for each, own in zip(examples, edits)]

    sentence = words.keys("pie is good, tea is good, and egg is bad")
    (found,) = before_teachers._propose(style.load(RUN), OneWordDecoder(), [Example(sentence, DOWN)])
    assert words.edited(sentence, found.proposals[0].edits) == words.keys("pie is bad, tea is bad, and egg is bad")
