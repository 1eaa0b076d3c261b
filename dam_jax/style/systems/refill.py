"""How the default system rewrites: choose blanks, let the model fill them, and keep the best result.

Most sentences need only their markers replaced. Those whose best rewrite is then still poor get a second round:
one blank alone, a wider one, and a gap where one more word, such as a negation, would turn the sentence.

Strengths and margins are on the lexicon's scale, where the strongest word has 10. The constants were chosen on
Yelp dev.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.style import words
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import blanks, seq2seq
from dam_jax.style.systems.blanks import Span
from dam_jax.style.systems.interface import Example
from dam_jax.style.systems.lexicon import Lexicon
from dam_jax.style.words import Edit

_STYLED = 1.2  # the least norm of a sentence's unwanted strengths; below it, the sentence carries no style
_ALREADY = 1.5  # the margin at which a sentence has the wanted style as it is
_CLEAR, _CUT = 1.1, 0.3  # a marker is this strong, or this strong relative to its sentence's strongest
_FAINT = 0.75  # a weaker word is content

# The search prefers tokens of the wanted style, and among them those near the words that were blanked.
_STEERING, _NEARNESS = 0.7, 5.0
_TOKENS_PER_BLANK = 3  # on average, with its sentinel

_SURE = 6.0  # the margin past which more of the style counts for little
_GOOD = -2.5  # a rewrite that scores so much needs no second round
_UNRELATED = 0.3  # the cosine at which a new word's likeness to the old counts for nothing


class Terms(NamedTuple):
    """A rewrite's score is the sum of these, each times its entry in `_WEIGHTS`."""

    style: float  # the log-probability of passing `_SURE`
    fluency: float  # the fills' log-probability
    likeness: float  # of the new words to the old
    changed: float  # words
    content: float  # content words lost, and words added
    mixed: float  # the strength of the markers left
    repeated: float  # words


_WEIGHTS = Terms(style=1, fluency=0.2, likeness=2, changed=-0.3, content=-0.3, mixed=-0.6, repeated=-2)


class Candidate(NamedTuple):
    edits: list[Edit]
    log_probability: float


Attempt = tuple[Example, Sequence[Span]]


def rewriter(model: StyleModel) -> Callable[[Sequence[Example]], list[list[Edit]]]:
    return functools.partial(_rewrite, model, Lexicon(model))


def _rewrite(model: StyleModel, lexicon: Lexicon, examples: Sequence[Example]) -> list[list[Edit]]:
    pending = [i for i, example in enumerate(examples) if needs_rewriting(lexicon, example)]
    best = {i: (score(lexicon, examples[i], Candidate([], 0.0)), list[Edit]()) for i in pending}
    tried: set[tuple[int, tuple[Span, ...]]] = set()
    for choices in (_first_choices, _further_choices):
        new = sorted({(i, tuple(spans)) for i in pending for spans in choices(model, lexicon, examples[i])} - tried)
        tried.update(new)
        for (i, _), found in zip(new, _fill(model, lexicon, [(examples[i], spans) for i, spans in new])):
            best[i] = max([best[i], *((score(lexicon, examples[i], each), each.edits) for each in found)])
        pending = [i for i in pending if best[i][0] < _GOOD]
    return [best[i][1] if i in best else [] for i in range(len(examples))]


def _unwanted(lexicon: Lexicon, example: Example) -> np.ndarray:
    """How far each word speaks against the wanted style."""
    return lexicon.markers.word_strengths(example.words, lexicon.markers.rival(*example), example.label)


def needs_rewriting(lexicon: Lexicon, example: Example) -> bool:
    styled = np.linalg.norm(_unwanted(lexicon, example).clip(0)) > _STYLED
    return bool(styled and lexicon.markers.margin(*example) < _ALREADY)


def _marked(lexicon: Lexicon, example: Example) -> list[int]:
    strengths = _unwanted(lexicon, example)
    return blanks.strongest(strengths, min(_CUT, _CLEAR / strengths.max()))


def _first_choices(model: StyleModel, lexicon: Lexicon, example: Example) -> Iterator[list[Span]]:
    yield blanks.over(model, example.words, _marked(lexicon, example), blanks.room(model.buckets[-1]))


