"""What is not style stays as it is, and edits that move words are spaced and cased as their line is."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dam_jax import style
from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style import detokenization
from dam_jax.style.masking import MaskedLine
from tests.style.test_stored_run import STORED


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        ("We ate at Bad Daddy's on Monday.", ["Bad Daddy's", "Monday"]),
        ("mail bad@example.com #worst", ["bad@example.com #worst"]),
        (
            "See https://bad.example/a-b?c=good, or www.good.example.",
            ["https://bad.example/a-b?c=good", "www.good.example"],
        ),
        ("ask @bad_cook at good-food.com/menu", ["@bad_cook", "good-food.com/menu"]),
        ("It is at 12 Pleasant Street, ask Dr. Good.", ["Pleasant Street", "Dr", "Good"]),
        ("Good food. Bad service: Awful, I'm told.", []),
        ("The soup was AWFUL and I left", []),
        ("Worst Pizza I Ever Had", []),
        ("what the f#ck, sh@t happens.so what", []),
    ],
)
def test_what_is_hidden(line, hidden):
    assert list(MaskedLine(line).spellings.values()) == hidden


def test_a_placeholder_is_never_one_of_the_lines_own_words_and_must_survive_once():
    line = MaskedLine("my x1 by Lenovo is bad")
    assert [word.key for word in line.words] == ["my", "x1", "by", "x2", "is", "bad"]
    verdicts = [[Edit(5, 6, "good")], [Edit(0, 1, "x2"), Edit(3, 4, "")], [Edit(3, 4, "")], [Edit(5, 6, "x2")]]
    assert [line.survives(range(6), edits) for edits in verdicts] == [True, True, False, False]


def test_an_address_that_comes_to_open_a_line_keeps_its_case():
    line = MaskedLine("Ugh bad@a.com")
    assert words.splice("Ugh bad@a.com", line.words, [Edit(0, 1, "")], line.spellings) == "bad@a.com"
    assert detokenization.apply("Ugh bad@a.com", line.words, [Edit(0, 1, "")], line.spellings) == "bad@a.com"


def test_a_marker_inside_a_name_or_an_address_is_not_rewritten():
    lines = ["pie at Good Cat", "good@a.com #good", "a good Good Cat"]
    assert list(style.transfer(style.load(STORED), lines, "down")) == [*lines[:2], "a bad Good Cat"]


@pytest.mark.parametrize(
    ("line", "edits", "expected"),
    [
        ("Damn, this  is BAD!", [(0, 2, "")], "This  is BAD!"),
        ("Soup is cold", [(0, 0, "the"), (3, 3, ".")], "The soup is cold."),
        ("soup is cold , sadly .", [(3, 5, ""), (1, 1, ",")], "soup , is cold ."),
        ("Hot, the soup was.", [(0, 2, ""), (5, 5, "hot")], "The soup was hot."),
        ("u r late", [(0, 2, "you are")], "you are late"),
        ("Me was late", [(0, 1, "sorry , i")], "Sorry, I was late"),
        ("It was SO BAD, I left", [(2, 4, "great")], "It was GREAT, I left"),
        ("SHUT UP NOW", [(0, 2, "be quiet")], "BE QUIET NOW"),
        ('He said "damn good" 🍲', [(3, 4, "")], 'He said "good" 🍲'),
        ("Idiot. Go away.", [(0, 2, "")], "Go away."),
        ("I like NASA a lot", [(0, 2, ""), (3, 5, "is what i like")], "NASA is what I like"),
        (" bad (really bad) ", [(0, 1, "good"), (3, 4, "good")], " good (really good) "),
        ("The Soup Was Fine", [(3, 4, "not good")], "The Soup Was Not Good"),
        ("**Fine** book", [(2, 3, "bad")], "**Bad** book"),
        ("🍲 Fine soup", [(1, 1, "not")], "🍲 Not fine soup"),
        ('"Fine," she said: "Go"', [(1, 2, "bad"), (8, 9, "stay")], '"Bad," she said: "Stay"'),
        ("Nice... good soup", [(4, 5, "bad")], "Nice... bad soup"),
        ("Hm. A fine soup. NASA left", [(2, 4, "an awful"), (6, 6, "then")], "Hm. An awful soup. Then NASA left"),
    ],
)
def test_detokenisation(line, edits, expected):
    assert detokenization.apply(line, words.split(line), [Edit(*edit) for edit in edits], {}) == expected


@given(st.lists(st.sampled_from(["A", "b", "12", ",", ".", " ", "  ", "(", "🍲"]), min_size=1), st.data())
def test_detokenisation_writes_exactly_the_edited_words(parts, data):
    line = "x " + "".join(parts)
    old = words.split(line)
    first = data.draw(st.integers(0, len(old)))
    edit = Edit(first, data.draw(st.integers(first, len(old))), data.draw(st.sampled_from(["", "c", "c , d", "!"])))
    assert words.keys(detokenization.apply(line, old, [edit], {})) == words.edited(words.keys(line), [edit])


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        ("The soup was Terrible.", []),
        ("The soup at Joe's was Really Terrible, I say", ["Joe's", "Really"]),
        ("We ate at the Great Wall with Dr. Love today", ["Great Wall", "Dr", "Love"]),
    ],
)
def test_a_capital_does_not_make_a_name_of_a_word_of_style(line, hidden):
    assert list(MaskedLine(line, {"terrible", "great", "love"}).spellings.values()) == hidden
