"""Learns from a run's text what capitals mean in it, since that differs between languages and styles."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from dam_jax.data.disk import stored
from dam_jax.data.text import words

_FILE = "casing.json"
_MAX_TEXTS = 5000
_MIN_TEXTS = 16  # that a label needs before its use of capitals is estimated
_STYLE_GAP = 0.3  # capitals are style if the labels' shares of lower-case or of all-caps texts differ by more
_MAX_NAMES = 0.15  # if more words inside sentences are capitalised, capitals mark nouns, as in German
_MIN_CASED = 0.02  # a corpus in which a smaller share of texts has a capital was lower-cased
_ONE_CAPITAL = re.compile(r"\w(?:['’]\w+)?")


class Casing(NamedTuple):
    is_style: bool = False  # whether the labels differ in their capitals
    marks_names: bool = True  # whether a capital inside a sentence suggests a name

    def normalised(self, spelling: str, opens_a_sentence: bool) -> str:
        """The word as the model reads it. Unless capitals are style, "AWFUL" becomes "awful"."""
        if self.is_style or is_one_capital(spelling) or not (self.marks_names or spelling.isupper()):
            return spelling
        return spelling[0] + spelling[1:].lower() if opens_a_sentence else spelling.lower()


def is_one_capital(spelling: str) -> bool:
    """Whether this is a word such as "I" or "I'm". Its capital suggests neither a name nor emphasis."""
    return bool(_ONE_CAPITAL.fullmatch(spelling)) and spelling[1:] == spelling[1:].lower()


def learned(labelled: Sequence[tuple[str, int]], before: Casing) -> Casing:
    """Estimates the casing from labelled texts. New texts cannot undo what was found `before`."""
    features_by_label, inner = defaultdict(list), []
    for number in np.random.default_rng(0).permutation(len(labelled))[:_MAX_TEXTS]:
        text, label = labelled[number]
        line = words.split(text, cased=True)
        has_all_caps_word = any(each.key.isupper() and len(each.key) > 1 for each in line)
        features_by_label[label].append((text.islower(), has_all_caps_word))
        later = (line[at].key for sentence in words.sentences(text, line) for at in sentence[1:])
        inner += [word.istitle() for word in later if words.is_lexical(word) and not is_one_capital(word)]
    shares = [np.mean(own, 0) for own in features_by_label.values() if len(own) >= _MIN_TEXTS]
    if len(shares) < 2:
        return before
    is_style, has_many = np.ptp(shares, axis=0).max() > _STYLE_GAP, sum(inner) > _MAX_NAMES * len(inner)
    return Casing(before.is_style or bool(is_style), before.marks_names and not has_many)


def is_lost(sentences: Iterable[Sequence[str]]) -> bool:
    """Whether a corpus has been lower-cased."""
    has_capital = [any(word != word.lower() for word in sentence) for sentence in sentences]
    return sum(has_capital) <= _MIN_CASED * len(has_capital)


def with_initial_capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def save(casing: Casing | None, run: epath.Path) -> None:
    if casing:
        (run / _FILE).write_text(json.dumps(casing._asdict()))


def load(run: epath.Path) -> Casing | None:
    """None for a model that reads lower case."""
    return stored.validated(run / _FILE, Casing) if (run / _FILE).exists() else None
