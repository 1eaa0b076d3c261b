"""Chooses among the texts that the model wrote, with the markers' help."""

import math
from collections import Counter
from collections.abc import Sequence

from dam_jax.data.text import words
from dam_jax.style.records import Example, Outcome, Proposal, Proposer, breaks_off
from dam_jax.style.rewriter import writing
from dam_jax.style.rewriter.given_pairs.state import Model

MIN_SCORE = 0.1
_MORE_WORDS_LOST = 2  # than in the training pairs
_STYLE_WEIGHT = 2.0  # of the markers' log-probability of the wanted label, beside the model's of the text
# Where the model prefers to copy, the markers' probability of the wanted label says why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = 0.1, 0.7


def proposer(model: Model) -> Proposer:
    writer = writing.Writer(model)
    return lambda examples: [_outcome(model, each, own) for each, own in zip(examples, writer.drafts(examples))]


def words_lost(source: Sequence[str], rewrite: Sequence[str]) -> int:
    return (Counter(filter(words.is_lexical, words.lowered(source))) - Counter(words.lowered(rewrite))).total()


def _is_whole(model: Model, source: Sequence[str], draft: Sequence[str]) -> bool:
    """On text unlike its pairs, a model drops what it cannot place, and is no less sure of the result."""
    if (usual := model.state.seen.words_lost) is None:
        return not breaks_off(source, draft)
    return words_lost(source, draft) <= usual + _MORE_WORDS_LOST


def _outcome(model: Model, example: Example, drafts: Sequence[writing.Draft]) -> Outcome:
    if not writing.has_words(example):
        return Outcome("no_style")
    whole = [draft for draft in drafts if _is_whole(model, example.words, draft.words)]
    style_of = model.state.markers.log_probabilities
    styled = [(draft, style_of(words.lowered(draft.words))[example.label]) for draft in whole]
    ranked = sorted(styled, key=lambda each: -each[0].log_probability - _STYLE_WEIGHT * each[1])
    if ranked and not ranked[0][0].edits and (chance := math.exp(ranked[0][1])) > _HAS_OTHER_STYLE:
        return Outcome("already" if chance >= _HAS_WANTED_STYLE else "no_style")
    proposals = [Proposal(draft.edits, math.exp(style + draft.per_token)) for draft, style in ranked if draft.edits]
    return Outcome("rewritten" if proposals else "failed", proposals)
