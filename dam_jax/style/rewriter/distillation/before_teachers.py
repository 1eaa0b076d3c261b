"""`selection` for stored runs up to format 7, whose pairs were made by rules and not by a teacher.

Such a run must go on giving the answers that it gave, so this behaviour must not change.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from scipy import special

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style.records import Example, Outcome, Proposal, Proposer
from dam_jax.style.rewriter import decoding
from dam_jax.style.rewriter.decoding import Output
from dam_jax.style.rewriter.distillation import style_margins
from dam_jax.style.rewriter.distillation.state import Model

_MAX_NATS_BELOW_BEST = 5.0  # in log-probability; a less likely output is not classified
_MAX_WORDS_LOST = 4  # these runs' pairs lose only a negation or a few style words
# P(wanted style) = sigmoid(slope * (margin - midpoint))
_SIGMOID_MIDPOINT, _SIGMOID_SLOPE = 0.3, 4.0
_STYLE_WEIGHT = 1.5  # the weight of log P(wanted style) in the rank, beside the output's log-probability
_MARGIN_CAP = 2.0  # the margin itself counts up to here, since a half-flipped sentence has a smaller one
_REPEAT_COST = 1.5  # for each new word that the text then has twice
# If the model prefers to copy, these thresholds on the source's margin tell why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = -0.6, 0.6
_CLEAR_WITHOUT_NEGATION = 1.0
# A clause's own rewrite needs this score. Without one, a clause with this margin or less lowers the sentence's score.
_MIN_CLAUSE_SCORE, _OLD_STYLE_CLAUSE_MARGIN = 0.3, -0.8
_CLAUSE_BOUNDARIES = frozenset(("and", "but", "so", "yet", ",", ";", ":", ".", "!", "?"))
_MIN_WORDS = 3  # fewer are more often an item of a list than a clause
_STOP = "."
_NEGATIONS = frozenset(("cannot", "never", "nothing", "nobody", "none", "neither", "nor", "no", "not"))


def proposer(model: Model) -> Proposer:
    return functools.partial(_propose, model, decoding.Decoder(model))


def _propose(model: Model, decoder: decoding.Decoder, examples: Sequence[Example]) -> list[Outcome]:
    """First whole sentences, and then each clause that the best rewrite has left in its old style."""
    outcomes = _outcomes(model, decoder, examples)
    left = [
        (number, clause, Example(as_a_sentence(example.words, clause), example.label))
        for number, (example, found) in enumerate(zip(examples, outcomes))
        if found.proposals
        for clause in unedited_clauses(example.words, found.proposals[0].edits)
    ]
    margin = style_margins.of_sentences(model, [alone for _, _, alone in left])
    has_old_style = margin <= _HAS_OTHER_STYLE
    unflipped = list(itertools.compress(left, has_old_style))
    again = _outcomes(model, decoder, [alone for _, _, alone in unflipped])
    for (number, clause, _), own, own_margin in zip(unflipped, again, margin[has_old_style]):
        if change := clause_change(own, own_margin):
            proposals = [with_clause(whole, clause, change) for whole in outcomes[number].proposals]
            outcomes[number] = outcomes[number]._replace(proposals=proposals)
    return outcomes


def clause_change(own: Outcome, margin: float) -> Proposal | None:
    """What a clause that kept its old style adds to its sentence's rewrite: edits, only a low score, or nothing."""
    best = own.proposals[0] if own.proposals else Proposal([], 0.0)
    if (best.score or 0) >= _MIN_CLAUSE_SCORE:
        return best
    return best._replace(edits=[]) if margin <= _OLD_STYLE_CLAUSE_MARGIN else None


def _outcomes(model: Model, decoder: decoding.Decoder, examples: Sequence[Example]) -> list[Outcome]:
    if not examples:
        return []
    outputs = [plausible(example, own) for example, own in zip(examples, decoder.outputs(examples))]
    texts = [Example(output.words, example.label) for example, own in zip(examples, outputs) for output in own]
    margin = iter(style_margins.of_sentences(model, texts))
    outcomes = [outcome(own, list(itertools.islice(margin, len(own)))) for own in outputs]
    return [found if decoding.has_words(each) else Outcome("no_style") for each, found in zip(examples, outcomes)]


