"""The student's settings, batches and losses, which are the same whether its pairs are given or distilled."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from pydantic import PositiveFloat

from dam_jax import models
from dam_jax.style import casing, seq2seq
from dam_jax.style.losses import Losses, TokenPairs
from dam_jax.style.model import StyleModel, TextForm
from dam_jax.style.records import Example
from dam_jax.style.seq2seq import Batch
from dam_jax.style.system_settings import Schedule

_GROUP = 8  # sentences; in a plain step, one of them also enters the rec loss
_REC_SHARE = 1 / _GROUP  # and this is that loss's weight
_MAX_EPOCHS, _MIN_STEPS, _MAX_STEPS, _MAX_CPU_STEPS = 8, 10, 50_000, 1500  # the last take two cores an hour
# The probabilities that a lower-case pair gets capitals, and then that a word inside it does. The last is for
# one-letter words, since many languages capitalise one, such as "I".
_CAPITALS_CHANCE, _INNER_CHANCE, _ONE_LETTER_CHANCE = 0.6, 0.01, 0.5
_FEW_PAIRS = 100


class PairSettings(seq2seq.Seq2SeqSettings):
    SCHEDULE: ClassVar[Schedule] = Schedule(group=_GROUP, averages=True)
    MIN_SCORE: ClassVar[float] = 0.1

    learning_rate: PositiveFloat = 5e-4

    def max_steps(self, rows: int) -> int:
        limit = _MAX_CPU_STEPS if jax.default_backend() == "cpu" else _MAX_STEPS
        return min(max(math.ceil(_MAX_EPOCHS * rows / self.batch_size), _MIN_STEPS), limit)


def text_form(model: StyleModel) -> TextForm:
    form = seq2seq.text_form(model, with_subwords=(16, 24, 32, 48))
    return form._replace(casing=model.state.casing, style_words=model.state.markers.clear_words)


def with_capitals(model: seq2seq.Model, pairs: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    """A corpus that is all in lower case would teach the model to drop capitals, so some of its pairs get them."""
    if model.text_form.casing is None or not casing.is_lost([*each.words, *each.target] for each in pairs):
        return list(pairs)

    def capitalised(pair: Example) -> Example:
        kept = sorted(set(pair.words) & set(pair.target))
        chances = [_ONE_LETTER_CHANCE if casing.is_one_capital(word) else _INNER_CHANCE for word in kept]
        chosen = set(itertools.compress(kept, rng.random(len(kept)) < chances))
        source, target = (
            [
                casing.with_initial_capital(word) if word in chosen or not place else word
                for place, word in enumerate(side)
            ]
            for side in (pair.words, pair.target)
        )
        return pair._replace(words=source, target=target)

    if len(pairs) < _FEW_PAIRS:  # each is then needed in both spellings
        return [*pairs, *map(capitalised, pairs)]
    return [capitalised(pair) if rng.random() < _CAPITALS_CHANCE else pair for pair in pairs]


def hub_model(learned: Any) -> models.Pretrained:
    return learned.backbone if learned.casing else seq2seq.with_lower_casing(learned.backbone)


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
