"""Takes a negation out of an English sentence, or puts one in. Often that is all a style needs.

Filling blanks seldom finds either. These rules are rough, and what they give is only a draft.
"""

import itertools
from collections.abc import Container, Sequence

_AFFIRMATIVES = {
    "can't": "can",
    "cannot": "can",
    "won't": "will",
    "ain't": "is",
    "never": "always",
    "nothing": "something",
    "nobody": "everybody",
    "none": "all",
    "neither": "both",
    "nor": "and",
    "no": "some",
    "not": "",
}
# These lean on a negation before them, and are wrong without one.
_DEPENDENTS = {
    ("at", "all"): "",
    ("no", "one"): "everyone",
    ("even",): "",
    ("ever",): "",
    ("anymore",): "",
    ("whatsoever",): "",
    ("either",): "too",
    ("any",): "some",
    ("anyone",): "everyone",
    ("anything",): "something",
}
_ENDINGS = {"do": ("",), "does": ("s", "es"), "did": ("ed", "d")}
_MODALS = {"will": "won't", "would": "wouldn't", "can": "can't", "have": "haven't", "has": "hasn't"}
_CLITICS = {"'ll": "won't", "'d": "wouldn't"}
_ASSURANCES = frozenset(("definitely", "highly", "certainly", "absolutely", "totally", "surely", "strongly", "already"))
LOST_IN_NEGATING = _ASSURANCES | _MODALS.keys() | {"always"}


def is_negation(word: str) -> bool:
    return word in _AFFIRMATIVES or word.endswith("n't")


def affirmed(sentence: Sequence[str], known_words: Container[str]) -> list[str]:
    """Makes "worked" of "didn't work at all", or "did work" if "worked" is not among `known_words`."""
    result: list[str] = []
    position, is_negated = 0, False
    while position < len(sentence):
        word, two_words = sentence[position], tuple(sentence[position : position + 2])
        is_negated = is_negated or is_negation(word)
        phrase = two_words if two_words in _DEPENDENTS else (word,)
        if is_negated and phrase in _DEPENDENTS:
            new = _DEPENDENTS[phrase]
        else:
            new = _AFFIRMATIVES.get(word, word.removesuffix("n't"))
        if word == "nothing" and not result:
            new = "everything"
        if is_negated and new and result and (inflected := _inflected(result[-1], new, known_words)):
            result[-1] = inflected
        elif new:
            result.append(new)
        position += len(phrase)
    return result


def negated(sentence: Sequence[str]) -> list[str] | None:
    """Makes "i won't return" of "i will surely return". None unless it has one clause, with a place for a negation."""
    if any(is_negation(word) or word in ("and", ",", "so", "because", "if") for word in sentence):
        return None
    kept = [word for word in sentence if word not in _ASSURANCES]
    for at, (word, following) in enumerate(itertools.pairwise(kept)):
        subject, apostrophe, clitic = word.partition("'")
        if word == "always":
            return [*kept[:at], "never", *kept[at + 1 :]]
        if following == "always" or (word in ("have", "has") and not following.endswith("ed")):
            continue
        if word in _MODALS:
            return [*kept[:at], _MODALS[word], *kept[at + 1 :]]
        if apostrophe + clitic in _CLITICS:
            return [*kept[:at], subject, _CLITICS[apostrophe + clitic], *kept[at + 1 :]]
        if word in ("recommend", "like", "enjoy", "trust") and kept[:at] in ([], ["i"], ["we"]):
            return [*kept[:at], "don't", *kept[at:]]
        if word in ("worth", "recommended"):
            return [*kept[:at], "not", *kept[at:]]
    return None


def _inflected(auxiliary: str, verb: str, known_words: Container[str]) -> str | None:
    if verb in ("i", "you", "it", "he", "she", "we", "they", "the"):  # the auxiliary opens a question, or is the verb
        return None
    if verb == "have" and auxiliary in _ENDINGS:
        return {"do": "have", "does": "has", "did": "had"}[auxiliary]
    return next((verb + ending for ending in _ENDINGS.get(auxiliary, ()) if verb + ending in known_words), None)
