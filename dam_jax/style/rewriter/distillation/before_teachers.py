"""How a run chooses its rewrites if rules made its pairs, as they did up to run format 7.

Such a run must go on giving the answers that it gave, so none of this may change. No run that has a teacher uses it.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from scipy import special

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style.records import Example, Outcome, Proposal, Proposer
from dam_jax.style.rewriter import writing
from dam_jax.style.rewriter.distillation import style_margins
from dam_jax.style.rewriter.distillation.state import Model
from dam_jax.style.rewriter.writing import Draft

_UNLIKELY = 5.0  # nats below the likeliest draft; the classifier does not read one that is further down
_MAX_WORDS_LOST = 4  # made pairs lose only a negation or a few words of style
# The chance that a rewrite has the wanted style is one half at this leaning, and rises this steeply.
_DOUBTFUL_LEANING, _STEEPNESS = 0.3, 4.0
_STYLE_WEIGHT = 1.5  # of the logarithm of that chance, beside the model's log-probability of the text
_WHOLE_LEANING = 2.0  # up to here a leaning counts as it is too, since a sentence that is half turned leans less
_REPEAT_COST = 1.5  # for each new word that the text then has twice
# Where the model prefers to copy, the sentence's own leaning says why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = -0.6, 0.6
_CLEAR_WITHOUT_NEGATION = 1.0
# A clause's own rewrite needs this score. Without one, a clause that leans this far spoils the whole.
_MIN_CLAUSE_SCORE, _SPOILING_LEANING = 0.3, -0.8
_JOINTS = frozenset(("and", "but", "so", "yet", ",", ";", ":", ".", "!", "?"))
_MIN_WORDS = 3  # fewer are more often an item of a list than a clause
_STOP = "."
_NEGATIONS = frozenset(("cannot", "never", "nothing", "nobody", "none", "neither", "nor", "no", "not"))


def proposer(model: Model) -> Proposer:
    return functools.partial(_propose, model, writing.Writer(model))


def _propose(model: Model, writer: writing.Writer, examples: Sequence[Example]) -> list[Outcome]:
    """First whole sentences, and then each clause that the best rewrite has left in its old style."""
    outcomes = _outcomes(model, writer, examples)
    left = [
        (number, clause, Example(as_a_sentence(example.words, clause), example.label))
        for number, (example, found) in enumerate(zip(examples, outcomes))
        if found.proposals
        for clause in left_alone(example.words, found.proposals[0].edits)
    ]
    leaning = style_margins.of_sentences(model, [alone for _, _, alone in left])
    has_old_style = leaning <= _HAS_OTHER_STYLE
    unturned = list(itertools.compress(left, has_old_style))
    again = _outcomes(model, writer, [alone for _, _, alone in unturned])
    for (number, clause, _), own, own_leaning in zip(unturned, again, leaning[has_old_style]):
        if change := clause_change(own, own_leaning):
            proposals = [with_clause(whole, clause, change) for whole in outcomes[number].proposals]
            outcomes[number] = outcomes[number]._replace(proposals=proposals)
    return outcomes


def clause_change(own: Outcome, leaning: float) -> Proposal | None:
    """What a clause that still has its old style does to its sentence: an edit, just a low score, or nothing."""
    best = own.proposals[0] if own.proposals else Proposal([], 0.0)
    if (best.score or 0) >= _MIN_CLAUSE_SCORE:
        return best
    return best._replace(edits=[]) if leaning <= _SPOILING_LEANING else None


def _outcomes(model: Model, writer: writing.Writer, examples: Sequence[Example]) -> list[Outcome]:
    if not examples:
        return []
    drafts = [worth_reading(example, own) for example, own in zip(examples, writer.drafts(examples))]
    texts = [Example(draft.words, example.label) for example, own in zip(examples, drafts) for draft in own]
    leaning = iter(style_margins.of_sentences(model, texts))
    outcomes = [outcome(own, list(itertools.islice(leaning, len(own)))) for own in drafts]
    return [found if writing.has_words(each) else Outcome("no_style") for each, found in zip(examples, outcomes)]


def worth_reading(example: Example, drafts: Sequence[Draft]) -> list[Draft]:
    """Neither the model's probability nor the classifier minds a text that breaks off early, so its length must."""
    whole = [draft for draft in drafts if len(example.words) - len(draft.words) <= _MAX_WORDS_LOST]
    return [draft for draft in whole if draft.log_probability >= whole[0].log_probability - _UNLIKELY]


