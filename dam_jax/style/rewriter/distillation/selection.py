"""Chooses among the rewrites that the model wrote, with the classifier's help. The constants were chosen on dev.

A sentence that seems to need a rewrite, and has no clear one after the first beam search, gets a second and wider
search that avoids its words of style.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy import special

from dam_jax.style import seq2seq
from dam_jax.style.records import Example, Outcome, Proposal, Proposer, breaks_off
from dam_jax.style.rewriter import writing
from dam_jax.style.rewriter.distillation import before_teachers, style_margins
from dam_jax.style.rewriter.distillation.state import Model
from dam_jax.style.rewriter.writing import Draft

_UNLIKELY = 12.0  # nats below the likeliest draft
_MIN_GAIN = 0.4  # in leaning; a text that gains less is only reworded
# The chance that a rewrite has the wanted style is one half at this leaning, and rises this steeply.
_DOUBTFUL_LEANING, _STEEPNESS = 0.3, 4.0
# The weights in a rewrite's rank, beside the model's log-probability of it.
_STYLE_WEIGHT = 4.0  # of the logarithm of that chance
_LEANING_WEIGHT, _WHOLE_LEANING = 5.0, 1.5  # up to the latter, since a sentence that is half turned leans less
_CONTENT_WEIGHT = 12.0
_CHANGE_COST, _REPEAT_COST = 0.3, 1.5  # for each word that is lost, and for each new one that is then there twice
_MIN_REPEAT_LENGTH = 4  # letters
# A sentence's own leaning says whether it needs a rewrite. The further it leans the other way, the more nats the model
# may prefer its copy by, and still be overruled.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE, _NATS_PER_LEANING = -0.35, 0.6, 8.0
_KNOWN_LABEL = 0.15  # the leaning that a line's own label adds, as a prior would
_CLEAR_LEANING, _CLEAR_WORD, _STYLED_WORD = 0.6, 0.8, 0.2  # the last two are in the markers' log-odds
_MAX_PENALTY = 4.0  # nats, in the second search


class Candidate(NamedTuple):
    draft: Draft
    leaning: float  # to the wanted label
    content: float = 1.0  # its cosine to the source, apart from style


def proposer(model: Model) -> Proposer:
    if model.system_settings.teacher is None:
        return before_teachers.proposer(model)
    wider = model.settings.with_values(beams=min(2 * model.system_settings.beams, seq2seq.MAX_BEAMS))
    return functools.partial(_propose, model, writing.Writer(model), writing.Writer(model.with_settings(wider)))


def _propose(model: Model, first: writing.Writer, second: writing.Writer, examples: Sequence[Example]) -> list[Outcome]:
    sources = style_margins.read(model, examples)
    before = sources.leaning.tolist()

    def candidates(numbers: Sequence[int], drafts: Sequence[Sequence[Draft]]) -> dict[int, list[Candidate]]:
        written = [(n, draft) for n, own in zip(numbers, drafts) for draft in own]
        # Neither the model's probability nor the classifier minds a text that breaks off early, so its length must.
        whole = [(n, draft) for n, draft in written if not breaks_off(examples[n].words, draft.words)]
        read = style_margins.read(model, [Example(draft.words, examples[n].label) for n, draft in whole])
        found: dict[int, list[Candidate]] = {number: [] for number in numbers}
        for (n, draft), leaning, content in zip(whole, read.leaning.tolist(), read.content):
            found[n].append(Candidate(draft, leaning, float(content @ sources.content[n])))
        return found

    found = candidates(range(len(examples)), first.drafts(examples))
    weak = [n for n, each in enumerate(examples) if _needs_another_search(model, each, before[n], found[n])]
    if weak:
        again = second.drafts([examples[n] for n in weak], [_penalties(model, examples[n]) for n in weak])
        for n, more in candidates(weak, again).items():
            found[n] += [new for new in more if all(new.draft.words != old.draft.words for old in found[n])]
    return [
        outcome(before[n], found[n], each.own_label is not None) if writing.has_words(each) else Outcome("no_style")
        for n, each in enumerate(examples)
    ]


def _needs_another_search(model: Model, example: Example, before: float, candidates: Sequence[Candidate]) -> bool:
    def is_clear(candidate: Candidate) -> bool:
        left = style_margins.against(model, Example(candidate.draft.words, example.label)).max()
        return candidate.leaning >= _CLEAR_LEANING and left < _CLEAR_WORD

    has_other_style = _believed(before, example.own_label is not None) <= _HAS_OTHER_STYLE
    return has_other_style and writing.has_words(example) and not any(map(is_clear, candidates))


def _penalties(model: Model, example: Example) -> writing.Penalties:
    strengths = zip(example.words, style_margins.against(model, example).tolist())
    return {word: _MAX_PENALTY * min(strength, 1) for word, strength in strengths if strength > _STYLED_WORD}


def _believed(before: float, has_own_label: bool) -> float:
    return before - _KNOWN_LABEL * has_own_label


def outcome(before: float, candidates: Sequence[Candidate], has_own_label: bool = False) -> Outcome:
    """`before` is the source's leaning to the wanted label."""
    believed = _believed(before, has_own_label)
    if believed >= _HAS_WANTED_STYLE:
        return Outcome("already")
    likeliest = max((each.draft.log_probability for each in candidates), default=0.0)
    of_copy = max((each.draft.log_probability for each in candidates if not each.draft.edits), default=-math.inf)
    turned = [
        each
        for each in candidates
        if each.leaning >= before + _MIN_GAIN and each.draft.log_probability >= likeliest - _UNLIKELY
    ]
    if before > _HAS_OTHER_STYLE:  # to a plain fact, a word that is only added is an opinion or a denial
        turned = [each for each in turned if any(edit.end > edit.first for edit in each.draft.edits)]
    has_other_style = believed <= _HAS_OTHER_STYLE
    allowed = -_NATS_PER_LEANING * believed * has_other_style
    if has_own_label and before <= _HAS_OTHER_STYLE:  # the user and the classifier agree, so the model is overruled
        allowed = math.inf
    if not any(of_copy - each.draft.log_probability <= allowed for each in turned):
        return Outcome("failed" if has_other_style else "no_style")
    return Outcome("rewritten", list(map(_proposal, sorted(turned, key=_rank, reverse=True))))


def _proposal(candidate: Candidate) -> Proposal:
    return Proposal(candidate.draft.edits, math.exp(_log_style(candidate.leaning) + candidate.draft.per_token))


def _log_style(leaning: float) -> float:
    return float(special.log_expit(_STEEPNESS * (leaning - _DOUBTFUL_LEANING)))


def _rank(candidate: Candidate) -> float:
    draft, leaning, content = candidate
    new_words = {word for edit in draft.edits for word in edit.text.split() if len(word) >= _MIN_REPEAT_LENGTH}
    repeats = sum(draft.words.count(word) > 1 for word in new_words)
    costs = _CHANGE_COST * sum(edit.end - edit.first for edit in draft.edits) + _REPEAT_COST * repeats
    style = _STYLE_WEIGHT * _log_style(leaning) + _LEANING_WEIGHT * min(leaning, _WHOLE_LEANING)
    return draft.log_probability + style + _CONTENT_WEIGHT * content - costs
