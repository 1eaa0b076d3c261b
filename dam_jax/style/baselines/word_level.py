"""What the five comparison systems share: whole words as tokens, denoising reconstruction, and greedy decoding.

Their default settings were tuned on Yelp dev. The preset "paper" has the authors' sizes and learning rates, and needs
an accelerator.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax.data.text import words
from dam_jax.models.parts import layers
from dam_jax.models.parts.layers import AnyArray
from dam_jax.models.recurrent import END, PAD
from dam_jax.models.weights import tensor_files
from dam_jax.style.baselines import vocabulary
from dam_jax.style.baselines.vocabulary import HIDDEN, UNKNOWN
from dam_jax.style.losses import Losses
from dam_jax.style.model import Files, ModelSpec, StyleModel, System, TextForm, Weights
from dam_jax.style.records import TARGET, Example, Proposer, changes, keepable, other_labels, unscored
from dam_jax.style.system_settings import AblationSettings, BatchSize, Buckets, Probability, Schedule

_SOURCES_SHARE = 0.5  # the sources' share of the vocabulary; the rest is reserved for the target's words
_DECODING_BATCH = 64
_EXTRA_LENGTH = 4  # words by which a rewrite may exceed the longest bucket
_BACKBONE_FOLDER, _CRITIC_FILE = "model", "discriminator.safetensors"

VocabularySize = Annotated[int, Field(ge=16)]


class WordSettings(AblationSettings):
    FIXED: ClassVar[tuple[str, ...]] = ("vocabulary", "embedding", "hidden")
    SCHEDULE: ClassVar[Schedule] = Schedule(
        group=32, adapt_epochs=10, min_adapt_steps=30, max_adapt_steps=1500, averages=True
    )

    batch_size: BatchSize = 64
    buckets: Buckets | None = (10, 16, 26)
    learning_rate: PositiveFloat = 2e-3
    warmup_steps: NonNegativeInt = 50
    checkpoint_every: PositiveInt = 1000

    vocabulary: VocabularySize = 4000
    embedding: Annotated[int, Field(gt=0, multiple_of=4)] = 128
    hidden: PositiveInt = 192
    word_dropout: Probability = 0.15
    word_shuffle: NonNegativeInt = 0


class WordState(NamedTuple):
    backbone: vocabulary.WordModel
    critic: dict[str, Any]  # the discriminators or classifiers

    @property
    def weights(self) -> Weights:
        return Weights(self.backbone.params, self.critic)

    def with_weights(self, weights: Weights) -> "WordState":
        return WordState(self.backbone._replace(params=weights.params), weights.critic)


Model = StyleModel[WordSettings, WordState]
SettingsT = TypeVar("SettingsT", bound=WordSettings)

# (weights, tokens, wanted labels, domain, length of the answer, which words are allowed) -> tokens
Transfer = Callable[[Weights, Array, Array, Array, int, Bool[Array, " word"]], Array]


class Batch(NamedTuple):
    tokens: Int[AnyArray, "*batch length"]
    noisy: Int[AnyArray, "*batch length"]  # what the encoder reads in reconstruction
    label: Int[AnyArray, " *batch"]
    wanted: Int[AnyArray, " *batch"]
    domain: Int[AnyArray, "..."]


def new_params(module: Any, key: Array, *inputs: Any) -> dict[str, Any]:
    return jax.jit(module.init)(key, *inputs)["params"]


def reconstruction_loss(logits: Float[Array, "batch length word"], tokens: Array) -> Float[Array, ""]:
    """The mean cross-entropy per word."""
    return layers.cross_entropy(logits, tokens).mean(where=tokens != PAD)


def classification_loss(logits: Float[Array, "batch label"], label: Array) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean()


def system(
    settings_type: type[SettingsT],
    new_weights: Callable[[ModelSpec[SettingsT], int, Array], Weights],
    losses: Callable[[StyleModel[SettingsT, WordState]], Losses],
    transfer: Callable[[StyleModel[SettingsT, WordState]], Transfer],
) -> System:
    """Builds a word-level system. `new_weights` takes the spec, the number of domains (target last), and a key."""

    def init(
        spec: ModelSpec[SettingsT], name: str, sources: Sequence[Sequence[Example]], seed: int
    ) -> StyleModel[SettingsT, WordState]:
        sentences = (example.words for examples in sources for example in examples)
        size = int(_SOURCES_SHARE * spec.system_settings.vocabulary)
        backbone = vocabulary.empty().extended(sentences, size, keepable(sources[0] if sources else []))
        weights = new_weights(spec, len(sources) + 1, jax.random.key(seed))
        return spec.with_state(WordState(backbone._replace(params=weights.params), weights.critic))

    def proposer(model: StyleModel[SettingsT, WordState]) -> Proposer:
        return unscored(functools.partial(_rewrite, model, jax.jit(transfer(model), static_argnums=4)))

    return System(
        settings_type=settings_type,
        init=init,
        fit_shots=_extend_vocabulary,
        text_form=lambda model: TextForm(lambda sentences: [len(sentence) + 1 for sentence in sentences]),
        select=lambda model, examples: [each for each in examples if any(map(words.is_lexical, each.words))],
        batch=_batch,
        losses=losses,
        proposer=proposer,
        files=Files(_save, _load),
    )


def _save(state: WordState, run: epath.Path) -> None:
    vocabulary.save(state.backbone, run / _BACKBONE_FOLDER)
    tensor_files.write(state.critic, run / _CRITIC_FILE)


def _load(run: epath.Path) -> WordState:
    return WordState(vocabulary.load(run / _BACKBONE_FOLDER), tensor_files.read(run / _CRITIC_FILE))


def _extend_vocabulary(
    model: StyleModel[SettingsT, WordState], shots: Sequence[Example]
) -> StyleModel[SettingsT, WordState]:
    sentences = (shot.words for shot in shots)
    backbone = model.state.backbone.extended(sentences, model.system_settings.vocabulary, keepable(shots))
    return model.with_state(model.state._replace(backbone=backbone._replace(has_target=True)))


def _padded(model: Model, examples: Sequence[Example], length: int) -> np.ndarray:
    padded = np.full((len(examples), length), PAD, np.int32)
    for row, example in zip(padded, examples):
        row[: len(example.words) + 1] = [*model.state.backbone.tokens(example.words), END]
    return padded


def _noisy(tokens: np.ndarray, settings: WordSettings, rng: np.random.Generator) -> np.ndarray:
    """The noise of Lample et al. (2018): word dropout, and a shuffle by at most `word_shuffle` positions."""
    is_word = tokens > END
    jitter = np.where(is_word, rng.random(tokens.shape), 1) * (settings.word_shuffle + 1)
    order = np.argsort(np.arange(tokens.shape[1]) + jitter)
    is_hidden = is_word & (rng.random(tokens.shape) < settings.word_dropout)
    return np.take_along_axis(np.where(is_hidden, HIDDEN, tokens), order, 1)


def _batch(
    model: Model, examples: Sequence[Example], domain: int, length: int, rng: np.random.Generator, same_shapes: bool
) -> Batch:
    tokens = _padded(model, examples, length)
    noisy = _noisy(tokens, model.system_settings, rng)
    label = np.array([example.label for example in examples], np.int32)
    return Batch(tokens, noisy, label, other_labels(label, len(model.labels), rng), np.array(domain, np.int32))


def _rewrite(model: Model, transfer: Transfer, examples: Sequence[Example]) -> list[list[words.Edit]]:
    backbone, length = model.state.backbone, model.buckets[-1]
    spellings, domain = list(backbone.numbers), jnp.array(TARGET if backbone.has_target else 0)
    numbers = jnp.arange(model.system_settings.vocabulary)
    allowed = (numbers < len(spellings)) & (numbers != PAD) & (numbers != HIDDEN)
    all_edits = []
    for first in range(0, len(examples), _DECODING_BATCH):
        chunk = examples[first : first + _DECODING_BATCH]
        repeated = list(itertools.islice(itertools.cycle(chunk), _DECODING_BATCH))
        tokens, wanted = jnp.array(_padded(model, repeated, length)), jnp.array([each.label for each in repeated])
        written = transfer(model.state.weights, tokens, wanted, domain, length + _EXTRA_LENGTH, allowed)
        for example, row in zip(chunk, written.tolist()):
            answer = list(itertools.takewhile(lambda token: token != END, row))
            all_edits.append(edits(example.words, backbone.tokens(example.words), answer, spellings))
    return all_edits


def edits(sentence: Sequence[str], before: list[int], after: list[int], spellings: Sequence[str]) -> list[words.Edit]:
    """The edits that turn the tokens `before` into `after`. An out-of-vocabulary word always stays where it is."""
    if not any(token != UNKNOWN and words.is_lexical(word) for word, token in zip(sentence, before)):
        return []
    found = []
    for first, end, new_first, new_end in changes(before, after):
        # Unknown words divide a changed span into parts, which take the new tokens in order.
        unplaced = after[new_first:new_end]
        unknown_places = [place for place in range(first, end) if before[place] == UNKNOWN]
        for left, right in itertools.pairwise([first - 1, *unknown_places, end]):
            old_count = right - left - 1
            count = len(unplaced) if right == end else old_count
            text = " ".join(spellings[token] for token in unplaced[:count] if token != UNKNOWN)
            unplaced = unplaced[count + 1 :]  # skips the token that was decoded in the unknown word's place
            if text or old_count:
                found.append(words.Edit(left + 1, right, text))
    return found