def outcome(drafts: Sequence[Draft], leaning: Sequence[float]) -> Outcome:
    """`drafts` are in the model's order, and each has its `leaning` to the wanted label."""
    rewrites = [(draft, own) for draft, own in zip(drafts, leaning) if draft.edits]
    if not drafts or drafts[0].edits:
        return _ranked(rewrites)
    copy, own_leaning = drafts[0], leaning[0]
    if own_leaning >= _HAS_WANTED_STYLE:
        return Outcome("already")
    # The model and the classifier both take "we didn't have to wait" for a mild complaint. Its opposite settles it.
    affirmed = [
        each for each in rewrites if _negations(each[0]) < _negations(copy) and each[1] >= _CLEAR_WITHOUT_NEGATION
    ]
    if affirmed:
        return _ranked(affirmed)
    return Outcome("no_style") if own_leaning > _HAS_OTHER_STYLE else _ranked(rewrites, overruled=copy)


def _negations(draft: Draft) -> int:
    return sum(word in _NEGATIONS or word.endswith("n't") for word in draft.words)


def _log_style(leaning: float) -> float:
    return float(special.log_expit(_STEEPNESS * (leaning - _DOUBTFUL_LEANING)))


def _rank(draft: Draft, leaning: float) -> float:
    new_words = {word for edit in draft.edits for word in edit.text.split() if len(word) > len("and")}
    repeats = sum(draft.words.count(word) > 1 for word in new_words)
    style = _STYLE_WEIGHT * _log_style(leaning) + min(leaning, _WHOLE_LEANING)
    return draft.log_probability + style - _REPEAT_COST * repeats


def _ranked(rewrites: Sequence[tuple[Draft, float]], overruled: Draft | None = None) -> Outcome:
    """A rewrite scores less by how much the model would rather have written the `overruled` copy."""
    proposals = []
    for draft, leaning in sorted(rewrites, key=lambda each: -_rank(*each)):
        reluctance = (overruled.log_probability - draft.log_probability) / 2 if overruled else 0
        proposals.append(Proposal(draft.edits, math.exp(_log_style(leaning) + draft.per_token - reluctance)))
    return Outcome("rewritten" if proposals else "failed", proposals)


def _touches(edits: Sequence[Edit], clause: range) -> bool:
    """An insertion at either end counts."""
    return any(
        clause.start <= edit.first <= clause.stop
        if edit.first == edit.end
        else edit.first < clause.stop and clause.start < edit.end
        for edit in edits
    )


def left_alone(sentence: Sequence[str], edits: Sequence[Edit]) -> list[range]:
    joints = [place for place, word in enumerate(sentence) if word in _JOINTS]
    between = (range(before + 1, after) for before, after in itertools.pairwise([-1, *joints, len(sentence)]))
    clauses = (own for own in between if sum(words.is_lexical(sentence[place]) for place in own) >= _MIN_WORDS)
    return [clause for clause in clauses if not _touches(edits, clause)]


def as_a_sentence(sentence: Sequence[str], clause: range) -> list[str]:
    return [*sentence[clause.start : clause.stop], _STOP]


def with_clause(whole: Proposal, clause: range, own: Proposal) -> Proposal:
    """`own` rewrites `as_a_sentence` of the clause. The result is as sure as the less sure of the two."""
    if _touches(whole.edits, clause) or any(edit.end > len(clause) for edit in own.edits):
        return whole
    moved = [Edit(clause.start + edit.first, clause.start + edit.end, edit.text) for edit in own.edits]
    scores = [score for score in (whole.score, own.score) if score is not None]
    return Proposal(sorted([*whole.edits, *moved]), min(scores, default=None))
