"""The model often turns one clause of two. This finds the others, so that each can be rewritten by itself."""

import itertools
from collections.abc import Sequence

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style.systems.interface import Proposal

_JOINTS = frozenset(("and", "but", "so", "yet", ",", ";", ":", ".", "!", "?"))
_LEAST_WORDS = 3  # fewer are more often an item of a list than a clause
_STOP = "."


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
    clauses = (own for own in between if sum(words.is_lexical(sentence[place]) for place in own) >= _LEAST_WORDS)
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
