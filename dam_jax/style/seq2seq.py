"""What the systems on T5 or BART share: their settings, words as tokens, and batched decoding."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Int
from pydantic import Field
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from dam_jax import models
from dam_jax.models import decoding
from dam_jax.models.frozen import overlap
from dam_jax.models.parts.encoder_decoder import EncoderDecoder
from dam_jax.style.losses import Losses, TokenPairs, ablated, sequence_loss, summed
from dam_jax.style.model import StyleModel, TextForm, Weights
from dam_jax.style.system_settings import AblationSettings, MetaSettings, Probability, StrategyName

MAX_BEAMS = 64
KINDS = ("t5", "bart")
_FOLDER = "model"
_MIN_STYLE_SHARE = 0.1  # a word with this share of the strongest marker's strength is no name
# Batch sizes for decoding, by the minimum number of waiting requests. Few sizes mean few compilations, and the small
# one keeps a single line cheap.
_BATCH_SIZES = {256: 64, 9: 24, 0: 4}

Tokens = list[int]


class Seq2SeqSettings(AblationSettings, MetaSettings):
    DEFAULT_MODELS: ClassVar[Mapping[str, str]] = {"cpu": "t5-small", "paper": "t5-base"}
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            "learning_rate": 1e-5,
            "meta_learning_rate": 1e-5,
            "inner_lr": 1e-4,
            "pretrain_steps": 100_000,
            "meta_steps": 100_000,
            "checkpoint_every": 5000,
        }
    }

    strategy: StrategyName = "daml"
    dropout: Probability = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    beams: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 4
    pretrained: bool = True  # False keeps the model's shape and tokenizer, with random weights


@dataclasses.dataclass(frozen=True)
class BackboneState:
    """The base of every such system's state. Gradient steps train the backbone."""

    backbone: models.Pretrained

    @property
    def weights(self) -> Weights:
        return Weights(self.backbone.params, critic={})

    def with_weights(self, weights: Weights) -> Self:
        return dataclasses.replace(self, backbone=self.backbone._replace(params=weights.params))


Model = StyleModel[Seq2SeqSettings, BackboneState]


def new_backbone(settings: Seq2SeqSettings, name: str, seed: int) -> models.Pretrained:
    backbone = models.load(name, seed, kinds=KINDS)
    return backbone if settings.pretrained else backbone.with_random_weights(seed)


def save_backbone(backbone: models.Pretrained, run: epath.Path) -> None:
    models.save(backbone, run / _FOLDER)


def load_backbone(run: epath.Path) -> models.Pretrained:
    if not (run / _FOLDER).is_dir():  # or the path would be taken for a name on the hub
        raise FileNotFoundError(f"its {_FOLDER} folder is missing")
    return models.load(str(run / _FOLDER), kinds=KINDS)


def with_lower_casing(backbone: models.Pretrained) -> models.Pretrained:
    """With a tokenizer that spells text as training did: in lower case, with straight apostrophes."""
    tokenizer = Tokenizer.from_str(backbone.tokenizer.to_str())
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace("’", "'"), *own])
    return backbone._replace(tokenizer=tokenizer)


def with_opening_space(backbone: models.Pretrained) -> models.Pretrained:
    """Makes BART's tokenizer add a space before a text's first word, as training did."""
    if backbone.kind != "bart" or not isinstance(backbone.tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        return backbone
    tokenizer = Tokenizer.from_str(backbone.tokenizer.to_str())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=True)])
    return backbone._replace(tokenizer=tokenizer)


def text_form(model: Model, with_subwords: Sequence[int] = (16, 24, 32)) -> TextForm:
    buckets = with_subwords if model.state.backbone.has_subwords else (128,)
    return TextForm(functools.partial(lengths, model), buckets, common_words=functools.partial(_common_words, model))


def _common_words(model: Model) -> Callable[[str], bool] | None:
    """A test for words that are no names: those that carry some style, or are a single token in lower case."""
    markers, backbone = getattr(model.state, "markers", None), model.state.backbone
    if not backbone.has_subwords:
        return markers and markers.rows.__contains__
    styled = markers.clear_words(_MIN_STYLE_SHARE) if markers else set()
    return lambda word: word in styled or len(tokens(model, [word])) == 1


def operand_dtype(model: Model) -> Any:
    dtype = model.system_settings.dtype
    return None if dtype == "float32" else jnp.dtype(dtype)


def network(model: Model, training: bool) -> EncoderDecoder:
    dropout = model.system_settings.dropout if training else 0.0
    return model.state.backbone.network(dropout=dropout, dtype=operand_dtype(model))


class Batch(NamedTuple):
    rec: TokenPairs
    style: TokenPairs


