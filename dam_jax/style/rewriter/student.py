"""How the pair system learns: T5 writes each pair's target, and markers learn to tell the two sides apart."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dam_jax import models
from dam_jax.data.text import sentences, words
from dam_jax.errors import InputError
from dam_jax.style import casing, seq2seq
from dam_jax.style.classifiers import markers
from dam_jax.style.losses import Losses, TokenPairs
from dam_jax.style.model import ModelSpec
from dam_jax.style.records import Example, Schedule, keepable
from dam_jax.style.rewriter import writing
from dam_jax.style.rewriter.given_pairs import choosing
from dam_jax.style.rewriter.given_pairs.state import Model, PairSettings, PairState, SeenPairs
from dam_jax.style.seq2seq import Batch

_GROUP = 8  # sentences; in a plain step, one of them also enters the rec loss
_REC_SHARE = 1 / _GROUP  # and this is that loss's weight
_USUAL_SHARE = 0.95  # of the training texts have at most as many sentences as are rewritten at once
_WHOLE_SHARE = 0.99  # of the training pairs lose at most as many words as a rewrite may
_MOST_TOKENS = 512  # of a pair's side, unless `buckets` has room for more
_MARKER_EXAMPLES = 50_000  # the most that the markers read
_MOST_PASSES, _LEAST_STEPS, _MOST_STEPS, _MOST_STEPS_ON_A_CPU = 8, 10, 50_000, 1500  # the last take two cores an hour
# That a pair in lower case gets capitals, and then that a word inside it does. Many languages have one of one letter.
_CAPITALS_CHANCE, _INNER_CHANCE, _ONE_LETTER_CHANCE = 0.6, 0.01, 0.5
_FEW_PAIRS = 100


def most_steps(rows: int, settings: PairSettings) -> int:
    most = _MOST_STEPS_ON_A_CPU if jax.default_backend() == "cpu" else _MOST_STEPS
    return min(max(math.ceil(_MOST_PASSES * rows / settings.batch_size), _LEAST_STEPS), most)


SCHEDULE = Schedule(group=_GROUP, averages=True, most_steps=most_steps)


def init(spec: ModelSpec[PairSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    backbone, no_markers = seq2seq.new_backbone(spec.system_settings, name, seed), markers.empty(len(spec.labels))
    model = spec.with_state(PairState(backbone, no_markers, SeenPairs([], sentences=1), casing.Casing()))
    return fit_shots(model, [example for examples in sources for example in examples]) if sources else model


def fit_shots(model: Model, examples: Sequence[Example]) -> Model:
    """What the model knew is the markers' prior."""
    pairs = [example for example in examples if example.own_label != example.label]
    if not pairs:
        raise InputError('loss = "pairs" needs pairs: rows with "to" and "references", or source and target columns')
    chosen = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))[:_MARKER_EXAMPLES]]
    sides = [(each.words, each.own_label) for each in chosen] + [(each.target, each.label) for each in chosen]
    texts, labels = zip(*dict.fromkeys((tuple(sentence), label) for sentence, label in sides))
    sentence_counts = [max(1, len(sentences.starts(" ".join(pair.words)))) for pair in pairs]
    lost = [choosing.words_lost(pair.words, pair.target) for pair in pairs]
    seen = SeenPairs(
        wanted_labels=sorted({*model.state.seen.wanted_labels, *(pair.label for pair in pairs)}),
        sentences=max(model.state.seen.sentences, int(np.quantile(sentence_counts, _USUAL_SHARE))),
        longest=max(model.state.seen.longest, _longest(model, examples)),
        words_lost=max(model.state.seen.words_lost or 0, math.ceil(np.quantile(lost, _WHOLE_SHARE))),
    )
    fitted = markers.fit(texts, labels, model.state.markers, keepable(examples))
    written = [side for each in chosen for side in ((each.text, each.own_label or 0), (each.target_text, each.label))]
    habits = model.state.casing and casing.learned(written, model.state.casing)
    return model.with_state(PairState(model.state.backbone, fitted, seen, habits))


def _longest(model: Model, examples: Sequence[Example]) -> int:
    cased = model.state.casing is not None
    sides = [words.keys(text, cased) for each in examples for text in (each.text, each.target_text)]
    lengths = seq2seq.lengths(model, sides)
    positions = getattr(model.state.backbone.config, "max_length", None)  # a T5's have no end
    most = min(_MOST_TOKENS, positions - writing.ROOM_TO_GROW - 8) if positions else _MOST_TOKENS
    if max(lengths) > max((most, *(model.system_settings.buckets or ()))):
        opening = " ".join(sides[int(np.argmax(lengths))])[:40]
        raise InputError(f"the pair with {opening!r} has {max(lengths)} tokens, and the limit is {most}; cut it up")
    return max(lengths)


def with_capitals(model: seq2seq.Model, pairs: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    """A corpus that is all in lower case would teach the model to drop capitals, so some of its pairs get them."""
    if model.system.casing(model) is None or not casing.is_lost([*each.words, *each.target] for each in pairs):
        return list(pairs)

    def capitalised(pair: Example) -> Example:
        kept = sorted(set(pair.words) & set(pair.target))
        chances = [_ONE_LETTER_CHANCE if casing.is_one_capital(word) else _INNER_CHANCE for word in kept]
        chosen = set(itertools.compress(kept, rng.random(len(kept)) < chances))
        source, target = (
            [casing.opened(word) if word in chosen or not place else word for place, word in enumerate(side)]
            for side in (pair.words, pair.target)
        )
        return pair._replace(words=source, target=target)

    if len(pairs) < _FEW_PAIRS:  # each is then needed in both spellings
        return [*pairs, *map(capitalised, pairs)]
    return [capitalised(pair) if rng.random() < _CAPITALS_CHANCE else pair for pair in pairs]


def hub_model(learned: Any) -> models.Pretrained:
    return learned.backbone if learned.casing else seq2seq.with_lower_casing(learned.backbone)


def default_buckets(model: seq2seq.Model) -> tuple[int, ...]:
    return (16, 24, 32, 48) if model.state.backbone.has_subwords else (128,)


def _token_pairs(model: seq2seq.Model, examples: Sequence[Example], length: int) -> TokenPairs:
    end = model.state.backbone.config.end_id
    sources = [seq2seq.source(model, each.label, seq2seq.tokens(model, each.words)) for each in examples]
    targets = [[*seq2seq.tokens(model, each.target), end] for each in examples]
    return TokenPairs(seq2seq.pad(model, sources, length), seq2seq.pad(model, targets, length))


def batch(
    model: seq2seq.Model,
    examples: Sequence[Example],
    domain: int,
    length: int,
    rng: np.random.Generator,
    same_shapes: bool,
) -> Batch:
    copied = examples if same_shapes else examples[: math.ceil(_REC_SHARE * len(examples))]
    already_rewritten = [example._replace(words=list(example.target)) for example in copied]
    return Batch(rec=_token_pairs(model, already_rewritten, length), style=_token_pairs(model, examples, length))


def losses(model: seq2seq.Model) -> Losses:
    return seq2seq.likelihood_losses(model, rec_weight=_REC_SHARE)
