"""ATM as Li et al. (2022) wrote it: copy the sentence, and make a frozen discriminator see the other style.

The discriminator reads the decoder's states, not its tokens, so the model can satisfy it while still copying its
input. That is why this is not the default. The paper leaves the pooling and the hidden width open: here they are
the mean over tokens, and the model's width.

With the `gumbel` ablation it reads token embeddings instead: the sentence's own in stage 1, and afterwards a
Gumbel-softmax sample at each teacher-forced position.
"""

import difflib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dam_jax.data import words
from dam_jax.models.encoder_decoder import EncoderDecoder
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems import seq2seq
from dam_jax.style.systems.interface import Example, Losses, System, ablated
from dam_jax.style.systems.seq2seq import Pairs

_LAYERS = 4
_GUMBEL_TEMPERATURE = 0.5


class Batch(NamedTuple):
    kept: Pairs  # under the prefix of the sentence's own label
    flipped: Pairs  # under another's
    label: np.ndarray
    wanted: np.ndarray


def init_discriminator(width: int, labels: int, key: jax.Array) -> dict[str, jax.Array]:
    critic = {}
    for layer, shape in enumerate(itertools.pairwise([width] * _LAYERS + [labels])):
        critic[f"kernel_{layer}"] = jax.nn.initializers.he_normal()(jax.random.fold_in(key, layer), shape, jnp.float32)
        critic[f"bias_{layer}"] = jnp.zeros(shape[1], jnp.float32)
    return critic


def losses(net: EncoderDecoder, settings: Settings) -> Losses:
    def classify(critic: Any, states: jax.Array, target: Any, label: Any) -> jax.Array:
        hidden = states.mean(1, where=(target != net.config.pad_id)[..., None])
        for layer in range(_LAYERS):
            hidden = (jax.nn.relu(hidden) if layer else hidden) @ critic[f"kernel_{layer}"] + critic[f"bias_{layer}"]
        return optax.softmax_cross_entropy_with_integer_labels(hidden, label).mean()

    def pretrain(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        states, target = seq2seq.states(net, params, batch.kept, key), batch.kept.target
        copying = seq2seq.negative_log_likelihood(net, params, states, target)
        read = jnp.take(params["embedding"], target, axis=0) if settings.gumbel else states
        telling = classify(critic, lax.stop_gradient(read), target, batch.label)
        return settings.reconstruction * copying + settings.discriminator * telling

    def rec(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        states = seq2seq.states(net, params, batch.kept, key)
        return seq2seq.negative_log_likelihood(net, params, states, batch.kept.target)

    def style(params: Any, batch: Batch, key: jax.Array, critic: Any) -> jax.Array:
        read = seq2seq.states(net, params, batch.flipped, key)
        if settings.gumbel:
            logits: Any = net.apply({"params": params}, read, method="logits")
            noisy = logits + jax.random.gumbel(key, logits.shape, logits.dtype)
            read = jax.nn.softmax(noisy / _GUMBEL_TEMPERATURE) @ params["embedding"]
        return classify(critic, read, batch.flipped.target, batch.wanted)

    return Losses(pretrain, *ablated(rec, style, settings))


def _init(model: StyleModel, backbone: str, domains: Sequence[Sequence[Example]], seed: int) -> StyleModel:
    model = seq2seq.with_backbone(model, backbone, seed)
    return model._replace(
        critic=init_discriminator(model.backbone.config.width, len(model.labels), jax.random.key(seed))
    )


def _batch(
    model: StyleModel, examples: Sequence[Example], domain: int, length: int, rng: np.random.Generator, alike: bool
) -> Batch:
    bodies = [seq2seq.tokens(model, example.words) for example in examples]
    label = np.array([example.label for example in examples], np.int32)
    wanted = (label + rng.integers(1, len(model.labels), len(label), np.int32)) % len(model.labels)
    target = seq2seq.pad(model, [[*body, model.backbone.config.end_id] for body in bodies], length)

    def under(labels: np.ndarray) -> Pairs:
        return Pairs(seq2seq.pad(model, [seq2seq.source(model, *pair) for pair in zip(labels, bodies)], length), target)

    return Batch(under(label), under(wanted), label, wanted)


def _rewrite(model: StyleModel, examples: Sequence[Example]) -> list[list[words.Edit]]:
    end, length = model.backbone.config.end_id, model.buckets[-1] + 8
    sources = [seq2seq.source(model, label, seq2seq.tokens(model, keys)) for keys, label in examples]
    decoded = seq2seq.decode(model, [seq2seq.Request(source, end, length) for source in sources], length)
    texts = [model.backbone.tokenizer.decode(found[0].tokens) if found else None for found in decoded]
    return [_differences(example.words, words.keys(text)) if text else [] for example, text in zip(examples, texts)]


def _differences(before: list[str], after: list[str]) -> list[words.Edit]:
    """Only those to real words: the tokenizer drops or respells much else, which must not count as a rewrite."""
    return [
        words.Edit(first, end, " ".join(after[new_first:new_end]))
        for kind, first, end, new_first, new_end in difflib.SequenceMatcher(None, before, after, False).get_opcodes()
        if kind != "equal" and all(map(words.is_lexical, before[first:end]))
    ]


SYSTEM = System(
    init=_init,
    meet=lambda model, shots: model,
    lengths=seq2seq.lengths,
    select=lambda model, examples: list(examples),
    batch=_batch,
    losses=lambda model: losses(seq2seq.network(model, training=True), model.settings),
    rewriter=lambda model: functools.partial(_rewrite, model),
)
