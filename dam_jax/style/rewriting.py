"""Lines in, lines out: cuts text into pieces that the model can read, and puts its edits back."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.errors import InputError
from dam_jax.runs import announcements
from dam_jax.style import detokenization, facts, pieces, seq2seq
from dam_jax.style.masking import MaskedLine
from dam_jax.style.model import StyleModel
from dam_jax.style.records import Example, Outcome, Proposal, Proposer, Status

LINES_PER_BATCH = 512

OwnLabels = str | Iterable[str | None] | None


class Request(NamedTuple):
    text: str
    wanted: int  # the number of a label
    own: int | None = None  # the number of its present label, if that is known


class Alternative(NamedTuple):
    text: str
    score: float | None


class Rewrite(NamedTuple):
    """What became of one line."""

    text: str
    """The rewrite, or the line itself unless the status is "rewritten"."""
    status: Status
    """"rewritten"; "already" in the wanted style; "no_style" to change; or "failed" to find a good enough rewrite."""
    score: float | None
    """From 0 to 1, how sure the system is of its best rewrite of the line's worst sentence.

    It is None for a line that needed no rewrite, and from a system that cannot tell.
    """
    alternatives: tuple[Alternative, ...] = ()
    """Other rewrites, whatever their score. After a failure, the first is the one that was refused."""


def transfer(
    model: StyleModel,
    lines: Iterable[str],
    to: str | None = None,
    *,
    from_label: OwnLabels = None,
    batch: int = LINES_PER_BATCH,
    min_score: float | None = None,
) -> Iterator[str]:
    """Rewrites each line into another style. `rewrites` also says what became of each.

    Args:
        model: What `load` returned.
        lines: The texts. They are read `batch` at a time, so the iterable may be endless.
        to: The wanted label, one of `model.labels`. It can be left out if the model learned to write only one.
        from_label: The label that the lines have now, if you know it: one for all, or one or None for each. The
            rewriter then combines it with its own classifier, and searches longer before it leaves a line unchanged.
        batch: How many lines are read ahead.
        min_score: A line whose rewrite scores less comes back as it is. The default is the system's own.

    Returns:
        An iterator with one text for each line. What no edit touches keeps its case and spacing.

    >>> list(transfer(style.load(style_run), ["Pie is GOOD"], to="down"))
    ['Pie is BAD']
    """
    records = rewrites(model, lines, to, from_label=from_label, batch=batch, min_score=min_score)
    return (record.text for record in records)


def rewrites(
    model: StyleModel,
    lines: Iterable[str],
    to: str | None = None,
    *,
    from_label: OwnLabels = None,
    batch: int = LINES_PER_BATCH,
    min_score: float | None = None,
    alternatives: int = 0,
) -> Iterator[Rewrite]:
    """Rewrites each line into another style, and says whether that worked.

    Args:
        model: As for `transfer`, as are `lines`, `to`, `from_label`, `batch` and `min_score`.
        alternatives: The most further rewrites to give for each line. The search may find fewer.

    Returns:
        An iterator with one `Rewrite` for each line.

    >>> [each.status for each in rewrites(style.load(style_run), ["pie is good", "pie is bad", "12"], to="down")]
    ['rewritten', 'already', 'no_style']
    """
    if isinstance(lines, str):
        raise TypeError("lines must be an iterable of texts; wrap a single string in a list")
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"min_score (--min-score) must be from 0 to 1; got {min_score}")
    if alternatives < 0:
        raise InputError(f"alternatives must be 0 or more; got {alternatives}")
    label = _wanted_label(model, to)
    if model.system.pairs and alternatives:  # each needs a beam, beside those of the best and of a copy
        beams = min(max(model.settings.beams, alternatives + 2), seq2seq.MAX_BEAMS)
        model = model.with_settings(model.settings.with_values(beams=beams))
    return _records(model, _requests(model, lines, label, from_label), batch, min_score, alternatives)


def _requests(model: StyleModel, lines: Iterable[str], wanted: int, from_label: OwnLabels) -> Iterator[Request]:
    def number(label: str | None) -> int | None:
        return None if label is None else model.label_number(label)

    if from_label is None or isinstance(from_label, str):
        own = number(from_label)
        return (Request(line, wanted, own) for line in lines)
    return (Request(line, wanted, number(label)) for line, label in _paired(lines, from_label))


def _paired(lines: Iterable[str], labels: Iterable[str | None]) -> Iterator[tuple[Any, Any]]:
    for pair in itertools.zip_longest(lines, labels, fillvalue=...):
        if ... in pair:
            raise InputError("from_label has fewer or more labels than there are lines")
        yield pair


def rewrite(model: StyleModel, requests: Iterable[Request], min_score: float | None = None) -> Iterator[str]:
    """As `transfer`, with a wanted label for each line."""
    return (record.text for record in _records(model, requests, LINES_PER_BATCH, min_score, alternatives=0))


def _wanted_label(model: StyleModel, to: str | None) -> int:
    writable = model.writable_labels
    names = ", ".join(model.labels[label] for label in writable)
    if to is None and len(writable) > 1:
        raise InputError(f"name the wanted style with --to: one of {names}")
    if to is not None and model.label_number(to) not in writable:
        raise InputError(f"none of this run's pairs led to {to!r}; it has learned to write {names}")
    return writable[0] if to is None else model.label_number(to)


def _records(
    model: StyleModel, requests: Iterable[Request], batch: int, min_score: float | None, alternatives: int
) -> Iterator[Rewrite]:
    model = model.with_weights(jax.device_put(model.state.weights))
    propose, remaining = model.system.proposer(model), iter(requests)
    style_words, is_common = model.text_form.style_words(), model.text_form.common_words()
    threshold = model.system_settings.MIN_SCORE if min_score is None else min_score
    while chunk := list(itertools.islice(remaining, batch)):
        announcements.announce()
        lines = [_Line(model, request, style_words, is_common) for request in chunk]
        for line, outcomes in zip(lines, _outcomes(propose, lines, retries=bool(model.system.pairs))):
            yield line.record(outcomes, threshold, alternatives)


def _outcomes(propose: Proposer, lines: Sequence["_Line"], retries: bool) -> list[list[Outcome]]:
    """An outcome for each piece of each line.

    The label of a line with several sentences need not hold for each of them. So they get it only in a second attempt,
    if the first has rewritten none.
    """

    def proposed(examples: Sequence[list[Example]]) -> list[list[Outcome]]:
        outcomes = iter(propose(list(itertools.chain(*examples))) if any(examples) else ())
        return [list(itertools.islice(outcomes, len(own))) for own in examples]

    def needs_retry(line: _Line, outcomes: Sequence[Outcome]) -> bool:
        is_rewritten = any(outcome.status == "rewritten" for outcome in outcomes)
        return retries and line.request.own is not None and len(line.pieces) > 1 and not is_rewritten

    first = proposed([line.examples(with_own_label=len(line.pieces) == 1) for line in lines])
    second = proposed([line.examples(True) if needs_retry(line, own) else [] for line, own in zip(lines, first)])
    return [again or own for own, again in zip(first, second)]


class _Line:
    """One line, in pieces that the model can read."""

    def __init__(
        self, model: StyleModel, request: Request, style_words: Container[str], is_common: Callable[[str], bool] | None
    ) -> None:
        self.request, text, casing = request, request.text, model.text_form.casing
        self._text, self._masked = text, MaskedLine(text, style_words, casing)
        self._is_common = is_common if casing is None or casing.marks_names else None
        self._apply: Callable[..., str] = words.splice
        if model.system.pairs:
            self._apply = detokenization.apply_cased if casing else detokenization.apply
        self.pieces = [] if request.own == request.wanted else list(pieces.of(model, text, self._masked.words))

    def examples(self, with_own_label: bool) -> list[Example]:
        own_label = self.request.own if with_own_label else None
        keys = ([self._masked.words[position].key for position in piece] for piece in self.pieces)
        return [Example(own, self.request.wanted, own_label=own_label) for own in keys]

    def record(self, outcomes: Sequence[Outcome], min_score: float, alternatives: int) -> Rewrite:
        # For each piece that needs a rewrite, the proposals that keep its facts.
        options = {
            piece: self._keeping_facts(piece, outcome.proposals)
            for piece, outcome in zip(self.pieces, outcomes)
            if outcome.status in ("rewritten", "failed")
        }
        if not options:
            is_already = self.request.own == self.request.wanted or any(each.status == "already" for each in outcomes)
            return Rewrite(self._text, "already" if is_already else "no_style", None)
        ranks = range(min(alternatives + 1, max(map(len, options.values()))))
        versions = [self._version(options, rank) for rank in ranks]
        if not versions:
            return Rewrite(self._text, "failed", 0.0)
        best, *others = versions
        if best.score is not None and best.score < min_score:
            return Rewrite(self._text, "failed", best.score, tuple(versions[:alternatives]))
        return Rewrite(best.text, "rewritten", best.score, tuple(others))

    def _keeping_facts(self, piece: range, proposals: Sequence[Proposal]) -> list[Proposal]:
        own = self._masked.words[piece.start : piece.stop]
        start, text = own[0].start, self._text[own[0].start : own[-1].end]
        own = [word._replace(start=word.start - start, end=word.end - start) for word in own]
        source = facts.of(text)

        def keeps_facts(edits: Sequence[Edit]) -> bool:
            rewrite = facts.of(self._apply(text, own, edits, self._masked.spellings))
            return facts.are_kept(source, rewrite, self._is_common)

        return [each for each in proposals if self._masked.survives(piece, each.edits) and keeps_facts(each.edits)]

    def _version(self, options: dict[range, list[Proposal]], rank: int) -> Alternative:
        """The line with each piece's proposal of that rank, or its best if it has fewer. A piece with none scores 0."""
        edits, scores = [], []
        for piece, proposals in options.items():
            proposal = proposals[rank if rank < len(proposals) else 0] if proposals else Proposal([], 0.0)
            edits += [Edit(piece.start + edit.first, piece.start + edit.end, edit.text) for edit in proposal.edits]
            scores += [] if proposal.score is None else [round(proposal.score, 4)]
        text = self._apply(self._text, self._masked.words, edits, self._masked.spellings)
        return Alternative(text, min(scores, default=None))
