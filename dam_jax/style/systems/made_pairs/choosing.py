"""Chooses among the rewrites that the model wrote, with the classifier's help. The constants were chosen on dev."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from dam_jax.style.systems.interface import Example, Outcome, Proposal, Proposer
from dam_jax.style.systems.made_pairs import leanings
from dam_jax.style.systems.made_pairs.state import Model
from dam_jax.style.systems.pairs import writing

MIN_SCORE = 0.1
# The chance that a rewrite has the wanted style is one half at this leaning, and rises this steeply.
_DOUBTFUL_LEANING, _STEEPNESS = 0.3, 4.0
_STYLE_WEIGHT = 1.5  # of the logarithm of that chance, beside the model's log-probability of the text
# Where the model prefers to copy, the sentence's own leaning says why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = -0.8, 0.6


def proposer(model: Model) -> Proposer:
    return functools.partial(_propose, model, writing.Writer(model, model.state.markers))


def _propose(model: Model, writer: writing.Writer, examples: Sequence[Example]) -> list[Outcome]:
    drafts = writer.drafts(examples)
    texts = [Example(draft.words, example.label) for example, own in zip(examples, drafts) for draft in own]
    leaning = iter(leanings.of_sentences(model, texts))
    return [
        outcome(own, np.fromiter(itertools.islice(leaning, len(own)), float))
        if writing.has_words(example)
        else Outcome("no_style")
        for example, own in zip(examples, drafts)
    ]


def outcome(drafts: Sequence[writing.Draft], leaning: np.ndarray) -> Outcome:
    """`drafts` are in the model's order, and each has its `leaning` to the wanted label."""
    if drafts and not drafts[0].edits and leaning[0] > _HAS_OTHER_STYLE:
        return Outcome("already" if leaning[0] >= _HAS_WANTED_STYLE else "no_style")
    log_styles = special.log_expit(_STEEPNESS * (leaning - _DOUBTFUL_LEANING))
    ranked = sorted(zip(drafts, log_styles), key=lambda each: -each[0].log_probability - _STYLE_WEIGHT * each[1])
    proposals = [
        Proposal(draft.edits, math.exp(log_style + draft.per_token)) for draft, log_style in ranked if draft.edits
    ]
    return Outcome("rewritten" if proposals else "failed", proposals)
