"""What the five comparison systems share: batches of words, reconstruction, and turning tokens back into edits."""

import difflib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from dam_jax.data import words
from dam_jax.models import layers
from dam_jax.models.recurrent import END, PAD, Recurrent, RecurrentConfig
from dam_jax.style import vocabulary
from dam_jax.style.model import StyleModel
from dam_jax.style.systems.interface import TARGET, Example, Losses, Schedule, System
from dam_jax.style.vocabulary import HIDDEN, UNKNOWN

_SOURCES_SHARE = 0.5  # of the vocabulary; the rest waits for the target
_DECODE_ROWS, _ROOM_TO_GROW = 64, 4

# (params, critic, tokens, wanted label, domain, length of the answer, allowed words) -> tokens
Transfer = Callable[[Any, Any, Array, Array, Array, int, Bool[Array, " word"]], Array]


class Batch(NamedTuple):
    tokens: Int[Any, "batch length"]
    noisy: Int[Any, "batch length"]  # what the encoder reads in reconstruction
    label: Int[Any, " batch"]
    wanted: Int[Any, " batch"]
    domain: Int[Any, ""]


def recurrent_config(model: StyleModel, code: int, attends: bool) -> RecurrentConfig:
    settings = model.settings
    return RecurrentConfig(settings.vocabulary, settings.embedding, settings.hidden, code, attends)


def new_params(module: Any, key: Array, *inputs: Any) -> dict[str, Any]:
    """By default the module takes tokens, labels and a domain."""
    inputs = inputs or (jnp.ones((1, 1), int), jnp.zeros(1, int), jnp.zeros((), int))
    return jax.jit(module.init)(key, *inputs)["params"]


def reconstruction(logits: Float[Array, "batch length word"], tokens: Array) -> Float[Array, ""]:
    """Per word."""
    return layers.cross_entropy(logits, tokens).mean(where=tokens != PAD)


def classification(logits: Float[Array, "batch label"], label: Array) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean()


def greedy(network: Recurrent) -> Transfer:
    def transfer(params: Any, critic: Any, tokens: Array, wanted: Array, domain: Array, *limits: Any) -> Array:
        net = network.bind({"params": params})
        reading = net.read(tokens)
        return net.greedy(reading, net.first_state(reading.last, wanted, domain), *limits)

    return transfer


def system(
    weights: Callable[[StyleModel, int, Array], tuple[Any, Any]],
    losses: Callable[[StyleModel], Losses],
    transfer: Callable[[StyleModel], Transfer],
    meta_learns: bool = True,
) -> System:
    """`weights(model, domains, key)` gives new params and a new critic. The last of the domains is the target."""

    def init(model: StyleModel, name: str, sources: Sequence[Sequence[Example]], seed: int) -> StyleModel:
        params, critic = weights(model, len(sources) + 1, jax.random.key(seed))
        sentences = (example.words for examples in sources for example in examples)
        known = vocabulary.empty().extended(sentences, int(_SOURCES_SHARE * model.settings.vocabulary))
        return model._replace(backbone=known._replace(params=params), critic=critic)

    return System(
        init=init,
        meet=_meet,
        lengths=lambda model, sentences: [len(sentence) + 1 for sentence in sentences],
        select=lambda model, examples: [each for each in examples if any(map(words.is_lexical, each.words))],
        batch=_batch,
        losses=losses,
        rewriter=lambda model: functools.partial(_rewrite, model, jax.jit(transfer(model), static_argnums=5)),
        schedule=Schedule(group=32, adapt_epochs=10, least_adapt_steps=30, most_adapt_steps=1500, averages=True),
        meta_learns=meta_learns,
    )


def _meet(model: StyleModel, shots: Sequence[Example]) -> StyleModel:
    known = model.backbone.extended((example.words for example in shots), model.settings.vocabulary)
    return model._replace(backbone=known._replace(has_target=True))


def _padded(model: StyleModel, examples: Sequence[Example], length: int) -> np.ndarray:
    padded = np.full((len(examples), length), PAD, np.int32)
    for row, example in zip(padded, examples):
        row[: len(example.words) + 1] = [*model.backbone.tokens(example.words), END]
    return padded


def _batch(
    model: StyleModel, examples: Sequence[Example], domain: int, length: int, rng: np.random.Generator, alike: bool
) -> Batch:
    settings, tokens = model.settings, _padded(model, examples, length)
    is_word = tokens > END
    # Lample et al.'s (2018) noise: a word moves at most `word_shuffle` places.
    order = np.argsort(np.arange(length) + np.where(is_word, rng.random(tokens.shape), 1) * (settings.word_shuffle + 1))
    noisy = np.where(is_word & (rng.random(tokens.shape) < settings.word_dropout), HIDDEN, tokens)
    label = np.array([example.label for example in examples], np.int32)
    wanted = (label + rng.integers(1, len(model.labels), len(label), np.int32)) % len(model.labels)
    return Batch(tokens, np.take_along_axis(noisy, order, 1), label, wanted, np.array(domain, np.int32))


def _rewrite(model: StyleModel, transfer: Transfer, examples: Sequence[Example]) -> list[list[words.Edit]]:
    known, length, found = model.backbone, model.buckets[-1], list[list[words.Edit]]()
    spelled, domain = list(known.numbers), jnp.array(TARGET if known.has_target else 0)
    numbers = jnp.arange(model.settings.vocabulary)
    allowed = (numbers < len(spelled)) & (numbers != PAD) & (numbers != HIDDEN)
    for first in range(0, len(examples), _DECODE_ROWS):
        chunk = examples[first : first + _DECODE_ROWS]
        filled = list(itertools.islice(itertools.cycle(chunk), _DECODE_ROWS))
        inputs = jnp.array(_padded(model, filled, length)), jnp.array([example.label for example in filled])
        written = transfer(known.params, model.critic, *inputs, domain, length + _ROOM_TO_GROW, allowed)
        for example, row in zip(chunk, written.tolist()):
            answer = list(itertools.takewhile(lambda token: token != END, row))
            found.append(edits(example.words, known.tokens(example.words), answer, spelled))
    return found


def edits(keys: Sequence[str], before: list[int], after: list[int], spelled: Sequence[str]) -> list[words.Edit]:
    """From the tokens `before` to those `after`. A word outside the vocabulary always stays where it is."""
    if not any(token != UNKNOWN and words.is_lexical(key) for key, token in zip(keys, before)):
        return []
    found = []
    for kind, first, end, *span in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        new = after[slice(*span)]
        cuts = [first - 1, *(i for i in range(first, end) if before[i] == UNKNOWN), end] if kind != "equal" else []
        for left, right in itertools.pairwise(cuts):
            count = len(new) if right == end else right - left - 1
            text = " ".join(spelled[token] for token in new[:count] if token != UNKNOWN)
            new = new[count + 1 :]  # less what was written in the unknown word's place
            if text or right > left + 1:
                found.append(words.Edit(left + 1, right, text))
    return found
