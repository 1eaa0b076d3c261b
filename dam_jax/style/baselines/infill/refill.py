"""How the infill system rewrites: choose blanks, let the model fill them, and keep the best result.

First only a sentence's strongest marker is replaced. If it then does not clearly read as the wanted style, it gets a
second round: all its markers, a wider blank, and a gap where one more word, such as a negation, would flip it.

Strengths and margins are on the lexicon's scale. The constants were chosen on Yelp dev.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style import seq2seq
from dam_jax.style.baselines.infill import blanks, ranking
from dam_jax.style.baselines.infill.blanks import Span
from dam_jax.style.baselines.infill.lexicon import Lexicon
from dam_jax.style.baselines.infill.ranking import Candidate, Scored
from dam_jax.style.baselines.infill.state import Model
from dam_jax.style.records import Example, Outcome, Proposal, Proposer

_MIN_STYLE = 0.9  # a sentence whose unwanted strengths have a smaller norm carries no style
_ALREADY_MARGIN = 1.5  # from this margin up, a sentence already has the wanted style
_GOOD_MARGIN = 5.0  # from this margin up, a rewrite needs no second round

# The search prefers tokens of the wanted style, and among them those near the words that were blanked.
_STYLE_BONUS, _NEARNESS_BONUS = 0.7, 5.0
_FULLY_STYLED = 0.25  # a token with this much of the wanted style gets the whole bonus for nearness
_TOKENS_PER_BLANK = 3  # on average, with its sentinel


class _Threshold(NamedTuple):
    """A word is a marker if it has this strength, or this share of its sentence's greatest."""

    strength: float
    share: float

    def markers(self, strengths: np.ndarray) -> list[int]:
        return blanks.strongest(strengths, min(self.share, self.strength / strengths.max()))


_ANY_MARKER = _Threshold(strength=1.1, share=0.3)
_CLEAR_MARKER = _Threshold(strength=2.0, share=0.5)


@dataclasses.dataclass
class _Search:
    """What has been tried for one sentence."""

    example: Example
    tried: set[tuple[Span, ...]] = dataclasses.field(default_factory=set)
    candidates: list[Candidate] = dataclasses.field(default_factory=list)
    finalists: list[Scored] = dataclasses.field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return bool(self.finalists) and max(self.finalists).margin >= _GOOD_MARGIN


class _Round(NamedTuple):
    choose_blanks: Callable[[Model, Lexicon, Example], Iterator[list[Span]]]
    finalists: int  # how many new rewrites of a sentence go on to the reranker


def strongest_marker(model: Model, lexicon: Lexicon, example: Example) -> Iterator[list[Span]]:
    strongest = int(lexicon.unwanted_strengths(example).argmax())
    yield [(strongest, strongest + 1)]


def wider_blanks(model: Model, lexicon: Lexicon, example: Example) -> Iterator[list[Span]]:
    strengths, longest = lexicon.unwanted_strengths(example), model.buckets[-1]
    room = blanks.fill_room(longest)
    yield blanks.spans_over(model, example.words, _ANY_MARKER.markers(strengths), room)
    strongest, *others = _CLEAR_MARKER.markers(strengths)
    if strongest and words.is_lexical(example.words[strongest - 1]):
        yield blanks.spans_over(model, example.words, [strongest, strongest - 1, *others], room)
    gap = _best_gap(lexicon, example)
    if gap and len(blanks.blanked(model, example, [(gap, gap)])) <= longest:
        yield [(gap, gap)]


_ROUNDS = (_Round(strongest_marker, finalists=2), _Round(wider_blanks, finalists=6))


def proposer(model: Model) -> Proposer:
    return functools.partial(_propose, model, Lexicon(model, model.state.markers))


def _propose(model: Model, lexicon: Lexicon, examples: Sequence[Example]) -> list[Outcome]:
    searches = [_Search(example) for example in examples]
    unfinished = [search for search in searches if needs_rewriting(lexicon, search.example)]
    for this_round in _ROUNDS:
        _add_candidates(model, lexicon, unfinished, this_round)
        _add_finalists(model, lexicon, unfinished, this_round)
        unfinished = [search for search in unfinished if not search.is_done]
    return [_outcome(lexicon, search) for search in searches]


def _outcome(lexicon: Lexicon, search: _Search) -> Outcome:
    if search.finalists:
        ranked = sorted(search.finalists, reverse=True)
        return Outcome("rewritten", [Proposal(each.edits, ranking.confidence(each)) for each in ranked])
    if needs_rewriting(lexicon, search.example):
        return Outcome("failed")
    is_already = lexicon.markers.margin(search.example.words, search.example.label) >= _ALREADY_MARGIN
    return Outcome("already" if is_already else "no_style")


