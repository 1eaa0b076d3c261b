"""Making pairs from labelled sentences. The filler is the stored toy run that fills blanks with "good" and "bad"."""

import contextlib
import dataclasses
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import models, style
from dam_jax.data.domains import Row
from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.errors import InputError
from dam_jax.style import strategies
from dam_jax.style.systems.interface import Example, Outcome, PairOrder, Proposal
from dam_jax.style.systems.made_pairs import choosing, clauses, drafting, lessons, negation, rounds, vetting
from dam_jax.style.systems.made_pairs.style_words import StyleWords
from dam_jax.style.systems.pairs.writing import Draft
from dam_jax.training import machine
from tests.cli.helpers import dam
from tests.style import toy
from tests.style.test_stored_run import STORED

RUN = STORED.with_name("format_5")  # what `trained` gives, without its checkpoints
FILLER = str(STORED.with_name("format_2") / "model")
CONFIG = """
loss = "made-pairs"
filler = "filler"
pretrain_steps = 900
meta_steps = 20
batch_size = 16
learning_rate = 5e-3
buckets = [24]
beams = 3
"""
DOWN, UP = 0, 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    toy.write(folder)
    shutil.copytree(FILLER, folder / "filler")
    (folder / "made.toml").write_text(CONFIG)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "mesh", lambda: None)
        assert dam("style train food --model model --config made.toml --out run") == 0
    return folder / "run"


@pytest.fixture(scope="module")
def model():
    stored = style.load(RUN)
    return stored.with_settings(style.Settings(**stored.settings.chosen_values() | {"filler": FILLER}))


def pairs_in(file):
    return {(row["text"], row["to"], *row["references"]) for row in map(json.loads, file.read_text().splitlines())}


@pytest.mark.slow
def test_labelled_sentences_become_pairs_and_the_model_learns_to_write_them(trained):
    made = pairs_in(trained / "training_text/pairs" / "after-0-steps.jsonl")
    assert {("pie is good", "down", "pie is bad"), ("pie is bad", "up", "pie is good")} <= made
    assert list(style.transfer(style.load(trained), ["Pie is good", "a good egg"], "down")) == [
        "Pie is bad",
        "a bad egg",
    ]


@pytest.mark.slow
def test_a_resumed_run_reads_its_pairs_and_refuses_damaged_ones(trained, tmp_path, caplog):
    shutil.copytree(trained.parent, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "filler")  # so the pairs cannot be made again
    (tmp_path / "made.toml").write_text(CONFIG.replace("meta_steps = 20", "meta_steps = 21"))
    settings = style.Settings(**style.load(trained).settings.chosen_values() | {"meta_steps": 22})
    with contextlib.chdir(tmp_path), pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "mesh", lambda: None)
        assert dam("style train food --model model --config made.toml --out run") == 0
        assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["step"] == 21
        (tmp_path / "run/training_text/pairs/after-0-steps.jsonl").write_text('{"text": "pie')
        with pytest.raises(InputError, match=r"damaged.*delete it"):
            style.train(["food"], "run", model="model", settings=settings)


