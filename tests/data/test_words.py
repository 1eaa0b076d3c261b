import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit


def test_a_clitic_stays_with_its_word_in_either_spelling():
    assert words.keys("It 's not-so-bad, I did n't") == words.keys("it’s not-so-bad , i didn't")
    assert words.keys("I did n't pay $5!") == ["i", "didn't", "pay", "$", "5", "!"]


@pytest.mark.parametrize(
    ("text", "edits", "expected"),
    [
        ("Great  soup 🍲,\tGREAT {price}", [Edit(0, 1, "awful"), Edit(4, 5, "bad")], "Awful  soup 🍲,\tBAD {price}"),
        ("it was not good .", [Edit(2, 3, "")], "it was good ."),
        ("Not good.", [Edit(0, 1, "")], "Good."),
        ("Not good.", [Edit(0, 1, ""), Edit(1, 2, "")], "."),
        ("i did n't go", [Edit(1, 2, "did")], "i did go"),
        ("A passe\u0301 cafe\u0301", [Edit(1, 2, "new")], "A new cafe\u0301"),
        ("it works.", [Edit(1, 1, "never")], "it never works."),
    ],
)
def test_splice_changes_only_what_it_must(text, edits, expected):
    assert words.splice(text, words.split(text), edits) == expected


def test_sentences():
    text = 'It costs 3.50. "Really?!" Yes ... St. Ives at 5 p.m. no'
    split = words.split(text)
    assert [" ".join(split[i].key for i in s) for s in words.sentences(text, split)] == [
        "it costs 3 . 50 .",
        '" really ? ! "',
        "yes . . .",
        "st . ives at 5 p . m . no",
    ]


@given(st.text())
def test_sentences_hold_every_visible_character_once(text):
    split = words.split(text)
    found = "".join(text[split[i].start : split[i].end] for sentence in words.sentences(text, split) for i in sentence)
    assert "".join(found.split()) == "".join(text.split())
