"""How the default system rewrites: choose blanks, let the model fill them, and keep the best result.

First only a sentence's strongest marker is replaced. If it then does not clearly read as the wanted style, it gets a
second round: all its markers, a wider blank, and a gap where one more word, such as a negation, would turn it.

Strengths and margins are on the lexicon's scale. The constants were chosen on Yelp dev.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dam_jax.data import words
from dam_jax.data.words import Edit
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import blanks, ranking, seq2seq
from dam_jax.style.systems.blanks import Span
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.lexicon import Lexicon
from dam_jax.style.systems.ranking import Candidate

_STYLED = 0.9  # the least norm of a sentence's unwanted strengths; below it, the sentence carries no style
_ALREADY = 1.5  # the margin at which a sentence has the wanted style as it is
# A marker is this strong, or this strong relative to its sentence's strongest.
_EVERY_MARKER, _CLEAR_MARKER = (1.1, 0.3), (2.0, 0.5)
_GOOD = 5.0  # a rewrite with this margin needs no second round

# The search prefers tokens of the wanted style, and among them those near the words that were blanked.
_STEERING, _NEARNESS = 0.7, 5.0
_TOKENS_PER_BLANK = 3  # on average, with its sentinel

Attempt = tuple[Example, Sequence[Span]]


def rewriter(model: StyleModel) -> Callable[[Sequence[Example]], list[list[Edit]]]:
    return functools.partial(_rewrite, model, Lexicon(model))


def _rewrite(model: StyleModel, lexicon: Lexicon, examples: Sequence[Example]) -> list[list[Edit]]:
    pending = [i for i, example in enumerate(examples) if _needs_rewriting(lexicon, example)]
    found: dict[int, list[Candidate]] = {i: [] for i in pending}
    ranked: dict[int, list[ranking.Scored]] = {i: [] for i in pending}
    tried: set[tuple[int, tuple[Span, ...]]] = set()
    for choices, shortlist in ((_first_choices, 2), (_further_choices, 6)):
        new = sorted({(i, tuple(spans)) for i in pending for spans in choices(model, lexicon, examples[i])} - tried)
        tried.update(new)
        for (i, _), candidates in zip(new, _fill(model, lexicon, [(examples[i], spans) for i, spans in new])):
            found[i] += candidates
        owners, best = [], []
        for i in pending:
            known = [each.words for each in ranked[i]]
            fresh = [each for each in ranking.by_markers(lexicon, examples[i], found[i]) if each.words not in known]
            owners += [i] * len(fresh[:shortlist])
            best += fresh[:shortlist]
        if model.reranker:
            best = ranking.reranked(model.reranker, best, [examples[i].label for i in owners])
        for i, scored in zip(owners, best):
            ranked[i].append(scored)
        pending = [i for i in pending if not ranked[i] or max(ranked[i]).margin < _GOOD]
    return [max(ranked[i]).edits if ranked.get(i) else [] for i in range(len(examples))]


def _needs_rewriting(lexicon: Lexicon, example: Example) -> bool:
    styled = np.linalg.norm(lexicon.unwanted(example).clip(0)) > _STYLED
    return bool(styled and lexicon.markers.margin(*example) < _ALREADY)


def _first_choices(model: StyleModel, lexicon: Lexicon, example: Example) -> Iterator[list[Span]]:
    strongest = int(lexicon.unwanted(example).argmax())
    yield [(strongest, strongest + 1)]


def _further_choices(model: StyleModel, lexicon: Lexicon, example: Example) -> Iterator[list[Span]]:
    strengths, room = lexicon.unwanted(example), blanks.room(model.buckets[-1])
    every, (strongest, *others) = (
        blanks.strongest(strengths, min(share, least / strengths.max()))
        for least, share in (_EVERY_MARKER, _CLEAR_MARKER)
    )
    yield blanks.over(model, example.words, every, room)
    if strongest and words.is_lexical(example.words[strongest - 1]):
        yield blanks.over(model, example.words, [strongest, strongest - 1, *others], room)
    at = _best_gap(lexicon, example)
    if at and len(blanks.blanked(model, *example, [(at, at)])) <= model.buckets[-1]:
        yield [(at, at)]


def _best_gap(lexicon: Lexicon, example: Example) -> int | None:
    """Only between two words: at either end, a fill would be a phrase tacked onto a copy."""
    rival, gains = lexicon.markers.rival(*example), {}
    for at, (a, b) in enumerate(itertools.pairwise(example.words), 1):
        if words.is_lexical(a) and words.is_lexical(b) and (bridges := lexicon.between(a, b)):
            made = lexicon.markers.of([f"{a} {word}" for word in bridges])
            made += lexicon.markers.of([f"{word} {b}" for word in bridges]) - lexicon.markers.of([f"{a} {b}"])
            gains[at] = (made[:, example.label] - made[:, rival]).max()
    return max(gains, key=gains.__getitem__, default=None)


def _fill(model: StyleModel, lexicon: Lexicon, attempts: Sequence[Attempt]) -> list[list[Candidate]]:
    def steering(rows: Sequence[int]) -> np.ndarray:
        chosen = [attempts[row] for row in rows]
        old = [[key for first, end in spans for key in example.words[first:end]] for example, spans in chosen]
        leaning = lexicon.leanings[[example.label for example, _ in chosen]]
        near = np.stack([lexicon.direction(keys) for keys in old]) @ lexicon.directions.T
        return lexicon.barred + _STEERING * leaning + _NEARNESS * near * (4 * leaning).clip(0, 1)

    def limit(count: int) -> int:
        # Where tokens are bytes, one word may take all the room there is.
        return _TOKENS_PER_BLANK * count + 1 if model.has_subwords else blanks.room(model.buckets[-1]) + 1

    marks = blanks.sentinels(model)
    requests = [
        seq2seq.Request(blanks.blanked(model, *example, spans), marks[len(spans)], limit(len(spans)))
        for example, spans in attempts
    ]
    decoded = seq2seq.decode(model, requests, limit(blanks.MOST), (marks[0],), steering, lexicon.shortlist)
    return [
        [
            Candidate([Edit(*span, text) for span, text in zip(spans, texts)], log_probability)
            for tokens, log_probability in beams
            if (texts := blanks.read_fills(model, tokens, len(spans))) is not None
        ]
        for (_, spans), beams in zip(attempts, decoded)
    ]