@pytest.mark.slow
def test_daml_trains_on_made_pairs_and_the_shots_get_one_round(tmp_path):
    toy.write(tmp_path)
    steps = {"pretrain_steps": 0, "meta_steps": 2, "adapt_steps": 1}
    settings = style.Settings(loss="made-pairs", filler=FILLER, batch_size=8, buckets=(24,), **steps)
    sources, run = [tmp_path / "pets", tmp_path / "cars"], tmp_path / "run"
    style.train(sources, run, model=str(RUN / "model"), settings=settings, target=tmp_path / "food", shots=8)
    stages = [json.loads(line)["stage"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert stages == ["meta", "meta", "inner", "adapt"]
    of_sources, of_shots = (pairs_in(file) for file in sorted((run / "training_text/pairs").iterdir()))
    assert {("cat is good", "down", "cat is bad"), ("van is bad", "up", "van is good")} <= of_sources
    assert of_shots and all(set(text.split()) & set(toy.NOUNS["food"].split()) for text, _, _ in of_shots)


@pytest.mark.slow
def test_a_bart_learns_from_the_pairs_that_a_t5_fills(tmp_path):
    toy.write(tmp_path)
    steps = {"pretrain_steps": 2, "meta_steps": 1, "batch_size": 8, "buckets": (32,)}
    settings, run = style.Settings(loss="made-pairs", filler=FILLER, **steps), tmp_path / "run"
    style.train([tmp_path / "food"], run, model="bart-tiny", settings=settings)
    assert ("pie is good", "down", "pie is bad") in pairs_in(run / "training_text/pairs" / "after-0-steps.jsonl")
    assert list(style.transfer(style.load(run), ["12"], "down")) == ["12"]


def test_sentences_that_give_no_pair_are_refused(tmp_path):
    settings = style.Settings(loss="made-pairs", filler=FILLER, buckets=(24,))
    with pytest.raises(InputError, match=r'no pair could be made.*"infill"'):
        style.train([[("the one", "x"), ("the one", "y")]], tmp_path, model=FILLER, settings=settings)


def test_a_stored_run_says_what_became_of_each_line():
    records = style.rewrites(style.load(RUN), ["Pie is GOOD", "pie is bad", "12"], "down")
    assert [record[:2] for record in records] == [
        ("Pie is BAD", "rewritten"),
        ("pie is bad", "already"),
        ("12", "no_style"),
    ]


def test_a_trained_model_drafts_for_the_sentences_that_have_no_pair_yet(model):
    old = Example(["egg", "is", "good"], DOWN, ["egg", "is", "bad"], UP)
    sentences = [Example(old.words, UP), Example(["pie", "is", "good"], UP)]
    (made,) = rounds.make_pairs(model, [PairOrder(sentences, [old])], True, np.random.default_rng(0))
    assert [(" ".join(each.words), " ".join(each.target), each.label) for each in made] == [
        ("pie is good", "pie is bad", DOWN),
        ("pie is bad", "pie is good", UP),
    ]


@pytest.mark.parametrize(
    ("draft", "passes"),
    [
        ("the pie is bad 7", True),
        ("the pie is good 7", False),  # a copy
        ("the pie is bad good 7", False),  # the old style is left
        ("the pie is 7", False),  # no style at all
        ("the pie is bad 8", False),
        ("a jam was bad 7", False),
        ("the pie is bad bad 7", False),
    ],
)
def test_a_draft_passes_only_with_the_new_style_and_the_old_content(model, draft, passes):
    source = Example(["the", "pie", "is", "good", "7"], DOWN)
    (best,) = vetting.best_drafts(model, StyleWords(model, [source.words]), [source], [[draft.split()]])
    assert bool(best) == passes


def test_the_proofreader_refuses_a_draft_that_is_far_more_surprising(model):
    """A random model of bytes is surprised by every letter alike."""
    model = model.with_settings(style.Settings(**model.settings.chosen_values() | {"proofreader": "gpt2-tiny"}))
    source = Example(["pie", "is", "good"], DOWN)
    drafts = [["pie", "is", "qqqqqqqq", "bad"], ["pie", "is", "bad"]]
    (best,) = vetting.best_drafts(model, StyleWords(model, [source.words]), [source], [drafts])
    assert best.words == drafts[1]


def test_words_are_deleted_only_for_a_style_that_is_the_absence_of_others(model):
    def first_draft(model):
        example = Example(["pie", "is", "bad"], UP)
        return drafting.drafts(model, StyleWords(model, [example.words]), [example], np.array([-1.0]))[0][0]

    markers = model.state.markers
    weights = markers.weights.copy()
    weights[markers.rows[""], UP] += model.state.clear_margin  # every sentence is "up" unless a word says otherwise
    lopsided = model.with_state(model.state._replace(markers=markers._replace(weights=weights)))
    assert (first_draft(model), first_draft(lopsided)) == (["pie", "is", "good"], ["pie", "is"])


def test_blanks_take_their_fills_from_different_beams_rather_than_repeat_one():
    promise = {Edit(0, 1, "rude"): -1, Edit(2, 3, "rude"): -1, Edit(0, 1, "cold"): -4, Edit(2, 3, "slow"): -2}
    best, second = drafting._best_mixtures([(0, 1), (2, 3)], promise)
    assert [[edit.text for edit in each] for each in (best, second)] == [["rude", "slow"], ["cold", "rude"]]


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("it didn't work at all", "it worked"),
        ("it doesn't even fit", "it fits"),
        ("they didn't bring any", "they did bring some"),
        ("we did not have to wait", "we had to wait"),
        ("i won't ever return", "i will return"),
        ("nothing was nothing special", "everything was something special"),
        ("even the best ever", "even the best ever"),
    ],
)
def test_taking_a_negation_out(sentence, expected):
    assert " ".join(negation.affirmed(sentence.split(), {"worked", "fits"})) == expected


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("i will definitely return", "i won't return"),
        ("we'd go again", "we wouldn't go again"),
        ("i will always come here", "i will never come here"),
        ("highly recommend it", "don't recommend it"),
        ("they have pie", None),
        ("i will go and eat", None),
        ("i will not go", None),
    ],
)
def test_putting_a_negation_in(sentence, expected):
    assert negation.negated(sentence.split()) == (expected and expected.split())


