"""Distils pairs: chooses sentences, has the teacher draft rewrites, and keeps the best draft that passes the filter.

1. Unless the user has given pairs, two short rounds on the clearest sentences find few-shot demonstrations.
2. Every chosen sentence gets a greedy draft. A direction that mostly failed in those rounds comes last.
3. While the budget lasts, sentences without a good draft get sampled ones.

Every draft is cached. A resumed run repeats all of this, and asks the teacher only for drafts that the cache lacks.
"""

import functools
import itertools
import logging
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dam_jax.data import sampling
from dam_jax.data.text import words
from dam_jax.style import casing, records
from dam_jax.style.records import DraftCache, DraftKey, Example
from dam_jax.style.rewriter.distillation import filtering, style_margins, teacher
from dam_jax.style.rewriter.distillation.filtering import DraftScore
from dam_jax.style.rewriter.distillation.state import Model
from dam_jax.style.rewriter.distillation.teacher import Task, Teacher
from dam_jax.training import progress

_log = logging.getLogger(__name__)

_BOOTSTRAP_ROUNDS, _BOOTSTRAP_SENTENCES, _DEMONSTRATIONS = 2, 16, 5  # the last two are per direction
_SAMPLED_DRAFTS = 3
ATTEMPTS = range(-_BOOTSTRAP_ROUNDS, 1 + _SAMPLED_DRAFTS)  # of a `DraftKey`: bootstrap rounds, greedy (0), then sampled
_MIN_RELATIVE_PASS_RATE = 1 / 3  # a direction is failing if its pass rate is below this share of its opposite's
_FIRST_DRAFT_SHARE = 0.85  # the share of the budget for greedy drafts, if there are that many sentences
_READ_PER_DRAFT = 2  # the classifier scores this many candidate sentences for each such draft
_SHORT = 14  # in words; longer sentences come last, since their drafts cost more and fail more often
_MIN_STYLE = 0.35  # a sentence with a smaller margin for its own label comes last too
_MAX_NEUTRAL_MARGIN = 0.25  # a sentence whose margin is nearer to zero has no style
_IDENTITY_SHARE = 0.2  # the number of such sentences that are trained on, relative to the distilled pairs
_MIN_TO_REVERSE = 0.45  # reversing a draft with a smaller margin would teach the model to find style in plain facts
_GOOD_QUALITY = 2.0  # a draft of lower quality is kept, but its sentence gets another attempt
_STYLED_WORD = 0.3  # in the markers' log-odds
_DESCRIBING_WORDS = 8
_SPACE_BEFORE_A_MARK = re.compile(r" (?=[.,!?;:)](?:\s|$|[.!?])|n't\b|'\w{1,2}\b)")  # as a tokenised corpus has it

Direction = tuple[int, int]  # from one label to another


class _Sentence(NamedTuple):
    domain: int
    request: Example  # with the wanted label, and its own
    text: str
    keeps_case: bool  # False in a corpus that has lost its capitals
    margin: float  # for its own label

    @property
    def as_read(self) -> str:
        return self.text if self.keeps_case else casing.with_initial_capital(self.text)

    @property
    def direction(self) -> Direction:
        return self.request.own_label or 0, self.request.label


class _Pair(NamedTuple):
    sentence: _Sentence
    draft: str
    words: list[str]
    score: DraftScore


def distil_pairs(
    model: Model, domains: Sequence[Sequence[Example]], cache: DraftCache, seed: int
) -> list[list[Example]]:
    """Each domain's pairs, in both directions, with the user's own and some sentences that need no rewrite."""
    budget, rng = model.system_settings.drafts or 0, np.random.default_rng(seed)
    share = math.ceil(_FIRST_DRAFT_SHARE * budget / len(domains))
    read = [_read(model, number, examples, _READ_PER_DRAFT * share, rng) for number, examples in enumerate(domains)]
    given = [[each for each in examples if each.target] for examples in domains]
    best = _Drafting(model, cache, seed, budget).best_pairs(read, share, list(itertools.chain(*given)))
    distilled = [[pair for pair in best.values() if pair.sentence.domain == number] for number in range(len(domains))]
    return list(map(functools.partial(_to_train_on, model), given, distilled, read))


