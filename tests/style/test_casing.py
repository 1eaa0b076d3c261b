"""What a run learns of capitals, and how a model that reads them is shown a line."""

import pytest

from dam_jax import style
from dam_jax.data.text.words import Edit
from dam_jax.style import casing, detokenization
from dam_jax.style.casing import Casing
from dam_jax.style.masking import MaskedLine
from dam_jax.training import machine
from tests.style import toy


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (("The soup was very good at Joe's, I'm told by all.", "The tea was bad."), Casing(False, True)),
        (("u r late", "You are late."), Casing(True, True)),
        (("go AWAY now", "go away now"), Casing(True, True)),
        (("Die Suppe war gut.", "Der Tee war kalt."), Casing(False, False)),
    ],
)
def test_what_is_learned(texts, expected):
    labelled = [(text, label) for label, text in enumerate(texts)]
    assert casing.learned(labelled * 20, Casing()) == expected
    assert casing.learned(labelled, Casing()) == Casing()  # too few to tell


@pytest.mark.parametrize(
    ("line", "learned", "shown"),
    [
        ("The soup was Terrible.", Casing(), "The soup was terrible ."),
        ("AWFUL soup, I'm told by Ann", Casing(), "Awful soup , I'm told by x1"),
        ("Worst Pizza I Ever Had", Casing(), "Worst pizza I ever had"),
        ("go AWAY", Casing(is_style=True), "go AWAY"),
        ("Die Suppe war KALT, a@b.com", Casing(marks_names=False), "Die Suppe war kalt , x1"),
    ],
)
def test_what_the_model_is_shown(line, learned, shown):
    assert " ".join(word.key for word in MaskedLine(line, {"terrible"}, learned).words) == shown


@pytest.mark.parametrize(
    ("line", "edits", "expected"),
    [
        ("The soup was Terrible.", [(3, 4, "great")], "The soup was Great."),
        ("It was SO  BAD, Ann said", [(3, 4, "good")], "It was SO  GOOD, Ann said"),
        ("Damn, this is bad", [(0, 3, "This")], "This is bad"),
        ("u r late", [(0, 2, "You are"), (3, 3, ".")], "You are late."),
        ("SHUT UP", [(0, 0, "Please")], "PLEASE SHUT UP"),
        ("Sono buoni", [(1, 1, "i")], "Sono i buoni"),
    ],
)
def test_new_words_bring_their_capitals_and_get_those_that_were_hidden(line, edits, expected):
    masked = MaskedLine(line, {"terrible"}, Casing())
    assert detokenization.apply_cased(line, masked.words, [Edit(*each) for each in edits], masked.spellings) == expected


@pytest.mark.slow
def test_a_style_that_lies_in_capitals_and_marks_is_learned(tmp_path, monkeypatch):
    toy.write(tmp_path)
    monkeypatch.setattr(machine, "mesh", lambda: None)
    nouns = toy.NOUNS["food"].split()
    pairs = [{"source": f"{noun} is ok", "target": f"{noun.title()} is OK."} for noun in nouns] * 4
    settings = style.Settings(pretrain_steps=500, meta_steps=0, batch_size=8, learning_rate=1e-2, buckets=[32])
    style.train([pairs], tmp_path / "run", model=str(tmp_path / "model"), settings=settings)
    assert list(style.transfer(style.load(tmp_path / "run"), ["pie is ok", "Egg is OK."])) == [
        "Pie is OK.",
        "Egg is OK.",
    ]
