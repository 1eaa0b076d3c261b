import numpy as np
import pytest

from dam_jax.data.text import words
from dam_jax.style.casing import Casing
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.records import Example, Outcome, Proposal
from dam_jax.style.rewriter import decoding
from dam_jax.style.rewriter.distillation import pruning

NEUTRAL, RUDE = 0, 1


def markers(rude=5.0, neutral=0.5):
    letters = "abcdefghijklmnopqrstuvwxyz"
    weights = dict.fromkeys(("darn", "idiot", *(f"r{letter}" for letter in letters)), (0, rude))
    weights |= {f"n{letter}": (neutral, 0) for letter in letters}
    return Markers({word: row for row, word in enumerate(weights)}, np.array(list(weights.values())))


def pruned(source, *outputs):
    source = source.split()
    proposals = [Proposal(decoding._edits(source, range(len(source)), each.split()), 0.5) for each in outputs]
    outcome = pruning.pruned(markers(), Example(source, NEUTRAL), Outcome("rewritten", proposals))
    return [" ".join(words.edited(source, each.edits, cased=True)) for each in outcome.proposals]


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("lol u lost the darn key tho", "you lost the key .", "lol u lost the key tho"),
        ("ur an idiot", "ur a person .", "ur a person"),
        ("Darn , we lost", "We lost .", "We lost"),
        ("darn keys , i lost them lol", "i lost them keys", "i lost them keys"),  # the word moves
        ("stop it , idiot !", "stop it .", "stop it ."),  # the new mark replaces an old one
        ("what a bonehead", "what a person .", "what a person ."),  # the markers do not know the insult
    ],
)
def test_only_the_edits_that_remove_a_marker_stay(source, output, expected):
    assert pruned(source, output) == [expected]


def test_rewrites_that_become_equal_are_offered_once():
    found = pruned("u lost the darn key", "you lost the key", "u lost the old key", "u lost the key .")
    assert found == ["u lost the key", "u lost the old key"]


@pytest.mark.parametrize(
    ("fitted", "casing", "expected"),
    [
        (markers(), Casing(), {NEUTRAL}),
        (markers(), None, {NEUTRAL}),
        (markers(neutral=4.0), Casing(), set()),  # as with two sentiments
        (markers(), Casing(is_style=True), set()),  # as with formality
        (markers(rude=0.3, neutral=0.01), Casing(), set()),  # too few sentences to tell
    ],
)
def test_a_style_is_unmarked_if_only_its_opposite_has_strong_words(fitted, casing, expected):
    assert pruning.unmarked_labels(fitted, casing) == expected