@given(st.integers(0, 2**32 - 1))
def test_every_lesson_ends_wholly_in_its_wanted_style(seed):
    nouns = toy.NOUNS["food"].split() + toy.NOUNS["pets"].split()
    vetted = [
        lessons.Vetted(["the", noun, "is", "good", "."], UP, ["the", noun, "is", "bad", "."], DOWN, 1) for noun in nouns
    ]
    mild = lessons.Vetted(["not", "here"], DOWN, ["here"], UP, 0.3)
    made = lessons.from_pairs([*vetted, mild], [["we", "sat"]], {"and", "but"}, np.random.default_rng(seed))
    for lesson in made:
        assert ("good", "bad")[lesson.label] not in lesson.target and "but" not in lesson.target
        assert lesson.words.count("x1") == lesson.target.count("x1")
    assert any(lesson.words.count("is") == 2 or "sat" in lesson.words[:-1] for lesson in made)
    assert {lesson.label for lesson in made if lesson.words == lesson.target == ["we", "sat"]} == {DOWN, UP}
    assert ["here"] not in [lesson.words for lesson in made]


def test_a_style_that_only_drops_words_keeps_a_contrast():
    vetted = [lessons.Vetted(["damn", "a" * n], DOWN, ["a" * n], UP, 1) for n in range(1, 60)]
    made = lessons.from_pairs(vetted, [], {"and", "but"}, np.random.default_rng(0))
    contrasts = [lesson for lesson in made if "but" in lesson.words]
    assert contrasts and all("but" in lesson.target for lesson in contrasts)


COPY = Draft(["a"], [], -0.1, -0.05)
HALF, WHOLE = Draft(["b"], [Edit(0, 1, "b")], -1.0, -0.5), Draft(["c"], [Edit(0, 1, "c")], -2.0, -1.0)


@pytest.mark.parametrize(
    ("drafts", "leanings", "status", "texts"),
    [
        ([COPY, WHOLE], [0.0, 1.0], "no_style", []),
        ([COPY, WHOLE], [1.0, 1.0], "already", []),
        ([COPY, WHOLE], [-1.5, 1.0], "rewritten", ["c"]),
        ([COPY], [-1.5], "failed", []),
        ([HALF, WHOLE], [-0.2, 1.0], "rewritten", ["c", "b"]),
        ([HALF, WHOLE], [0.7, 2.0], "rewritten", ["c", "b"]),
        ([COPY._replace(words=["not", "c"]), HALF, WHOLE], [0.0, 0.5, 1.5], "rewritten", ["c"]),
        ([Draft(["fine", "fine"], [Edit(0, 1, "fine")], -1.0, -0.5), WHOLE], [2.0, 2.0], "rewritten", ["c", "fine"]),
        ([], [], "failed", []),
    ],
)
def test_choosing_among_drafts(drafts, leanings, status, texts):
    outcome = choosing.outcome(drafts, leanings)
    assert (outcome.status, [each.edits[0].text for each in outcome.proposals]) == (status, texts)