def needs_rewriting(lexicon: Lexicon, example: Example) -> bool:
    has_other_style = np.linalg.norm(lexicon.unwanted_strengths(example).clip(0)) > _MIN_STYLE
    return bool(has_other_style and lexicon.markers.margin(example.words, example.label) < _ALREADY_MARGIN)


def _add_candidates(model: Model, lexicon: Lexicon, searches: Sequence[_Search], this_round: _Round) -> None:
    owners, attempts = [], []
    for search in searches:
        untried = set(map(tuple, this_round.choose_blanks(model, lexicon, search.example))) - search.tried
        search.tried |= untried
        owners += [search] * len(untried)
        attempts += [Attempt(search.example, spans) for spans in sorted(untried)]
    for search, candidates in zip(owners, fill(model, lexicon, attempts)):
        search.candidates += candidates


def _add_finalists(model: Model, lexicon: Lexicon, searches: Sequence[_Search], this_round: _Round) -> None:
    owners, finalists = [], []
    for search in searches:
        known_wordings = [finalist.words for finalist in search.finalists]
        ranked = ranking.by_markers(lexicon, search.example, search.candidates)
        best_new = [rewrite for rewrite in ranked if rewrite.words not in known_wordings][: this_round.finalists]
        owners += [search] * len(best_new)
        finalists += best_new
    if model.state.reranker:
        finalists = ranking.reranked(model.state.reranker, finalists, [search.example.label for search in owners])
    for search, finalist in zip(owners, finalists):
        search.finalists.append(finalist)


def _best_gap(lexicon: Lexicon, example: Example) -> int | None:
    """Where an inserted word could raise the wanted style most. At either end, it would only be tacked onto a copy."""
    rival, gains = lexicon.markers.rival(example.words, example.label), {}
    for at, (left, right) in enumerate(itertools.pairwise(example.words), 1):
        if words.is_lexical(left) and words.is_lexical(right) and (insertions := lexicon.words_between(left, right)):
            left_pairs = lexicon.markers.of([f"{left} {word}" for word in insertions])
            right_pairs = lexicon.markers.of([f"{word} {right}" for word in insertions])
            change = left_pairs + (right_pairs - lexicon.markers.of([f"{left} {right}"]))
            gains[at] = (change[:, example.label] - change[:, rival]).max()
    return max(gains, key=gains.__getitem__, default=None)


class Attempt(NamedTuple):
    example: Example
    spans: Sequence[Span]

    @property
    def blanked_words(self) -> list[str]:
        return [word for first, end in self.spans for word in self.example.words[first:end]]


def _logit_bias(lexicon: Lexicon, attempts: Sequence[Attempt]) -> np.ndarray:
    """The bias on each token's logit in the beam search, for each attempt."""
    styles = lexicon.token_styles[[attempt.example.label for attempt in attempts]]
    old_directions = np.stack([lexicon.direction(attempt.blanked_words) for attempt in attempts])
    nearness = old_directions @ lexicon.token_directions.T
    return lexicon.penalties + _STYLE_BONUS * styles + _NEARNESS_BONUS * nearness * (styles / _FULLY_STYLED).clip(0, 1)


def _token_limit(model: seq2seq.Model, blank_count: int) -> int:
    if model.state.backbone.has_subwords:
        return _TOKENS_PER_BLANK * blank_count + 1
    return blanks.fill_room(model.buckets[-1]) + 1  # with byte tokens, one word may need the whole limit


def fill(model: seq2seq.Model, lexicon: Lexicon, attempts: Sequence[Attempt]) -> list[list[Candidate]]:
    sentinels = blanks.sentinels(model.state.backbone)
    requests = [
        seq2seq.Request(blanks.blanked(model, example, spans), sentinels[len(spans)], _token_limit(model, len(spans)))
        for example, spans in attempts
    ]
    decoded = seq2seq.decode(
        model,
        requests,
        length=_token_limit(model, blanks.MAX_BLANKS),
        opening=(sentinels[0],),
        logit_bias=lambda numbers: _logit_bias(lexicon, [attempts[number] for number in numbers]),
        among=lexicon.shortlist,
    )
    candidates: list[list[Candidate]] = [[] for _ in attempts]
    for own, attempt, hypotheses in zip(candidates, attempts, decoded):
        for hypothesis in hypotheses:
            if (texts := blanks.read_fills(model, hypothesis.tokens, len(attempt.spans))) is not None:
                edits = [Edit(first, end, text) for (first, end), text in zip(attempt.spans, texts)]
                own.append(Candidate(edits, hypothesis.log_probability))
    return candidates