def _to_train_on(
    model: Model, given: Sequence[Example], distilled: Sequence[_Pair], read: Sequence[_Sentence]
) -> list[Example]:
    both_directions = itertools.chain(*map(_both_directions, distilled))
    return [*given, *map(_reversed, given), *both_directions, *_identity_pairs(model, read, distilled)]


def _read(
    model: Model, domain: int, examples: Sequence[Example], limit: int, rng: np.random.Generator
) -> list[_Sentence]:
    """Up to `limit` unpaired sentences with their margins, in random order, short ones first, with labels balanced."""
    paired = {tuple(side) for each in examples if each.target for side in (each.words, each.target)}
    distinct = {tuple(each.words): each for each in examples if any(map(words.is_lexical, each.words))}
    unpaired = [each for spelling, each in distinct.items() if spelling not in paired]
    shuffled = sorted((unpaired[n] for n in rng.permutation(len(unpaired))), key=lambda e: max(len(e.words), _SHORT))
    picked = [shuffled[number] for number in sampling.by_turns([each.label for each in shuffled])[:limit]]
    wanted = records.other_labels(np.array([each.label for each in picked], np.int32), len(model.labels), rng)
    keeps_case = model.state.casing is not None and not casing.is_lost(each.words for each in picked)
    return [
        _Sentence(domain, Example(each.words, int(to), (), each.label), _detokenised(each.text), keeps_case, margin)
        for each, to, margin in zip(picked, wanted, style_margins.of_sentences(model, picked).tolist())
    ]


def _chosen(read: Sequence[Sequence[_Sentence]], share: int, last: Container[Direction] = ()) -> list[_Sentence]:
    """`share` sentences of each domain, with the labels balanced. Those in the directions `last` come last."""
    chosen = []
    for own in read:
        ordered = sorted(own, key=lambda each: each.margin < _MIN_STYLE)
        by_turns = [ordered[number] for number in sampling.by_turns([each.direction[0] for each in ordered])]
        chosen += sorted(by_turns, key=lambda each: each.direction in last)[:share]
    return chosen


def _detokenised(text: str) -> str:
    """On one line, and spaced as a person would write it."""
    return _SPACE_BEFORE_A_MARK.sub("", " ".join(text.split()))


def _reversed(pair: Example) -> Example:
    """The opposite direction. Its target is human text, with words that no teacher would have chosen."""
    return Example(list(pair.target), pair.own_label or 0, pair.words, pair.label)


def _both_directions(pair: _Pair) -> list[Example]:
    forward = pair.sentence.request._replace(target=pair.words)
    return [forward, _reversed(forward)] if pair.score.margin >= _MIN_TO_REVERSE else [forward]


def _identity_pairs(model: Model, read: Sequence[_Sentence], distilled: Sequence[_Pair]) -> list[Example]:
    """Pairs that teach copying a sentence with no style. Corpora have many, labelled after their documents."""
    paired = {pair.sentence.text for pair in distilled}
    plain = [each.request for each in read if abs(each.margin) <= _MAX_NEUTRAL_MARGIN and each.text not in paired]
    unmarked = [each for each in plain if style_margins.against(model, each).max() < style_margins.CLEAR_WORD]
    return [
        Example(each.words, label, each.words, label)
        for each in unmarked[: int(_IDENTITY_SHARE * len(distilled))]
        for label in (each.label, each.own_label or 0)
    ]


