"""One round of making pairs: choose sentences, draft their rewrites, vet those, and turn them into lessons."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.text import words
from dam_jax.style.systems import interface
from dam_jax.style.systems.interface import Example, PairOrder
from dam_jax.style.systems.made_pairs import drafting, leanings, lessons, negation, vetting
from dam_jax.style.systems.made_pairs.lessons import Vetted
from dam_jax.style.systems.made_pairs.state import Model
from dam_jax.style.systems.made_pairs.style_words import StyleWords
from dam_jax.style.systems.pairs import writing

_READ_PER_DRAFT = 3  # sentences are looked through for each that is drafted
_PLAIN_PER_DRAFT = 0.5  # and this many are read by the classifier, to find those with no style
_LEAST_STYLE = 0.55  # the leaning to its own label that a sentence needs to be drafted
_MOST_PLAIN = 0.55  # and the most, either way, that one with no style may have
_SHORT = 14  # words; sentences up to this length are equally welcome
_CONTRASTS = frozenset(("but", "although", "though", "however", "yet"))  # `lessons` makes such sentences itself


class _Sentence(NamedTuple):
    domain: int
    own_label: int
    request: Example  # its words, and the label to rewrite it into


def make_pairs(
    model: Model, orders: Sequence[PairOrder], is_trained: bool, rng: np.random.Generator
) -> list[list[Example]]:
    """The filler drafts for a domain that has no pairs yet, and a trained model for sentences that still lack one."""
    settings = model.system_settings
    share = math.ceil(settings.drafts / len(orders))
    own_share = settings.own_drafts // len(orders)
    unpaired = [
        _unpaired(model, order, domain, own_share if order.pairs else _READ_PER_DRAFT * share + own_share, rng)
        for domain, order in enumerate(orders)
    ]
    style_words = StyleWords(model, [each.request.words for own in unpaired for each in own])
    new = [own for own, order in zip(unpaired, orders) if not order.pairs]

    def may_be_drafted(each: _Sentence) -> bool:
        return _has_markers(style_words, each.request) and _CONTRASTS.isdisjoint(each.request.words)

    to_draft = [each for own in new for each in list(filter(may_be_drafted, own))[:share]]
    styled, before = _with_style(model, to_draft)
    drafts = drafting.drafts(model, style_words, [each.request for each in styled], before)
    vetted = _vetted(model, style_words, styled, drafts)

    if is_trained:
        done = {tuple(each.words) for _, each in vetted}
        left = [[each for each in own if tuple(each.request.words) not in done] for own in unpaired]
        styled, _ = _with_style(model, [each for own in left for each in own[:own_share]])
        written = writing.Writer(model, model.state.markers).drafts([each.request for each in styled])
        vetted += _vetted(model, style_words, styled, [[draft.words for draft in own] for own in written])

    plain = _plain(model, style_words, new, int(_PLAIN_PER_DRAFT * share))
    return [
        lessons.from_pairs(
            [pair for number, pair in vetted if number == domain],
            [each.request.words for each in plain if each.domain == domain],
            model.state.markers.rows,
            rng,
        )
        for domain in range(len(orders))
    ]


def _unpaired(model: Model, order: PairOrder, domain: int, most: int, rng: np.random.Generator) -> list[_Sentence]:
    """In random order, with the labels taking turns. Short sentences come first: they are drafted best, and soonest."""
    paired = {tuple(pair.words) for pair in order.pairs}
    shuffled = [order.sentences[number] for number in rng.permutation(len(order.sentences))]
    usable = [each for each in shuffled if tuple(each.words) not in paired and any(map(words.is_lexical, each.words))]
    ordered = sorted(usable, key=lambda each: max(len(each.words), _SHORT))
    labels = np.array([each.label for each in ordered], np.int32)
    turns = np.cumsum(np.eye(len(model.labels))[labels], 0)[np.arange(len(labels)), labels]
    wanted = interface.other_labels(labels, len(model.labels), rng)
    return [
        _Sentence(domain, ordered[number].label, Example(ordered[number].words, int(wanted[number])))
        for number in np.argsort(turns, kind="stable")[:most]
    ]


def _has_markers(style_words: StyleWords, request: Example) -> bool:
    has_negation = any(map(negation.is_negation, request.words))
    return bool(has_negation or style_words.unwanted(request) or negation.negated(request.words))


def _with_style(model: Model, sentences: Sequence[_Sentence]) -> tuple[list[_Sentence], np.ndarray]:
    """Those that clearly lack the wanted style, and their leanings to it."""
    before = leanings.of_sentences(model, [each.request for each in sentences])
    numbers = np.flatnonzero(before <= -_LEAST_STYLE)
    return [sentences[number] for number in numbers.tolist()], before[numbers]


def _vetted(
    model: Model, style_words: StyleWords, sentences: Sequence[_Sentence], drafts: Sequence[Sequence[list[str]]]
) -> list[tuple[int, Vetted]]:
    """Each with its domain's number."""
    best = vetting.best_drafts(model, style_words, [each.request for each in sentences], drafts) if sentences else []
    return [
        (domain, Vetted(request.words, own_label, passed.words, request.label, passed.leaning))
        for (domain, own_label, request), passed in zip(sentences, best)
        if passed
    ]


def _plain(model: Model, style_words: StyleWords, domains: Sequence[Sequence[_Sentence]], most: int) -> list[_Sentence]:
    """Sentences with no word of any style, and little leaning. A corpus labels many such, after their documents."""

    def has_no_markers(each: _Sentence) -> bool:
        requests = (each.request, each.request._replace(label=each.own_label))
        has_negation = any(map(negation.is_negation, each.request.words))
        return not (has_negation or any(style_words.unwanted(request) for request in requests))

    unmarked = [each for own in domains for each in list(filter(has_no_markers, own))[:most]]
    leaning = leanings.of_sentences(model, [each.request for each in unmarked])
    return [each for each, own in zip(unmarked, leaning) if abs(own) <= _MOST_PLAIN]
