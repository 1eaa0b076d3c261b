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
from dam_jax.style.records import Example, Outcome, Proposal, Proposer, is_truncated
from dam_jax.style.rewriter import decoding
from dam_jax.style.rewriter.decoding import Output
from dam_jax.style.rewriter.distillation import before_teachers, style_margins
from dam_jax.style.rewriter.distillation.state import Model

_MAX_NATS_BELOW_BEST = 12.0  # nats below the likeliest draft
_MIN_GAIN = 0.4  # in leaning; a text that gains less is only reworded
# The chance that a rewrite has the wanted style is one half at this leaning, and rises this steeply.
_SIGMOID_MIDPOINT, _SIGMOID_SLOPE = 0.3, 4.0
# The weights in a rewrite's rank, beside the model's log-probability of it.
_STYLE_WEIGHT = 4.0  # of the logarithm of that chance
_MARGIN_WEIGHT, _MARGIN_CAP = 5.0, 1.5  # up to the latter, since a sentence that is half turned leans less
_CONTENT_WEIGHT = 12.0
_CHANGE_COST, _REPEAT_COST = 0.3, 1.5  # for each word that is lost, and for each new one that is then there twice
# A sentence's own leaning says whether it needs a rewrite. The further it leans the other way, the more nats the model
# may prefer its copy by, and still be overruled.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE, _NATS_PER_MARGIN = -0.35, 0.6, 8.0
_LABEL_PRIOR = 0.15  # the leaning that a line's own label adds, as a prior would
_CLEAR_MARGIN, _CLEAR_WORD, _STYLED_WORD = 0.6, 0.8, 0.2  # the last two are in the markers' log-odds
_MAX_PENALTY = 4.0  # nats, in the second search


class Candidate(NamedTuple):
    output: Output
    margin: float  # to the wanted label
    content: float = 1.0  # its cosine to the source, apart from style


def proposer(model: Model) -> Proposer:
    if model.system_settings.teacher is None:
        return before_teachers.proposer(model)
    wider = decoding.Decoder(model, beams=min(2 * model.system_settings.beams, seq2seq.MAX_BEAMS))
    return functools.partial(_propose, model, decoding.Decoder(model), wider)


def _propose(
    model: Model, first: decoding.Decoder, second: decoding.Decoder, examples: Sequence[Example]
) -> list[Outcome]:
    sources = style_margins.assess(model, examples)
    before = sources.margin.tolist()

    def candidates(numbers: Sequence[int], outputs: Sequence[Sequence[Output]]) -> dict[int, list[Candidate]]:
        written = [(n, output) for n, own in zip(numbers, outputs) for output in own]
        # Neither the model's probability nor the classifier minds a text that breaks off early, so its length must.
        whole = [(n, output) for n, output in written if not is_truncated(examples[n].words, output.words)]
        read = style_margins.assess(model, [Example(output.words, examples[n].label) for n, output in whole])
        found: dict[int, list[Candidate]] = {number: [] for number in numbers}
        for (n, output), margin, content in zip(whole, read.margin.tolist(), read.content):
            found[n].append(Candidate(output, margin, float(content @ sources.content[n])))
        return found

    found = candidates(range(len(examples)), first.outputs(examples))
    weak = [n for n, each in enumerate(examples) if _needs_another_search(model, each, before[n], found[n])]
    if weak:
        again = second.outputs([examples[n] for n in weak], [_penalties(model, examples[n]) for n in weak])
        for n, more in candidates(weak, again).items():
            found[n] += [new for new in more if all(new.output.words != old.output.words for old in found[n])]
    return [
        outcome(before[n], found[n], each.own_label is not None) if decoding.has_words(each) else Outcome("no_style")
        for n, each in enumerate(examples)
    ]


def _needs_another_search(model: Model, example: Example, before: float, candidates: Sequence[Candidate]) -> bool:
    def is_clear(candidate: Candidate) -> bool:
        left = style_margins.against(model, Example(candidate.output.words, example.label)).max()
        return candidate.margin >= _CLEAR_MARGIN and left < _CLEAR_WORD

    has_other_style = _with_label_prior(before, example.own_label is not None) <= _HAS_OTHER_STYLE
    return has_other_style and decoding.has_words(example) and not any(map(is_clear, candidates))


def _penalties(model: Model, example: Example) -> decoding.Penalties:
    strengths = zip(example.words, style_margins.against(model, example).tolist())
    return {word: _MAX_PENALTY * min(strength, 1) for word, strength in strengths if strength > _STYLED_WORD}


def _with_label_prior(before: float, has_own_label: bool) -> float:
    return before - _LABEL_PRIOR * has_own_label


def outcome(before: float, candidates: Sequence[Candidate], has_own_label: bool = False) -> Outcome:
    """`before` is the source's leaning to the wanted label."""
    adjusted = _with_label_prior(before, has_own_label)
    if adjusted >= _HAS_WANTED_STYLE:
        return Outcome("already")
    likeliest = max((each.output.log_probability for each in candidates), default=0.0)
    of_copy = max((each.output.log_probability for each in candidates if not each.output.edits), default=-math.inf)
    flipped = [
        each
        for each in candidates
        if each.margin >= before + _MIN_GAIN and each.output.log_probability >= likeliest - _MAX_NATS_BELOW_BEST
    ]
    if before > _HAS_OTHER_STYLE:  # to a plain fact, a word that is only added is an opinion or a denial
        flipped = [each for each in flipped if any(edit.end > edit.first for edit in each.output.edits)]
    has_other_style = adjusted <= _HAS_OTHER_STYLE
    allowed = -_NATS_PER_MARGIN * adjusted * has_other_style
    if has_own_label and before <= _HAS_OTHER_STYLE:  # the user and the classifier agree, so the model is overruled
        allowed = math.inf
    if not any(of_copy - each.output.log_probability <= allowed for each in flipped):
        return Outcome("failed" if has_other_style else "no_style")
    return Outcome("rewritten", list(map(_proposal, sorted(flipped, key=_rank, reverse=True))))


def _proposal(candidate: Candidate) -> Proposal:
    return Proposal(candidate.output.edits, math.exp(_log_style(candidate.margin) + candidate.output.per_token))


def _log_style(margin: float) -> float:
    return float(special.log_expit(_SIGMOID_SLOPE * (margin - _SIGMOID_MIDPOINT)))


def _rank(candidate: Candidate) -> float:
    output, margin, content = candidate
    costs = _CHANGE_COST * sum(edit.end - edit.first for edit in output.edits) + _REPEAT_COST * output.repeats
    style = _STYLE_WEIGHT * _log_style(margin) + _MARGIN_WEIGHT * min(margin, _MARGIN_CAP)
    return output.log_probability + style + _CONTENT_WEIGHT * content - costs
