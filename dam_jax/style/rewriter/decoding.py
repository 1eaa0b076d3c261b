"""The rewriter's decoding: a beam search over whole texts, whose outputs become edits to the source."""

import functools
import itertools
import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dam_jax.data.text import words
from dam_jax.data.text.words import Edit
from dam_jax.models.decoding import Shortlist, shortlisted
from dam_jax.style import seq2seq
from dam_jax.style.model import StyleModel
from dam_jax.style.records import Example, changes
from dam_jax.style.rewriter import repeated_marks

_LEFT_ALONE = ("So", "Pi", "Pf")  # Unicode's categories of emoji, and of opening and closing quotes
# The search is limited to a shortlist: the vocabulary's first tokens, those of the training text, and those of the
# batch's sources. It is padded to a multiple of this size, so that a new batch seldom compiles again.
_COMMON_TOKENS = 4096
_COMMON_CASED_TOKENS = 12_288
EXTRA_LENGTH = 4  # tokens by which a rewrite may exceed its source's bucket
_MIN_REPEAT_LENGTH = 4  # in letters; shorter words, such as "and", are often repeated

Penalties = Mapping[str, float]  # in nats, by word


class Output(NamedTuple):
    """One decoded text."""

    words: list[str]
    edits: list[Edit]  # that turn the source into it; none for a copy
    log_probability: float
    per_token: float  # the same, divided by its length

    @property
    def repeats(self) -> int:
        """How many of its new words occur in it more than once."""
        new_words = {word for edit in self.edits for word in edit.text.split() if len(word) >= _MIN_REPEAT_LENGTH}
        return sum(self.words.count(word) > 1 for word in new_words)


class Decoder:
    """Decodes each example in its wanted style, with `beams` beams or else the setting's."""

    def __init__(self, model: StyleModel, beams: int | None = None) -> None:
        self._model, self._beams = model, beams
        seen_words = [feature for feature in model.state.markers.rows if " " not in feature]
        common = _COMMON_CASED_TOKENS if _is_cased(model) else _COMMON_TOKENS
        seen_words += [word.capitalize() for word in seen_words] if _is_cased(model) else []
        self._is_listed = np.arange(model.state.backbone.config.vocab_size) < common
        self._is_listed[[model.state.backbone.config.end_id, *seq2seq.tokens(model, seen_words)]] = True

    def outputs(self, examples: Sequence[Example], penalties: Sequence[Penalties] = ()) -> list[list[Output]]:
        """Each example's distinct outputs, best first. An output that changes its source's numbers is dropped.

        An example's `penalties` steer the search away from some words, and do not enter an output's log-probability.
        """
        readable = [_readable_positions(self._model, example.words) for example in examples]
        shown = [
            Example(repeated_marks.shortened([example.words[position] for position in positions]), example.label)
            for example, positions in zip(examples, readable)
        ]
        return [
            _outputs(self._model, example.words, positions, hypotheses)
            for example, positions, hypotheses in zip(examples, readable, self._search(shown, penalties))
        ]

    def _shortlist(self, sources: Sequence[seq2seq.Tokens]) -> Shortlist:
        is_needed = self._is_listed.copy()
        is_needed[list(itertools.chain(*sources))] = True
        count = math.ceil(is_needed.sum() / _COMMON_TOKENS) * _COMMON_TOKENS
        tokens = np.sort(np.argsort(~is_needed, kind="stable")[:count]).astype(np.int32)
        network = seq2seq.network(self._model, training=False)
        return shortlisted(network, self._model.state.backbone.params, tokens)

    def _logit_bias(self, shortlist: np.ndarray, penalties: Sequence[Penalties], rows: Sequence[int]) -> np.ndarray:
        """Penalises each word's first token, or its next if the first is only a space."""
        backbone = self._model.state.backbone
        bias = np.zeros((len(rows), backbone.config.vocab_size), np.float32)
        for own, row in zip(bias, rows):
            for word, penalty in penalties[row].items():
                tokens = seq2seq.tokens(self._model, [word])
                own[[token for token in tokens if backbone.tokenizer.decode([token]).strip()][:1]] = -penalty
        return bias[:, shortlist]

    def _search(self, examples: Sequence[Example], penalties: Sequence[Penalties]) -> list[list[seq2seq.Hypothesis]]:
        """Searches bucket by bucket, since a search's time grows with its length limit."""
        model, end = self._model, self._model.state.backbone.config.end_id
        sources = [seq2seq.source(model, each.label, seq2seq.tokens(model, each.words)) for each in examples]
        shortlist = self._shortlist(sources)
        bucket_of = np.searchsorted(model.buckets, [len(source) for source in sources])
        is_worded = np.array([has_words(example) for example in examples], bool)
        hypotheses: list[list[seq2seq.Hypothesis]] = [[] for _ in examples]
        for bucket, length in enumerate(model.buckets):
            own, limit = np.flatnonzero((bucket_of == bucket) & is_worded), length + EXTRA_LENGTH
            requests = [seq2seq.Request(sources[number], end, limit) for number in own]
            logit_bias = None
            if penalties:
                logit_bias = functools.partial(
                    self._logit_bias, np.asarray(shortlist.tokens), [penalties[int(n)] for n in own]
                )
            decoded = seq2seq.decode(model, requests, limit, logit_bias=logit_bias, among=shortlist, beams=self._beams)
            for number, found in zip(own, decoded):
                hypotheses[number] = found
        return hypotheses