def test_a_draft_that_loses_much_of_its_sentence_or_is_unlikely_is_no_rewrite():
    source = words.keys("i like the last part where he fights a duck")
    written = [("i hate the", -1), ("i hate the last part where he fights", -4), ("i hate a part where he fights", -8)]
    drafts = [Draft(text.split(), [Edit(1, 2, "hate")], score, score / 5) for text, score in written]
    unlikely = drafts[1]._replace(log_probability=-10)
    assert choosing.worth_reading(Example(source, 0), [*drafts, unlikely]) == drafts[1:]


def test_a_rewrite_that_the_model_would_not_have_chosen_scores_less():
    chosen, forced = choosing.outcome([WHOLE], [1.0]), choosing.outcome([COPY, WHOLE], [-1.5, 1.0])
    assert forced.proposals[0].score < chosen.proposals[0].score / 2


@pytest.mark.parametrize(
    ("rows", "model", "chosen", "loss"),
    [
        (1000, "", {}, "made-pairs"),
        (999, "", {}, "infill"),
        (1000, "t5-tiny", {}, "infill"),
        (1000, "", {"pretrain_steps": 0}, "infill"),
        (1000, "", {"preset": "paper"}, "paper"),
    ],
)
def test_the_default_loss_suits_the_data(rows, model, chosen, loss):
    assert strategies.default_loss(style.Settings(**chosen), model, [Row("a", "b")] * rows) == loss


def test_a_run_from_when_infill_was_the_default_is_still_its_commands_run(tmp_path, caplog):
    rows = [(f"{number} is {word}", label) for number in range(500) for label, word in toy.STYLES.items()]
    steps = {"pretrain_steps": 1, "meta_steps": 0, "batch_size": 4, "buckets": (24,)}
    style.train([rows], tmp_path, model=FILLER, settings=style.Settings(loss="infill", **steps))
    with caplog.at_level("INFO", "dam_jax"):
        style.train([rows], tmp_path, model=FILLER, settings=style.Settings(**steps))
    assert "already trained" in caplog.text


def test_its_keys_get_a_warning_only_once_another_loss_is_settled(caplog):
    settings = style.Settings(drafts=5)
    assert not caplog.text and dataclasses.replace(settings, loss="made-pairs").drafts == 5
    dataclasses.replace(settings, loss="infill")
    assert "does not read drafts" in caplog.text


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
    (clause,) = clauses.left_alone(sentence, whole.edits)
    assert clauses.as_a_sentence(sentence, clause) == ["the", "bun", "was", "fine", "."]
    both = clauses.with_clause(whole, clause, Proposal([Edit(3, 4, "stale")], 0.6))
    assert (" ".join(words.edited(sentence, both.edits)), both.score) == (
        "tea was cold , fresh and the bun was stale !",
        0.6,
    )
    assert clauses.with_clause(both, clause, Proposal([Edit(3, 4, "dry")], 0.5)) == both
    assert clauses.with_clause(whole, clause, Proposal([Edit(3, 5, "dry")], 0.5)) == whole  # it takes the added stop


@pytest.mark.parametrize(
    ("score", "leaning", "expected"),
    [(0.5, -0.7, Proposal([Edit(0, 1, "bad")], 0.5)), (0.01, -0.7, None), (0.01, -1.0, Proposal([], 0.01))],
)
def test_a_clause_that_cannot_be_turned_lowers_the_score_if_its_style_is_clear(score, leaning, expected):
    assert choosing.clause_change(Outcome("rewritten", [Proposal([Edit(0, 1, "bad")], score)]), leaning) == expected


def test_both_clauses_are_turned_by_a_model_that_turns_one_at_a_time(model):
    class OneWordWriter:
        def drafts(self, examples):
            edits = [[Edit(at := each.words.index("good"), at + 1, "bad")] for each in examples]
            return [[Draft(words.edited(each.words, own), own, -0.1, -0.01)] for each, own in zip(examples, edits)]

    sentence = words.keys("pie is good, tea is good, and egg is bad")
    (found,) = choosing._propose(model, OneWordWriter(), [Example(sentence, DOWN)])
    assert words.edited(sentence, found.proposals[0].edits) == words.keys("pie is bad, tea is bad, and egg is bad")
