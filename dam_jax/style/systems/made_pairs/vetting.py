"""Keeps a draft only if its style, its content and its English all pass. The bars were chosen by reading drafts."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax import models
from dam_jax.data.text import words
from dam_jax.models import reading
from dam_jax.models.pretrained import load_helper
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.infill import reranker
from dam_jax.style.systems.infill.markers import Sentence
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.made_pairs import leanings, negation
from dam_jax.style.systems.made_pairs.state import Model
from dam_jax.style.systems.made_pairs.style_words import StyleWords

PROOFREADER = "openai-community/gpt2"  # not the language model that judges rewrites
_LEAST_LEANING = 0.5
_LEAST_LEANING_AFFIRMED = 0.25  # "was warm" is a mild thing to say, yet it is the opposite of "wasn't warm"
_MOST_CONTENT_LOST = 1  # words that have no style
# In nats, beside the source's surprise. Any new word is allowed some, since the rest of the sentence was written for
# the old one. A deletion must save some, since a shorter text is less surprising even when it is broken.
_SURPRISE_ALLOWED, _SURPRISE_OF_A_NEW_WORD, _SURPRISE_OF_A_LOST_WORD = 1.0, 9.0, 4.0


class Passed(NamedTuple):
    words: list[str]
    leaning: float


def best_drafts(
    model: Model, style_words: StyleWords, examples: Sequence[Example], drafts: Sequence[Sequence[list[str]]]
) -> list[Passed | None]:
    """For each example, the first of its drafts to pass. The dear checks see only what has passed the cheap ones."""
    style_words.learn(draft for own in drafts for draft in own)
    waiting = [
        [draft for draft in own if _keeps_content(style_words, example, draft)]
        for example, own in zip(examples, drafts)
    ]
    proofreader = _proofreader(model)
    source_surprise: dict[int, float] = {}
    best: list[Passed | None] = [None] * len(examples)
    while tried := {number: own.pop(0) for number, own in enumerate(waiting) if own and not best[number]}:
        after = leanings.of_sentences(model, [Example(draft, examples[n].label) for n, draft in tried.items()])
        styled = {
            number: Passed(draft, float(leaning))
            for (number, draft), leaning in zip(tried.items(), after)
            if leaning >= _least_leaning(examples[number].words, draft)
        }
        unread = [number for number in styled if number not in source_surprise]
        source_surprise |= zip(unread, _surprise(model, proofreader, [examples[number].words for number in unread]))
        for number, surprise in zip(styled, _surprise(model, proofreader, [each.words for each in styled.values()])):
            allowed = source_surprise[number] + _allowed_surprise(examples[number].words, styled[number].words)
            if proofreader is None or surprise <= allowed:
                best[number] = styled[number]
    return best


def _least_leaning(source: Sentence, draft: Sentence) -> float:
    is_affirmed = any(map(negation.is_negation, source)) and not any(map(negation.is_negation, draft))
    return _LEAST_LEANING_AFFIRMED if is_affirmed else _LEAST_LEANING


def _lost_and_added(source: Sentence, draft: Sentence) -> tuple[list[str], list[str]]:
    changes = [each for each in difflib.SequenceMatcher(None, source, draft, False).get_opcodes() if each[0] != "equal"]
    lost = [word for _, first, end, _, _ in changes for word in source[first:end]]
    return lost, [word for _, _, _, first, end in changes for word in draft[first:end]]


def _keeps_content(style_words: StyleWords, example: Example, draft: Sentence) -> bool:
    """It also refuses a draft that repeats itself, or in which a word of the old style stands with no new negation."""
    source = example.words
    lost, added = _lost_and_added(source, draft)
    negates = any(map(negation.is_negation, added)) and not any(map(negation.is_negation, source))
    if not (lost or negates) or not all(map(words.is_lexical, lost + added)) or not any(map(words.is_lexical, draft)):
        return False
    if style_words.unwanted(Example(list(draft), example.label)) and not negates:
        return False
    affirmed = negation.affirmed(source, known_words=draft)
    may_go = {source[at] for at in style_words.unwanted(example)} | set(source).difference(affirmed) | {"a", "an"}
    may_go |= negation.LOST_IN_NEGATING if negates else set()
    content_lost = [word for word in lost if word not in may_go]
    repeats = any(draft.count(word) > 1 for word in added if style_words.has_wanted([word], example.label))
    return len(content_lost) <= _MOST_CONTENT_LOST and len(added) <= len(lost) + 1 and not repeats


def _proofreader(model: Model) -> models.Pretrained | None:
    name = model.system_settings.proofreader
    if name == reranker.NONE or not (name or model.state.backbone.has_subwords):
        return None
    return load_helper(name, PROOFREADER, "gpt2", 'to do without a proofreader, set proofreader = "none"').on_device()


def _surprise(model: Model, proofreader: models.Pretrained | None, sentences: Sequence[Sentence]) -> np.ndarray:
    if proofreader is None or not sentences:
        return np.zeros(len(sentences))
    return reading.surprise(proofreader, list(map(_as_printed, sentences)), seq2seq.operand_dtype(model))[0]


def _allowed_surprise(source: Sentence, draft: Sentence) -> float:
    """The model expects a negation wherever one was, so taking it out is allowed as much as a new word."""
    lost, added = _lost_and_added(source, draft)
    new_words = min(len(added), len(lost)) or any(map(negation.is_negation, lost + added))
    return _SURPRISE_ALLOWED + _SURPRISE_OF_A_NEW_WORD * new_words - _SURPRISE_OF_A_LOST_WORD * len(lost)


def _as_printed(sentence: Sentence) -> str:
    """With a full stop, so that a sentence which breaks off is noticed."""
    text = re.sub(r" ([.,!?;:)])", r"\1", re.sub(r"\bi\b", "I", " ".join(sentence)))
    return text[0].upper() + text[1:] + "." * text[-1].isalnum()
