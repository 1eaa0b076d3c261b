"""How the pair system learns: T5 writes each pair's target, and markers learn to tell the two sides apart."""

import math
from collections.abc import Sequence

import numpy as np

from dam_jax.data.text import sentences
from dam_jax.errors import InputError
from dam_jax.style.losses import Losses, TokenPairs
from dam_jax.style.model import ModelSpec
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.infill import markers
from dam_jax.style.systems.interface import Example, Schedule, keepable
from dam_jax.style.systems.pairs import choosing, writing
from dam_jax.style.systems.pairs.state import Model, PairSettings, PairState, SeenPairs
from dam_jax.style.systems.seq2seq import Batch

_GROUP = 8  # sentences; in a plain step, one of them also enters the rec loss
_REC_SHARE = 1 / _GROUP  # and this is that loss's weight
_USUAL_SHARE = 0.95  # of the training texts have at most as many sentences as are rewritten at once
_WHOLE_SHARE = 0.99  # of the training pairs lose at most as many words as a rewrite may
_MOST_TOKENS = 512  # of a pair's side, unless `buckets` has room for more
_MARKER_EXAMPLES = 50_000  # the most that the markers read


def _pretrain_steps(rows: int, batch_size: int) -> int:
    """One pass over the rows, within what two CPU cores do in an hour."""
    return min(max(math.ceil(rows / batch_size), 30), 1200)


SCHEDULE = Schedule(group=_GROUP, averages=True, pretrain_steps=_pretrain_steps)


def init(spec: ModelSpec[PairSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    backbone = seq2seq.new_backbone(spec.system_settings, name, seed)
    model = spec.with_state(PairState(backbone, markers.empty(len(spec.labels)), SeenPairs([], sentences=1)))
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
    return model.with_state(PairState(model.state.backbone, fitted, seen))


def _longest(model: Model, examples: Sequence[Example]) -> int:
    sides = [side for each in examples for side in (each.words, each.target)]
    lengths = seq2seq.lengths(model, sides)
    positions = getattr(model.state.backbone.config, "max_length", None)  # a T5's have no end
    most = min(_MOST_TOKENS, positions - writing.ROOM_TO_GROW - 8) if positions else _MOST_TOKENS
    if max(lengths) > max((most, *(model.system_settings.buckets or ()))):
        opening = " ".join(sides[int(np.argmax(lengths))])[:40]
        raise InputError(f"the pair with {opening!r} has {max(lengths)} tokens, and the limit is {most}; cut it up")
    return max(lengths)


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