def plausible(example: Example, outputs: Sequence[Output]) -> list[Output]:
    """Drops unlikely and truncated outputs. Neither the log-probability nor the classifier penalises truncation."""
    whole = [output for output in outputs if len(example.words) - len(output.words) <= _MAX_WORDS_LOST]
    return [output for output in whole if output.log_probability >= whole[0].log_probability - _MAX_NATS_BELOW_BEST]


def outcome(outputs: Sequence[Output], margin: Sequence[float]) -> Outcome:
    """`outputs` are in the order of the beam search, and `margin` has each one's margin for the wanted label."""
    rewrites = [(output, own) for output, own in zip(outputs, margin) if output.edits]
    if not outputs or outputs[0].edits:
        return _ranked(rewrites)
    copy, own_margin = outputs[0], margin[0]
    if own_margin >= _HAS_WANTED_STYLE:
        return Outcome("already")
    # The model and the classifier both take "we didn't have to wait" for a mild complaint. So a rewrite that drops a
    # negation is taken only if it clearly has the wanted style.
    affirmed = [
        each for each in rewrites if _negations(each[0]) < _negations(copy) and each[1] >= _CLEAR_WITHOUT_NEGATION
    ]
    if affirmed:
        return _ranked(affirmed)
    return Outcome("no_style") if own_margin > _HAS_OTHER_STYLE else _ranked(rewrites, overruled=copy)


def _negations(output: Output) -> int:
    return sum(word in _NEGATIONS or word.endswith("n't") for word in output.words)


def _log_style(margin: float) -> float:
    return float(special.log_expit(_SIGMOID_SLOPE * (margin - _SIGMOID_MIDPOINT)))


def _rank(output: Output, margin: float) -> float:
    style = _STYLE_WEIGHT * _log_style(margin) + min(margin, _MARGIN_CAP)
    return output.log_probability + style - _REPEAT_COST * output.repeats


def _ranked(rewrites: Sequence[tuple[Output, float]], overruled: Output | None = None) -> Outcome:
    """If the model preferred the copy `overruled`, a rewrite's log-score loses half their gap in log-probability."""
    proposals = []
    for output, margin in sorted(rewrites, key=lambda each: -_rank(*each)):
        copy_gap = (overruled.log_probability - output.log_probability) / 2 if overruled else 0
        proposals.append(Proposal(output.edits, math.exp(_log_style(margin) + output.per_token - copy_gap)))
    return Outcome("rewritten" if proposals else "failed", proposals)


def _touches(edits: Sequence[Edit], clause: range) -> bool:
    """Whether an edit overlaps the clause. An insertion at either end counts."""
    return any(
        clause.start <= edit.first <= clause.stop
        if edit.first == edit.end
        else edit.first < clause.stop and clause.start < edit.end
        for edit in edits
    )


def unedited_clauses(sentence: Sequence[str], edits: Sequence[Edit]) -> list[range]:
    boundaries = [place for place, word in enumerate(sentence) if word in _CLAUSE_BOUNDARIES]
    between = (range(before + 1, after) for before, after in itertools.pairwise([-1, *boundaries, len(sentence)]))
    clauses = (own for own in between if sum(words.is_lexical(sentence[place]) for place in own) >= _MIN_WORDS)
    return [clause for clause in clauses if not _touches(edits, clause)]


def as_a_sentence(sentence: Sequence[str], clause: range) -> list[str]:
    return [*sentence[clause.start : clause.stop], _STOP]


def with_clause(whole: Proposal, clause: range, own: Proposal) -> Proposal:
    """`own` rewrites `as_a_sentence` of the clause. The result has the lower of the two scores."""
    if _touches(whole.edits, clause) or any(edit.end > len(clause) for edit in own.edits):
        return whole
    moved = [Edit(clause.start + edit.first, clause.start + edit.end, edit.text) for edit in own.edits]
    scores = [score for score in (whole.score, own.score) if score is not None]
    return Proposal(sorted([*whole.edits, *moved]), min(scores, default=None))
