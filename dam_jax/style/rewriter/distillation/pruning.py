"""Prunes the student's edits where the wanted style is unmarked: only the absence of another, as neutral is of rude.

The student learns from its teacher to tidy spelling, add commas and drop slang. The classifier rewards all of that,
since tidy text looks more neutral. But reaching such a style takes only the edits that remove the other's markers.
"""

from collections.abc import Sequence

import numpy as np

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.style.casing import Casing
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.records import Example, Outcome, Proposal, Proposer
from dam_jax.style.rewriter.distillation.state import Model
from dam_jax.style.rewriter.distillation.style_margins import CLEAR_WORD

# A label is unmarked if its strongest words have under this share of the strength of the strongest words against it.
# The share is about 0.8 for the weaker of two sentiments, and 0.2 for neutral against offensive text.
_UNMARKED_SHARE, _STRONGEST_WORDS = 1 / 3, 20


def unmarked_labels(markers: Markers, casing: Casing | None) -> set[int]:
    """There are none if the labels differ in their capitals, as in formality: tidying is then part of the style."""
    if casing and casing.is_style:
        return set()

    def is_unmarked(label: int) -> bool:
        log_odds = np.sort(markers.word_margins(label)[1])
        if len(log_odds) < 2 * _STRONGEST_WORDS:
            return False
        own, against = log_odds[-_STRONGEST_WORDS:].mean(), -log_odds[:_STRONGEST_WORDS].mean()
        return against > CLEAR_WORD and own < _UNMARKED_SHARE * against

    return set(filter(is_unmarked, range(markers.weights.shape[1])))


def with_pruning(model: Model, propose: Proposer) -> Proposer:
    """Pruning follows selection, since the classifier would fail many pruned rewrites for their remaining slang."""
    unmarked = unmarked_labels(model.state.markers, model.state.casing)

    def propose_pruned(examples: Sequence[Example]) -> list[Outcome]:
        return [
            pruned(model.state.markers, example, outcome) if example.label in unmarked else outcome
            for example, outcome in zip(examples, propose(examples))
        ]

    return propose_pruned


def pruned(markers: Markers, example: Example, outcome: Outcome) -> Outcome:
    """Each proposal keeps its edits that remove a marker, or all if none does. Of equal ones, the first stays."""
    is_marker = markers.strengths_against(words.lowered(example.words), example.label) > CLEAR_WORD
    by_wording: dict[tuple[str, ...], Proposal] = {}
    for proposal in outcome.proposals:
        needed = _needed(example.words, _spans(proposal.edits), is_marker)
        edits = [edit for span in needed for edit in _without_added_mark(example.words, span)] or proposal.edits
        by_wording.setdefault(tuple(words.edited(example.words, edits, cased=True)), proposal._replace(edits=edits))
    return outcome._replace(proposals=list(by_wording.values()))


def _spans(edits: Sequence[Edit]) -> list[list[Edit]]:
    """Groups neighbouring edits, since a part of a reworded phrase would not read well."""
    spans: list[list[Edit]] = []
    for edit in edits:
        if spans and spans[-1][-1].end == edit.first:
            spans[-1].append(edit)
        else:
            spans.append([edit])
    return spans


def _needed(source: Sequence[str], spans: Sequence[list[Edit]], is_marker: np.ndarray) -> list[list[Edit]]:
    """The spans that remove a marker, and any span to which one of their words moves. Without it, that word is lost."""
    marked = [span for span in spans if is_marker[span[0].first : span[-1].end].any()]
    removed = {word.lower() for span in marked for word in source[span[0].first : span[-1].end]}
    movable = set(filter(words.is_lexical, removed))
    return [span for span in spans if span in marked or not movable.isdisjoint(words.keys(span[0].text))]


def _without_added_mark(source: Sequence[str], span: Sequence[Edit]) -> list[Edit]:
    """A span's new text is all in its first edit. It loses a last comma or full stop, unless that replaces a mark."""
    first, *rest = span
    if not words.is_lexical(source[span[-1].end - 1]):
        return list(span)
    return [first._replace(text=first.text.rstrip("., ")), *rest]
