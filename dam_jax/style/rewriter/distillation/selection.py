"""Selects among the student's outputs with the style classifier. The constants were chosen on the dev split.

A sentence that seems to need a rewrite, and has no clear one after the first beam search, gets a second and wider
search that penalises its style words. The outputs whose style has flipped are ranked by a weighted sum of their
log-probability, style and content similarity, minus costs for replaced and repeated words.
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
from dam_jax.style.rewriter.distillation import before_teachers, pruning, style_margins
from dam_jax.style.rewriter.distillation.state import Model

_MAX_NATS_BELOW_BEST = 12.0  # in log-probability; a less likely output is dropped
_MIN_GAIN = 0.4  # an output whose margin exceeds its source's by less is only a paraphrase
# P(wanted style) = sigmoid(slope * (margin - midpoint))
_SIGMOID_MIDPOINT, _SIGMOID_SLOPE = 0.3, 4.0
# The weights in a rewrite's rank, beside the model's log-probability of it.
_STYLE_WEIGHT = 4.0  # of log P(wanted style)
_MARGIN_WEIGHT, _MARGIN_CAP = 5.0, 1.5  # the margin itself counts too, since half a flip gives a smaller one
_CONTENT_WEIGHT = 12.0
_CHANGE_COST, _REPEAT_COST = 0.3, 1.5  # for each replaced word, and for each new word that is repeated
# The source's margin tells whether it needs a rewrite. The more negative it is, the larger the gap in log-probability
# by which the model may prefer to copy and still be overruled.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE, _NATS_PER_MARGIN = -0.35, 0.6, 8.0
_LABEL_PRIOR = 0.15  # a line's known label shifts its margin this far towards that label
_CLEAR_MARGIN, _STYLED_WORD = 0.6, 0.2  # the latter is in the markers' log-odds
_MAX_PENALTY = 4.0  # the largest logit penalty on a style word in the second search


class Candidate(NamedTuple):
    output: Output
    margin: float  # for the wanted label
    content: float = 1.0  # its cosine similarity to the source, with style projected out


def proposer(model: Model) -> Proposer:
    if model.system_settings.teacher is None:
        return before_teachers.proposer(model)
    wider = decoding.Decoder(model, beams=min(2 * model.system_settings.beams, seq2seq.MAX_BEAMS))
    return pruning.with_pruning(model, functools.partial(_propose, model, decoding.Decoder(model), wider))


def _propose(
    model: Model, first: decoding.Decoder, second: decoding.Decoder, examples: Sequence[Example]
) -> list[Outcome]:
    sources = style_margins.assess(model, examples)
    before = sources.margin.tolist()

    def candidates(numbers: Sequence[int], outputs: Sequence[Sequence[Output]]) -> dict[int, list[Candidate]]:
        written = [(n, output) for n, own in zip(numbers, outputs) for output in own]
        # Neither the log-probability nor the classifier penalises a truncated output, so its length is checked.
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
        return candidate.margin >= _CLEAR_MARGIN and left < style_margins.CLEAR_WORD

    has_other_style = _with_label_prior(before, example.own_label is not None) <= _HAS_OTHER_STYLE
    return has_other_style and decoding.has_words(example) and not any(map(is_clear, candidates))


def _penalties(model: Model, example: Example) -> decoding.Penalties:
    strengths = zip(example.words, style_margins.against(model, example).tolist())
    return {word: _MAX_PENALTY * min(strength, 1) for word, strength in strengths if strength > _STYLED_WORD}


def _with_label_prior(before: float, has_own_label: bool) -> float:
    return before - _LABEL_PRIOR * has_own_label


def outcome(before: float, candidates: Sequence[Candidate], has_own_label: bool = False) -> Outcome:
    """Decides a sentence's status and ranks its rewrites. `before` is the source's margin for the wanted label."""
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
    if before > _HAS_OTHER_STYLE:  # a mere insertion into a plain fact would add an opinion or a denial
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
