"""Drafts rewrites with no training: take out a negation, then delete the words of the old style or refill them.

Most drafts are poor, and `vetting` throws those away.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Sequence

import numpy as np

from dam_jax import models
from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.models.pretrained import load_helper
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.infill import blanks, markers, refill
from dam_jax.style.systems.infill.blanks import Span
from dam_jax.style.systems.infill.lexicon import Lexicon
from dam_jax.style.systems.infill.markers import Sentence
from dam_jax.style.systems.infill.refill import Attempt
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.made_pairs import leanings, negation
from dam_jax.style.systems.made_pairs.state import Model
from dam_jax.style.systems.made_pairs.style_words import StyleWords

FILLER = "t5-base"
_READING_WEIGHT = 4.0  # of the style words' table, beside the markers, in the filler's steering
_NEGATION_GAIN = 0.5  # in leaning; a negation that gives less is content, and stays
_NEGATION_REACH = 3  # words
_NEARNESS_WEIGHT = 10.0  # of the new words' cosine to the old, beside the filler's log-probability
_FILLS_KEPT = 2
_ABSENCE_LEANING = 0.4  # a style is the absence of others if deleting their words usually gives this much of it
_ABSENCE_SAMPLE = 200
_ARTICLES = ("a", "an")


def drafts(
    model: Model, style_words: StyleWords, examples: Sequence[Example], before: np.ndarray
) -> list[list[list[str]]]:
    """Some rewrites of each example, most promising first. `before` holds their leanings to the wanted labels."""
    bases = _without_styled_negations(model, examples, before)
    marked = {number: Attempt(base, _spans(style_words, base)) for number, base in enumerate(bases)}
    attempts = {number: attempt for number, attempt in marked.items() if attempt.spans}
    absences = _absences(model, list(attempts.values()))
    found = [[base.words] for base in bases]
    for (number, attempt), fills in zip(
        attempts.items(), _filled(model, style_words, list(attempts.values()), absences)
    ):
        deleted = [_deleted(attempt).words] if attempt.example.label in absences else []
        found[number] = [*deleted, *fills]
    for own, example in zip(found, examples):
        own += filter(None, [negation.negated(example.words)])  # last, since "not bad" is a poor way to say "good"
    return [[_with_right_articles(draft) for draft in own] for own in found]


def _deleted(attempt: Attempt) -> Example:
    deletions = [Edit(first, end, "") for first, end in attempt.spans]
    return Example(words.edited(attempt.example.words, deletions), attempt.example.label)


def _absences(model: Model, attempts: Sequence[Attempt]) -> set[int]:
    """The labels that have no words of their own. "Neutral" is one beside "toxic", but "positive" is none."""
    by_label = defaultdict(list)
    for attempt in attempts:
        by_label[attempt.example.label].append(_deleted(attempt))
    return {
        label
        for label, deleted in by_label.items()
        if np.median(leanings.of_sentences(model, deleted[:_ABSENCE_SAMPLE])) >= _ABSENCE_LEANING
    }


def _without_styled_negations(model: Model, examples: Sequence[Example], before: np.ndarray) -> list[Example]:
    bases = list(examples)
    negated = [number for number, each in enumerate(examples) if any(map(negation.is_negation, each.words))]
    affirmed = [Example(negation.affirmed(bases[n].words, model.state.markers.rows), bases[n].label) for n in negated]
    for number, example, after in zip(negated, affirmed, leanings.of_sentences(model, affirmed)):
        if after - before[number] >= _NEGATION_GAIN:
            bases[number] = example
    return bases


def _spans(style_words: StyleWords, example: Example) -> list[Span]:
    """No blanks at all if they would be too many, or if a negation turns one of the words round."""
    positions = style_words.unwanted(example)
    near = [word for at in positions for word in example.words[max(0, at - _NEGATION_REACH) : at]]
    spans = blanks.runs(positions)
    return [] if len(spans) > blanks.MOST or any(map(negation.is_negation, near)) else spans


def _filler(model: Model) -> models.Pretrained:
    name, own = model.system_settings.filler, model.state.backbone
    if name:
        return models.load(name, kinds=seq2seq.KINDS)
    return load_helper(None, FILLER, "t5", "name another with the setting filler") if own.has_subwords else own


def _filled(
    model: Model, style_words: StyleWords, attempts: Sequence[Attempt], absences: Container[int]
) -> list[list[list[str]]]:
    if not attempts:
        return []
    table = style_words.table._replace(weights=_READING_WEIGHT * style_words.table.weights)
    filler = model.with_state(model.state._replace(backbone=_filler(model).on_device()))
    lexicon = Lexicon(filler, markers.agreed([model.state.markers, table]))
    fits = [len(blanks.blanked(filler, *attempt)) <= model.buckets[-1] for attempt in attempts]  # its tokens may differ
    fills = iter(refill.fill(filler, lexicon, list(itertools.compress(attempts, fits))))
    found = [next(fills) if it_fits else [] for it_fits in fits]
    style_words.learn(words.keys(edit.text) for own in found for candidate in own for edit in candidate.edits)

    def is_apt(example: Example, edit: Edit) -> bool:
        old, new = example.words[edit.first : edit.end], words.keys(edit.text)
        if len(new) > len(old) + 1 or not set(model.labels).isdisjoint(new):  # the filler is shown the label's name
            return False
        if example.label in absences:
            return not style_words.unwanted(Example(new, example.label))
        return style_words.has_wanted(new, example.label) and not any(map(negation.is_negation, new))

    def nearness(example: Example, edit: Edit) -> float:
        return lexicon.direction(example.words[edit.first : edit.end]) @ lexicon.direction(words.keys(edit.text))

    filled = []
    for (example, spans), candidates in zip(attempts, found):
        promise: dict[Edit, float] = {}
        for edits, log_probability in candidates:
            for edit in filter(functools.partial(is_apt, example), edits):
                promise.setdefault(edit, log_probability / len(edits) + _NEARNESS_WEIGHT * nearness(example, edit))
        filled.append([words.edited(example.words, edits) for edits in _best_mixtures(spans, promise)])
    return filled


def _best_mixtures(spans: Sequence[Span], promise: dict[Edit, float]) -> list[tuple[Edit, ...]]:
    """Each blank may take its fill from another beam, since a single beam tends to write "rude and rude"."""
    mixtures = itertools.product(*([edit for edit in promise if edit.first == first] for first, _ in spans))
    varied = [edits for edits in mixtures if len({edit.text for edit in edits}) == len(edits)]
    return sorted(varied, key=lambda edits: -sum(promise[edit] for edit in edits))[:_FILLS_KEPT]


def _with_right_articles(sentence: Sentence) -> list[str]:
    return [
        _ARTICLES[following[0] in "aeio" or following[:2] in ("un", "up", "ug")]
        if word in _ARTICLES and words.is_lexical(following) and following[0] != "h"
        else word
        for word, following in zip(sentence, [*sentence[1:], "."])
    ]
