"""The rewriter on the user's own pairs. Markers learn to tell the two sides apart, and help to select an output."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from dam_jax.data.disk import stored
from dam_jax.data.text import sentences, words
from dam_jax.errors import InputError
from dam_jax.style import casing, seq2seq
from dam_jax.style.casing import Casing
from dam_jax.style.classifiers import markers
from dam_jax.style.classifiers.markers import Markers
from dam_jax.style.model import ModelSpec, StyleModel, TextForm
from dam_jax.style.records import Example, Outcome, Proposal, Proposer, is_truncated, keepable
from dam_jax.style.rewriter import decoding, student
from dam_jax.style.rewriter.student import PairSettings

_SEEN_FILE = "pairs.json"
_USUAL_SHARE = 0.95  # this quantile of the training texts' sentence counts is rewritten at once
_WHOLE_SHARE = 0.99  # this quantile of the words that training pairs lose sets what a rewrite may lose
_MAX_TOKENS = 512  # for each side of a pair, unless `buckets` has a longer length
_MARKER_EXAMPLES = 50_000  # the maximum number of pairs that the markers are fitted on
_MORE_WORDS_LOST = 2  # a rewrite may lose this many words more than the training pairs do
_STYLE_WEIGHT = 2.0  # the weight of the markers' log-probability of the wanted label, beside the model's
# If the model prefers to copy, these thresholds on the markers' probability of the wanted label tell why.
_HAS_OTHER_STYLE, _HAS_WANTED_STYLE = 0.1, 0.7


class SeenPairs(NamedTuple):
    """Statistics of the training pairs. The fields are stored keys."""

    wanted_labels: list[int]  # those that some pair led to
    sentences: int  # the usual maximum number of sentences in a text
    longest: int = 0  # in tokens
    words_lost: int | None = None  # the usual maximum number of source words that a rewrite lacks; None in older runs


@dataclasses.dataclass(frozen=True)
class PairState(seq2seq.BackboneState):
    markers: Markers  # they tell whether a rewrite has reached the wanted style
    seen: SeenPairs
    casing: Casing | None


Model = StyleModel[PairSettings, PairState]


def save(state: PairState, run: epath.Path) -> None:
    seq2seq.save_backbone(state.backbone, run)
    markers.save(state.markers, run)
    (run / _SEEN_FILE).write_text(json.dumps(state.seen._asdict()))
    casing.save(state.casing, run)


def load(run: epath.Path) -> PairState:
    seen = stored.validated(run / _SEEN_FILE, SeenPairs)
    return PairState(seq2seq.load_backbone(run), markers.load(run), seen, casing.load(run))


def text_form(model: Model) -> TextForm:
    seen = model.state.seen
    return student.text_form(model)._replace(
        longest_pair=seen.longest, sentences_at_once=seen.sentences, writable_labels=seen.wanted_labels
    )


def init(spec: ModelSpec[PairSettings], name: str, sources: Sequence[Sequence[Example]], seed: int) -> Model:
    backbone, no_markers = seq2seq.new_backbone(spec.system_settings, name, seed), markers.empty(len(spec.labels))
    model = spec.with_state(PairState(backbone, no_markers, SeenPairs([], sentences=1), Casing()))
    return fit_shots(model, [example for examples in sources for example in examples]) if sources else model


def fit_shots(model: Model, examples: Sequence[Example]) -> Model:
    """Updates the statistics and refits the markers, with their present weights as the prior."""
    pairs = [example for example in examples if example.own_label != example.label]
    if not pairs:
        raise InputError('loss = "pairs" needs pairs: rows with "to" and "references", or source and target columns')
    chosen = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))[:_MARKER_EXAMPLES]]
    sides = [(each.words, each.own_label) for each in chosen] + [(each.target, each.label) for each in chosen]
    texts, labels = zip(*dict.fromkeys((tuple(sentence), label) for sentence, label in sides))
    sentence_counts = [max(1, len(sentences.starts(" ".join(pair.words)))) for pair in pairs]
    lost = [words_lost(pair.words, pair.target) for pair in pairs]
    seen = SeenPairs(
        wanted_labels=sorted({*model.state.seen.wanted_labels, *(pair.label for pair in pairs)}),
        sentences=max(model.state.seen.sentences, int(np.quantile(sentence_counts, _USUAL_SHARE))),
        longest=max(model.state.seen.longest, _longest(model, examples)),
        words_lost=max(model.state.seen.words_lost or 0, math.ceil(np.quantile(lost, _WHOLE_SHARE))),
    )
    fitted = markers.fit(texts, labels, model.state.markers, keepable(examples))
    written = [side for each in chosen for side in ((each.text, each.own_label or 0), (each.target_text, each.label))]
    learned_casing = model.state.casing and casing.learned(written, model.state.casing)
    return model.with_state(PairState(model.state.backbone, fitted, seen, learned_casing))


def _longest(model: Model, examples: Sequence[Example]) -> int:
    cased = model.state.casing is not None
    sides = [words.keys(text, cased) for each in examples for text in (each.text, each.target_text)]
    lengths = seq2seq.lengths(model, sides)
    positions = getattr(model.state.backbone.config, "max_length", None)  # T5's relative positions have no limit
    limit = min(_MAX_TOKENS, positions - decoding.EXTRA_LENGTH - 8) if positions else _MAX_TOKENS
    if max(lengths) > max((limit, *(model.system_settings.buckets or ()))):
        opening = " ".join(sides[int(np.argmax(lengths))])[:40]
        raise InputError(f"the pair with {opening!r} has {max(lengths)} tokens, and the limit is {limit}; split it")
    return max(lengths)


def proposer(model: Model) -> Proposer:
    decoder = decoding.Decoder(model)
    return lambda examples: [_outcome(model, each, own) for each, own in zip(examples, decoder.outputs(examples))]


def words_lost(source: Sequence[str], rewrite: Sequence[str]) -> int:
    return (Counter(filter(words.is_lexical, words.lowered(source))) - Counter(words.lowered(rewrite))).total()


def _is_whole(model: Model, source: Sequence[str], output: Sequence[str]) -> bool:
    """Whether an output keeps enough words. On unfamiliar text a model drops words without losing confidence."""
    if (usual := model.state.seen.words_lost) is None:
        return not is_truncated(source, output)
    return words_lost(source, output) <= usual + _MORE_WORDS_LOST


def _outcome(model: Model, example: Example, outputs: Sequence[decoding.Output]) -> Outcome:
    if not decoding.has_words(example):
        return Outcome("no_style")
    whole = [output for output in outputs if _is_whole(model, example.words, output.words)]
    style_of = model.state.markers.log_probabilities
    styled = [(output, style_of(words.lowered(output.words))[example.label]) for output in whole]
    ranked = sorted(styled, key=lambda each: -each[0].log_probability - _STYLE_WEIGHT * each[1])
    may_copy = example.own_label is None and ranked and not ranked[0][0].edits
    if may_copy and (chance := math.exp(ranked[0][1])) > _HAS_OTHER_STYLE:
        return Outcome("already" if chance >= _HAS_WANTED_STYLE else "no_style")
    proposals = [Proposal(output.edits, math.exp(style + output.per_token)) for output, style in ranked if output.edits]
    return Outcome("rewritten" if proposals else "failed", proposals)