def _is_cased(model: seq2seq.Model) -> bool:
    return model.text_form.casing is not None


def has_words(example: Example) -> bool:
    return any(map(words.is_lexical, example.words))


def _readable_positions(model: seq2seq.Model, sentence: Sequence[str]) -> list[int]:
    """The model never sees an emoji, a curly quote or a word that its tokenizer cannot spell, so those stay."""
    decode = model.state.backbone.tokenizer.decode

    def is_readable(word: str) -> bool:
        is_spelled = words.keys(decode(seq2seq.tokens(model, [word])), _is_cased(model)) == [word]
        return is_spelled and unicodedata.category(word[0]) not in _LEFT_ALONE

    return [position for position, word in enumerate(sentence) if is_readable(word)]


def numbers(sentence: Sequence[str]) -> list[str]:
    return sorted(word for word in sentence if any(map(str.isdigit, word)))


def _outputs(
    model: seq2seq.Model, source: Sequence[str], positions: Sequence[int], hypotheses: Sequence[seq2seq.Hypothesis]
) -> list[Output]:
    shown, cased = [source[position] for position in positions], _is_cased(model)
    by_wording: dict[tuple[str, ...], Output] = {}
    for tokens, log_probability in hypotheses:
        written = repeated_marks.restored(shown, words.keys(model.state.backbone.tokenizer.decode(tokens), cased))
        if any(map(words.is_lexical, written)) and numbers(written) == numbers(shown):
            edits = _edits(shown, positions, written)
            per_token = log_probability / (len(tokens) + 1)
            output = Output(words.edited(source, edits, cased), edits, log_probability, per_token)
            by_wording.setdefault(tuple(written), output)
    return list(by_wording.values())


def _edits(shown: Sequence[str], positions: Sequence[int], written: Sequence[str]) -> list[Edit]:
    """The edits from the words that the model read, at `positions` in the source, to those that it wrote."""
    edits = []
    for first, end, new_first, new_end in changes(shown, written):
        text = " ".join(written[new_first:new_end])
        if first == end:
            at = positions[first - 1] + 1 if first else positions[0]
            edits.append(Edit(at, at, text))
        else:
            edits.append(Edit(positions[first], positions[first] + 1, text))
            edits += [Edit(position, position + 1, "") for position in positions[first + 1 : end]]
    return edits