def _further_choices(model: StyleModel, lexicon: Lexicon, example: Example) -> Iterator[list[Span]]:
    strongest, *others = _marked(lexicon, example)
    yield [(strongest, strongest + 1)]
    if strongest and words.is_lexical(example.words[strongest - 1]):
        yield blanks.over(model, example.words, [strongest, strongest - 1, *others], blanks.room(model.buckets[-1]))
    at = _best_gap(lexicon, example)
    if at and len(blanks.blanked(model, *example, [(at, at)])) <= model.buckets[-1]:
        yield [(at, at)]


def _best_gap(lexicon: Lexicon, example: Example) -> int | None:
    """Only between two words: at either end, a fill would be a phrase tacked onto a copy."""
    rival, gains = lexicon.markers.rival(*example), {}
    for at, (a, b) in enumerate(itertools.pairwise(example.words), 1):
        if words.is_lexical(a) and words.is_lexical(b) and (bridges := lexicon.between(a, b)):
            made = lexicon.markers.of([f"{a} {word}" for word in bridges])
            made += lexicon.markers.of([f"{word} {b}" for word in bridges]) - lexicon.markers.of([f"{a} {b}"])
            gains[at] = (made[:, example.label] - made[:, rival]).max()
    return max(gains, key=gains.__getitem__, default=None)


def _fill(model: StyleModel, lexicon: Lexicon, attempts: Sequence[Attempt]) -> list[list[Candidate]]:
    def steering(rows: Sequence[int]) -> np.ndarray:
        chosen = [attempts[row] for row in rows]
        old = [[key for first, end in spans for key in example.words[first:end]] for example, spans in chosen]
        leaning = lexicon.leanings[[example.label for example, _ in chosen]]
        near = np.stack([lexicon.direction(keys) for keys in old]) @ lexicon.directions.T
        return lexicon.barred + _STEERING * leaning + _NEARNESS * near * (4 * leaning).clip(0, 1)

    def limit(count: int) -> int:
        # Where tokens are bytes, one word may take all the room there is.
        return _TOKENS_PER_BLANK * count + 1 if model.has_subwords else blanks.room(model.buckets[-1]) + 1

    marks = blanks.sentinels(model)
    requests = [
        seq2seq.Request(blanks.blanked(model, *example, spans), marks[len(spans)], limit(len(spans)))
        for example, spans in attempts
    ]
    decoded = seq2seq.decode(model, requests, limit(blanks.MOST), (marks[0],), steering)
    return [
        [
            Candidate([Edit(*span, text) for span, text in zip(spans, texts)], log_probability)
            for tokens, log_probability in beams
            if (texts := blanks.read_fills(model, tokens, len(spans))) is not None
        ]
        for (_, spans), beams in zip(attempts, decoded)
    ]


def score(lexicon: Lexicon, example: Example, candidate: Candidate) -> float:
    after = Example(words.edited(example.words, candidate.edits), example.label)
    if not any(map(words.is_lexical, after.words)):
        return -np.inf
    strengths, written = _unwanted(lexicon, example), [words.keys(edit.text) for edit in candidate.edits]
    changed, content, likeness = 0, 0, 0.0
    for (first, end, _), new in zip(candidate.edits, written):
        old = example.words[first:end]
        lost, added = [key for key in old if key not in new], [key for key in new if key not in old]
        changed += max(len(lost), len(added))
        content += sum(key in lost and strength < _FAINT for key, strength in zip(old, strengths[first:end]))
        content += max(0, len(new) - len(old))
        if lost and added:
            likeness += lexicon.direction(lost) @ lexicon.direction(added) - _UNRELATED
    filled = list(itertools.chain(*written))
    terms = Terms(
        style=-np.logaddexp(0, _SURE - lexicon.markers.margin(*after)),
        fluency=candidate.log_probability,
        likeness=likeness,
        changed=changed,
        content=content,
        mixed=(_unwanted(lexicon, after) - _FAINT).clip(0).sum(),
        repeated=len(filled)
        - len(set(filled))
        + sum(a == b and a in filled for a, b in itertools.pairwise(after.words)),
    )
    return float(np.dot(_WEIGHTS, terms))
