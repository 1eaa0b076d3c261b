"""Checks that a rewrite keeps its source's facts: names, and numbers with their order, signs, units and currencies.

`masking` hides the words that are certainly names. A capital at the start of a sentence or in a title could be any
word's, so the model sees that word, and its rewrite is checked here. The words for numbers and units are English.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import regex

from dam_jax.data.text import words

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve"
_TEENS = "thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = (
    {word: str(value) for value, word in enumerate([*_SMALL.split(), *_TEENS.split()])}
    | {word: f"{tens}0" for tens, word in enumerate(_TENS.split(), 2)}
    | {word: word for word in ("hundred", "thousand", "million", "billion", "dozen", "twice")}
)
_UNITS = """percent degree dollar buck cent euro pound penny pence yen rupee usd eur gbp am pm a.m p.m
    second sec minute min hour hr day night week month year yr star k m bn
    mm cm km meter metre kilometer kilometre inch inches foot feet ft yard mile mph
    mg g kg gram kilo kilogram oz ounce lb ton ml l liter litre pint gallon kb mb gb tb hz ghz v volt w watt"""
_UNIT_NAMES = {"percent": "%", "buck": "dollar", "sec": "second", "min": "minute", "hr": "hour", "yr": "year"}
_QUANTITY = regex.compile(
    rf"""(?P<sign>(?<![\w)-])[-+−±])?(?P<currency>\p{{Sc}}\ ?[-−]?)?
        (?<![\p{{L}}\d])(?P<number>[¼-¾⅐-⅞]|\d++(?:[.,:/]\d++)*+|(?:{"|".join(_NUMBER_WORDS)})\b)
        (?:[ -]?(?P<unit>\p{{Sc}}|%|°\ ?[cf]\b|°|\L<units>s?\b)|(?P<suffix>\p{{L}}+))?""",
    regex.VERBOSE,
    units=_UNITS.split(),
)
_CODE = regex.compile(r"\b\p{L}++\d\w*")  # a model's name such as A380, or a spelling such as gr8
# Endings that few names have, and a stretched letter.
_NO_NAME = re.compile(r".{3,}(?:ous|ful|less|[ai]ble|ive|ing|ish|est|ic|[^l]ly|[au]lly|ed)|.*(.)\1\1.*|.*'.*")


class _Quantity(NamedTuple):
    sign: str
    currency: str
    number: str
    unit: str


class Facts(NamedTuple):
    quantities: list[_Quantity]
    codes: Counter[str]  # these and the words below are in lower case
    capitalised_codes: set[str]
    words: set[str]
    capitalised_words: set[str]


def of(text: str) -> Facts:
    cased = words.keys(text, cased=True)
    return Facts(
        quantities=_quantities(text),
        codes=Counter(_CODE.findall(text.lower())),
        capitalised_codes={code.lower() for code in _CODE.findall(text) if code != code.lower()},
        words={key.removesuffix("'s") for key in words.keys(text)},
        capitalised_words={key.lower().removesuffix("'s") for key in cased if key[0].isupper()},
    )


def are_kept(source: Facts, rewrite: Facts, is_common: Callable[[str], bool] | None) -> bool:
    """`is_common` tells whether a lower-case word is an ordinary word and no name. With None, names are not checked."""
    keeps_codes = rewrite.codes <= source.codes and source.capitalised_codes <= rewrite.codes.keys()
    if source.quantities != rewrite.quantities or not keeps_codes:
        return False
    lost_or_added = (source.capitalised_words - rewrite.words) | (rewrite.capitalised_words - source.words)
    return is_common is None or not any(_is_a_name(word, is_common) for word in lost_or_added)


def _quantities(text: str) -> list[_Quantity]:
    found = []
    for each in _QUANTITY.finditer(text.lower()):
        sign, currency, number, unit, suffix = (own.replace(" ", "") for own in each.groups(""))
        if number in ("one", "zero") and not (currency or unit):  # as in "no one", or "zero taste"
            continue
        unit = unit.removesuffix("s").replace(".", "") or suffix
        found.append(_Quantity(sign, currency, _NUMBER_WORDS.get(number, number), _UNIT_NAMES.get(unit, unit)))
    return found


def _is_a_name(word: str, is_common: Callable[[str], bool]) -> bool:
    is_word = len(word) > 1 and words.is_lexical(word)
    return is_word and not (_NO_NAME.fullmatch(word) or all(map(is_common, word.split("-"))))