def _description(model: Model, label: int) -> str:
    """The style's name in the prompt. A label such as "1" says nothing, so its strongest markers describe it."""
    name = dict(model.system_settings.styles).get(model.labels[label], model.labels[label])
    if any(map(str.isalpha, name)):
        return name
    known, margins = model.state.markers.word_margins(label)
    strongest = np.argsort(-margins)[:_DESCRIBING_WORDS]
    return f"in the style of words such as {', '.join(known[row] for row in strongest)}"


class _Drafting:
    def __init__(self, model: Model, cache: DraftCache, seed: int, budget: int) -> None:
        self._model, self._cache, self._seed, self._left = model, cache, seed, budget
        self._teacher = Teacher(model.system_settings.teacher or "")
        self._best: dict[tuple[int, str], _Pair] = {}  # by domain and text
        self._given: dict[Direction, list[tuple[str, str]]] = defaultdict(list)
        self._to_ask = budget  # the progress bar leaves out cached drafts, so that its time estimate holds
        self._bar = progress.bar()
        self._line = self._bar.add_task("drafts", total=budget, note="", visible=False)

    def best_pairs(
        self, read: Sequence[Sequence[_Sentence]], share: int, given: Sequence[Example]
    ) -> dict[tuple[int, str], _Pair]:
        if not (sentences := _chosen(read, share)):
            return {}
        for pair in given:
            texts = _detokenised(pair.text), _detokenised(pair.target_text)
            self._given[pair.own_label or 0, pair.label].append(texts)
        _log.info("%s drafts rewrites of %d sentences", self._teacher.name, len(sentences))
        with self._bar:
            sentences = _chosen(read, share, last=self._failing_directions(self._find_demonstrations(sentences)))
            directions = {each.direction for each in sentences}
            demonstrations = {direction: self._demonstrations(direction) for direction in directions}
            for attempt in range(ATTEMPTS.stop):
                lacking = [each for each in sentences if self._quality(each) < _GOOD_QUALITY]
                # A sentence with a clear style is the likeliest to be flipped at another attempt.
                ordered = sorted(lacking, key=lambda each: (self._quality(each) > -math.inf, -each.margin))
                self._round(ordered if attempt else lacking, attempt, demonstrations)
            self._bar.update(self._line, total=self._to_ask - self._left)
        _log.info("%d of them have a draft that passed", len(self._best))
        return self._best

    def _quality(self, sentence: _Sentence) -> float:
        pair = self._best.get((sentence.domain, sentence.text))
        return pair.score.quality if pair else -math.inf

    def _find_demonstrations(self, sentences: Sequence[_Sentence]) -> list[_Sentence]:
        """Returns the sentences tried. They are from the clearer half, since the very clearest are all alike."""
        by_direction, tried = _grouped([each for each in sentences if not self._given_for(each.direction)]), []
        count = min(_BOOTSTRAP_SENTENCES, self._left // (4 * _BOOTSTRAP_ROUNDS * max(len(by_direction), 1)))
        for number in range(_BOOTSTRAP_ROUNDS):
            clear = []
            for own in by_direction.values():
                usual = np.median([each.margin for each in own])
                clear += [each for each in own if each.margin >= usual][number * count :][:count]
            demonstrations = {direction: self._demonstrations(direction) for direction in by_direction}
            self._round(clear, number - _BOOTSTRAP_ROUNDS, demonstrations)
            tried += clear
        return tried

    def _failing_directions(self, tried: Sequence[_Sentence]) -> set[Direction]:
        """A teacher may refuse to write a style, such as an offensive one. Reversed pairs then teach that direction."""
        passed = {
            direction: np.mean([self._quality(each) > -math.inf for each in own])
            for direction, own in _grouped(tried).items()
            if len(own) >= _BOOTSTRAP_SENTENCES
        }
        return {each for each, rate in passed.items() if rate < _MIN_RELATIVE_PASS_RATE * passed.get(each[::-1], 0)}

    def _given_for(self, direction: Direction) -> list[tuple[str, str]]:
        return self._given[direction] or [(new, old) for old, new in self._given[direction[::-1]]]

    def _demonstrations(self, direction: Direction) -> list[tuple[str, str]]:
        """The prompt's few-shot examples: the user's pairs, or the best drafts that each change different words."""
        if given := self._given_for(direction):
            return sorted(given, key=lambda pair: max(len(pair[0].split()), _SHORT))[:_DEMONSTRATIONS]
        demonstrations, used = [], set[str]()
        for pair in sorted(self._best.values(), key=lambda pair: -pair.score.quality):
            changed = set(words.lowered(pair.words)) ^ set(words.lowered(pair.sentence.request.words))
            if direction in (pair.sentence.direction, pair.sentence.direction[::-1]) and used.isdisjoint(changed):
                texts = pair.sentence.as_read, pair.draft
                demonstrations.append(texts if direction == pair.sentence.direction else texts[::-1])
                used |= changed
        return demonstrations[:_DEMONSTRATIONS]

    def _round(
        self, sentences: Sequence[_Sentence], attempt: int, demonstrations: dict[Direction, list[tuple[str, str]]]
    ) -> None:
        sentences = sentences[: self._left]
        self._left -= len(sentences)
        keys = [DraftKey(each.text, self._model.labels[each.request.label], attempt) for each in sentences]
        missing = [each for each, key in zip(sentences, keys) if key not in self._cache]
        self._to_ask -= len(sentences) - len(missing)
        self._bar.update(self._line, total=self._to_ask, visible=True if missing else None)
        for direction, own in _grouped(missing).items():
            old_style, new_style = (_description(self._model, label) for label in direction)
            task = Task(old_style, new_style, demonstrations[direction])
            alike, size = sorted(own, key=lambda each: self._teacher.length(each.text)), teacher.BATCH_SIZE
            for first in range(0, len(alike), size):
                self._ask(task, alike[first : first + size], attempt)
        self._filter(sentences, [self._cache[key] for key in keys])

    def _ask(self, task: Task, sentences: Sequence[_Sentence], attempt: int) -> None:
        texts, to = [each.as_read for each in sentences], self._model.labels[sentences[0].request.label]
        stream = zlib.crc32(f"{attempt} {to} {texts[0]}".encode())
        key = jax.random.fold_in(jax.random.key(self._seed), stream) if attempt > 0 else None
        drafts = self._teacher.drafts(task, texts, [self._word_bias(*each) for each in zip(sentences, texts)], key)
        self._cache.add({DraftKey(each.text, to, attempt): draft for each, draft in zip(sentences, drafts)})
        self._bar.advance(self._line, len(sentences))

    def _word_bias(self, sentence: _Sentence, text: str) -> teacher.WordBias:
        spelled = words.keys(text, cased=True)
        strengths = style_margins.against(self._model, Example(spelled, sentence.request.label))
        return teacher.WordBias(
            keep=list(itertools.compress(spelled, strengths < _STYLED_WORD)),
            avoid=list(itertools.compress(spelled, strengths > style_margins.CLEAR_WORD)),
        )

    def _filter(self, sentences: Sequence[_Sentence], drafts: Sequence[str]) -> None:
        written = [words.keys(draft, each.keeps_case) for each, draft in zip(sentences, drafts)]
        examples = [each.request._replace(target=own) for each, own in zip(sentences, written)]
        for sentence, draft, own, score in zip(sentences, drafts, written, filtering.scores(self._model, examples)):
            if score and score.quality > self._quality(sentence):
                self._best[sentence.domain, sentence.text] = _Pair(sentence, draft, own, score)
        self._bar.update(self._line, note=f"{len(self._best)} pairs")


def _grouped(sentences: Sequence[_Sentence]) -> dict[Direction, list[_Sentence]]:
    by_direction = defaultdict(list)
    for sentence in sentences:
        by_direction[sentence.direction].append(sentence)
    return dict(sorted(by_direction.items()))
