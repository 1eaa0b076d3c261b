"""Chooses among the rewrites that the model wrote, with the classifier's help. The constants were chosen on dev."""

import functools
import itertools
import math
from collections.abc import Sequence

from scipy import special

from dam_jax.style.systems.interface import Example, Outcome, Proposal, Proposer, breaks_off
from dam_jax.style.systems.made_pairs import before_teachers, leanings
from dam_jax.style.systems.made_pairs.state import Model
from dam_jax.style.systems.pairs import writing
from dam_jax.style.systems.pairs.writing import Draft

MIN_SCORE = 0.1
_UNLIKELY = 6.0  # nats below the likeliest draft; the classifier does not read one that is further down
# The chance that a rewrite has the wanted style is one half at this leaning, and rises this steeply.
_DOUBTFUL_LEANING, _STEEPNESS = 0.2, 4.0
_STYLE_WEIGHT = 1.5  # of the logarithm of that chance, beside the model's log-probability of the text
_WHOLE_LEANING = 1.5  # up to here a leaning counts as it is too, since a sentence that is half turned leans less
# Where the model prefers to copy, the sentence's own leaning says why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = -0.45, 0.5


def proposer(model: Model) -> Proposer:
    if model.system_settings.teacher is None:
        return before_teachers.proposer(model)
    return functools.partial(_propose, model, writing.Writer(model))


def _propose(model: Model, writer: writing.Writer, examples: Sequence[Example]) -> list[Outcome]:
    drafts = [worth_reading(example, own) for example, own in zip(examples, writer.drafts(examples))]
    texts = [Example(draft.words, example.label) for example, own in zip(examples, drafts) for draft in own]
    leaning = iter(leanings.of_sentences(model, texts))
    outcomes = [outcome(own, list(itertools.islice(leaning, len(own)))) for own in drafts]
    return [found if writing.has_words(each) else Outcome("no_style") for each, found in zip(examples, outcomes)]


def worth_reading(example: Example, drafts: Sequence[Draft]) -> list[Draft]:
    """Neither the model's probability nor the classifier minds a text that breaks off early, so its length must."""
    whole = [draft for draft in drafts if not breaks_off(example.words, draft.words)]
    return [draft for draft in whole if draft.log_probability >= whole[0].log_probability - _UNLIKELY]


def outcome(drafts: Sequence[Draft], leaning: Sequence[float]) -> Outcome:
    """`drafts` are in the model's order, and each has its `leaning` to the wanted label."""
    rewrites = [(draft, own) for draft, own in zip(drafts, leaning) if draft.edits]
    if drafts and not drafts[0].edits and leaning[0] > _HAS_OTHER_STYLE:
        return Outcome("already" if leaning[0] >= _HAS_WANTED_STYLE else "no_style")
    ranked = sorted(rewrites, key=lambda each: -_rank(*each))
    proposals = [Proposal(draft.edits, math.exp(_log_style(own) + draft.per_token)) for draft, own in ranked]
    return Outcome("rewritten" if proposals else "failed", proposals)


def _log_style(leaning: float) -> float:
    return float(special.log_expit(_STEEPNESS * (leaning - _DOUBTFUL_LEANING)))


def _rank(draft: Draft, leaning: float) -> float:
    return draft.log_probability + _STYLE_WEIGHT * _log_style(leaning) + min(leaning, _WHOLE_LEANING)
