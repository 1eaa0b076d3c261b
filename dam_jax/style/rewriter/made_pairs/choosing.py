"""Chooses among the rewrites that the model wrote, with the classifier's help. The constants were chosen on dev."""

import functools
import math
from collections.abc import Sequence

from scipy import special

from dam_jax.style.records import Example, Outcome, Proposal, Proposer, breaks_off
from dam_jax.style.rewriter import writing
from dam_jax.style.rewriter.made_pairs import before_teachers, leanings
from dam_jax.style.rewriter.made_pairs.state import Model
from dam_jax.style.rewriter.writing import Draft

_UNLIKELY = 6.0  # nats below the likeliest draft; the classifier does not read one that is further down
_LEAST_GAIN = 0.4  # in leaning; a text that gains less is only reworded
# The chance that a rewrite has the wanted style is one half at this leaning, and rises this steeply.
_DOUBTFUL_LEANING, _STEEPNESS = 0.1, 4.0
_STYLE_WEIGHT = 2.0  # of the logarithm of that chance, beside the model's log-probability of the text
_WHOLE_LEANING = 1.5  # up to here a leaning counts as it is too, since a sentence that is half turned leans less
_CHANGE_COST, _REPEAT_COST = 0.6, 1.5  # for each word that is lost, and for each new one that is then there twice
_SHORTEST_REPEAT = 4  # letters
# A sentence's own leaning says whether it needs a rewrite. The further it leans the other way, the more nats the model
# may prefer its copy by, and still be overruled.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE, _NATS_PER_LEANING = -0.35, 0.6, 8.0


def proposer(model: Model) -> Proposer:
    if model.system_settings.teacher is None:
        return before_teachers.proposer(model)
    return functools.partial(_propose, model, writing.Writer(model))


def _propose(model: Model, writer: writing.Writer, examples: Sequence[Example]) -> list[Outcome]:
    drafts = [worth_reading(example, own) for example, own in zip(examples, writer.drafts(examples))]
    texts = [
        Example(text, example.label)
        for example, own in zip(examples, drafts)
        for text in (example.words, *(draft.words for draft in own if draft.edits))
    ]
    leaning, outcomes = iter(leanings.of_sentences(model, texts).tolist()), []
    for example, own in zip(examples, drafts):
        before = next(leaning)
        found = outcome(before, own, [next(leaning) if draft.edits else before for draft in own])
        outcomes.append(found if writing.has_words(example) else Outcome("no_style"))
    return outcomes


def worth_reading(example: Example, drafts: Sequence[Draft]) -> list[Draft]:
    """Neither the model's probability nor the classifier minds a text that breaks off early, so its length must."""
    whole = [draft for draft in drafts if not breaks_off(example.words, draft.words)]
    return [draft for draft in whole if draft.log_probability >= whole[0].log_probability - _UNLIKELY]


def outcome(before: float, drafts: Sequence[Draft], leaning: Sequence[float]) -> Outcome:
    """`drafts` are in the model's order. Each has its `leaning` to the wanted label, as the source has `before`."""
    if before >= _HAS_WANTED_STYLE:
        return Outcome("already")
    turned = [(draft, own) for draft, own in zip(drafts, leaning) if own >= before + _LEAST_GAIN]
    has_other_style = before <= _HAS_OTHER_STYLE
    of_copy = max((draft.log_probability for draft in drafts if not draft.edits), default=-math.inf)
    if not turned or of_copy - turned[0][0].log_probability > -_NATS_PER_LEANING * before * has_other_style:
        return Outcome("failed" if has_other_style else "no_style")
    ranked = sorted(turned, key=lambda each: -_rank(*each))
    return Outcome(
        "rewritten", [Proposal(each.edits, math.exp(_log_style(own) + each.per_token)) for each, own in ranked]
    )


def _log_style(leaning: float) -> float:
    return float(special.log_expit(_STEEPNESS * (leaning - _DOUBTFUL_LEANING)))


def _rank(draft: Draft, leaning: float) -> float:
    new_words = {word for edit in draft.edits for word in edit.text.split() if len(word) >= _SHORTEST_REPEAT}
    repeats = sum(draft.words.count(word) > 1 for word in new_words)
    costs = _CHANGE_COST * sum(edit.end - edit.first for edit in draft.edits) + _REPEAT_COST * repeats
    return draft.log_probability + _STYLE_WEIGHT * _log_style(leaning) + min(leaning, _WHOLE_LEANING) - costs