def likelihood_losses(model: Model, rec_weight: float) -> Losses:
    """For a system whose two losses are each the likelihood of their own half of a `Batch`."""
    settings, loss = model.system_settings, sequence_loss(network(model, training=True))

    def rec(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        return rec_weight * loss(params, batch.rec, key)

    def style(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        return loss(params, batch.style, key)

    rec_loss, style_loss = ablated(rec, style, settings.reconstruction, settings.discriminator)
    return Losses(pretrain=summed(rec_loss, style_loss), rec=rec_loss, style=style_loss)


@functools.lru_cache(maxsize=2**17)
def _word_tokens(tokenizer: Tokenizer, word: str, needs_space: bool) -> Tokens:
    # The models were trained on "good." and never on "good .", so closing punctuation loses the space before it.
    is_closing = word in ".,!?;:)"
    spelled = " " + word if needs_space and not is_closing else word
    ids = tokenizer.encode(spelled, add_special_tokens=False).ids
    drops_space = is_closing and len(ids) > 1 and not tokenizer.decode(ids[:1]).strip()
    return ids[1:] if drops_space else ids


def tokens(model: Model, words: Sequence[str]) -> Tokens:
    """Word by word, so that text which spells a special token stays text."""
    backbone = model.state.backbone
    needs_space = backbone.kind == "bart"  # T5's tokenizer adds its own
    return [token for word in words for token in _word_tokens(backbone.tokenizer, word, needs_space)]


def source(model: Model, label: int, body: Tokens) -> Tokens:
    """What the encoder reads: the label's name, a colon, and the body."""
    backbone = model.state.backbone
    opening = [backbone.config.begin_id] if backbone.kind == "bart" else []
    return [*opening, *tokens(model, [model.labels[label], ":"]), *body, backbone.config.end_id]


def lengths(model: Model, sentences: Sequence[Sequence[str]]) -> list[int]:
    """In tokens, with the most that `source` adds."""
    added = max(len(source(model, label, [])) for label in range(len(model.labels)))
    return [added + len(tokens(model, sentence)) for sentence in sentences]


def pad(model: Model, rows: Sequence[Tokens], length: int) -> Int[np.ndarray, "batch length"]:
    padded = np.full((len(rows), length), model.state.backbone.config.pad_id, np.int32)
    for row, values in zip(padded, rows):
        row[: len(values)] = values
    return padded


class Request(NamedTuple):
    source: Tokens
    stop: int  # a token that ends the answer, as the end token does
    limit: int  # on the answer's tokens


class Hypothesis(NamedTuple):
    tokens: Tokens  # without the one that ended it
    log_probability: float


def decode(
    model: Model,
    requests: Sequence[Request],
    length: int,
    opening: tuple[int, ...] = (),
    logit_bias: Callable[[Sequence[int]], np.ndarray] | None = None,
    among: decoding.Shortlist | None = None,
    beams: int | None = None,
) -> list[list[Hypothesis]]:
    """Each request's finished beams, best first. `logit_bias` maps a batch's request numbers to their biases."""
    backbone, beams = model.state.backbone, beams or model.system_settings.beams
    search = functools.partial(
        decoding.beam_search, network(model, training=False), backbone.params, opening=opening, among=among
    )

    def search_batch(batch: tuple[list[int], int]) -> decoding.Decoded:
        numbers, size = batch
        longest, repeated = requests[numbers[0]], np.resize(numbers, size).tolist()
        width = next(bucket for bucket in model.buckets if bucket >= len(longest.source))
        sources = pad(model, [requests[i].source for i in repeated], width)
        stops = np.array([requests[i].stop for i in repeated], np.int32)
        bias = logit_bias(repeated) if logit_bias else None
        mask = sources != backbone.config.pad_id
        return search(sources, mask, length, beams, stops, np.int32(longest.limit), bias)

    batches = _decoding_batches(requests)
    hypotheses: list[list[Hypothesis]] = [[] for _ in requests]
    for (numbers, _), decoded in zip(batches, overlap.fetched(search_batch, batches)):
        for row, number in enumerate(numbers):
            hypotheses[number] = _finished(decoded, row, ends=(backbone.config.end_id, requests[number].stop))
    return hypotheses


def _decoding_batches(requests: Sequence[Request]) -> list[tuple[list[int], int]]:
    """Each batch's request numbers, longest source first, and the size to pad it to."""
    order = sorted(range(len(requests)), key=lambda i: (requests[i].limit, -len(requests[i].source)))
    batches = []
    # A batch shares its limit, so that no answer depends on what else is in it.
    for _, group in itertools.groupby(order, lambda i: requests[i].limit):
        waiting = list(group)
        while waiting:
            size = next(size for min_count, size in _BATCH_SIZES.items() if len(waiting) >= min_count)
            batches.append((waiting[:size], size))
            waiting = waiting[size:]
    return batches


def _finished(decoded: decoding.Decoded, row: int, ends: tuple[int, int]) -> list[Hypothesis]:
    hypotheses = []
    for beam, score, finished in zip(decoded.tokens[row], decoded.log_probability[row], decoded.finished[row]):
        if finished and np.isfinite(score):
            hypotheses.append(Hypothesis(beam[: np.isin(beam, ends).argmax()].tolist(), float(score)))
    return hypotheses
