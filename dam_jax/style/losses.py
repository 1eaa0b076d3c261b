"""The losses of style transfer with T5 or BART, as pure functions that `dam_jax.meta` can differentiate twice."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from dam_jax import models
from dam_jax.models.parts import layers
from dam_jax.models.parts.encoder_decoder import EncoderDecoder
from dam_jax.models.parts.layers import AnyArray

__all__ = ["AtmBatch", "Losses", "TokenPairs", "atm_losses", "init_discriminator", "sequence_loss", "tokenize_pairs"]

Loss = Callable[[Any, Any, Array, Any], Array]  # (params, batch, key, critic) -> scalar

_DISCRIMINATOR_LAYERS = 4
_GUMBEL_TEMPERATURE = 0.5


class TokenPairs(NamedTuple):
    """What the encoder reads and what the decoder should write, padded with the model's `pad_id`."""

    source: Int[AnyArray, "*batch source"]
    target: Int[AnyArray, "*batch target"]


class Losses(NamedTuple):
    """A system's losses, each a function `(params, batch, key, critic) -> scalar`."""

    pretrain: Loss
    """The loss of stage 1. It trains the critic too."""
    rec: Loss
    """The reconstruction loss, which keeps the content."""
    style: Loss
    """The loss that asks for the wanted style. Later stages minimise `rec + style`, with the critic frozen."""
    with_critic: Mapping[str, Loss] = MappingProxyType({})
    """Replacements for `rec + style` that train the critic too, by the name of the later stage that uses them."""


def ablated(rec: Loss, style: Loss, reconstruction: bool, discriminator: bool) -> tuple[Loss, Loss]:
    """The two losses, with zero in place of one that is switched off."""

    def zero(*_: Any) -> Array:
        return jnp.zeros(())

    return (rec if reconstruction else zero), (style if discriminator else zero)


def summed(first: Loss, second: Loss) -> Loss:
    return lambda *arguments: first(*arguments) + second(*arguments)


def tokenize_pairs(model: models.Pretrained, sources: Sequence[str], targets: Sequence[str], length: int) -> TokenPairs:
    """Turns pairs of texts into a batch.

    Args:
        model: A T5 or BART from `models.load`.
        sources: The texts to read. T5's sentinels, such as `<extra_id_0>`, may stand in them.
        targets: The text to write for each.
        length: The number of tokens that both are padded to. A longer text is refused.

    Returns:
        Two arrays of shape `[len(sources), length]`.

    >>> tokenize_pairs(models.load("t5-tiny"), ["positive: cold soup"], ["hot soup"], 24).target.shape
    (1, 24)
    """
    if len(sources) != len(targets):
        raise ValueError(f"there are {len(sources)} sources but {len(targets)} targets")
    return TokenPairs(model.tokenize(sources, length)[0], model.tokenize(targets, length)[0])


def decoder_states(
    network: EncoderDecoder, params: Any, pairs: TokenPairs, key: Array
) -> Float[Array, "batch target width"]:
    """The decoder's last states under teacher forcing: its input is the target, shifted by one position."""
    fed = jnp.pad(pairs.target[:, :-1], ((0, 0), (1, 0)), constant_values=network.config.start_id)
    mask = pairs.source != network.config.pad_id
    states: Any = network.apply({"params": params}, pairs.source, mask, fed, method="states", rngs={"dropout": key})
    return states


def _token_loss(
    network: EncoderDecoder,
    params: Any,
    states: Float[Array, "batch target width"],
    target: Int[AnyArray, "batch target"],
) -> Float[Array, ""]:
    logits: Any = network.apply({"params": params}, states, method="logits")
    is_real = target != network.config.pad_id
    return jnp.where(is_real, layers.cross_entropy(logits, target), 0).sum() / is_real.sum().astype(logits.dtype)


def sequence_loss(network: EncoderDecoder) -> Callable[[Any, TokenPairs, Array], Array]:
    """The negative log-likelihood of the targets, per token. Both losses of the infill system are of this kind.

    Args:
        network: A T5 or BART module, such as `models.load("t5-small").network()`.

    Returns:
        A function `(params, pairs, key) -> scalar`, as `meta.maml` and `meta.daml` take. The key is for dropout.

    >>> t5 = models.load("t5-tiny")
    >>> pairs = tokenize_pairs(t5, ["soup is <extra_id_0>"], ["<extra_id_0> hot"], 16)
    >>> bool(jax.jit(sequence_loss(t5.network()))(t5.params, pairs, jax.random.key(0)) > 0)
    True
    """

    def loss(params: Any, pairs: TokenPairs, key: Array) -> Array:
        return _token_loss(network, params, decoder_states(network, params, pairs, key), pairs.target)

    return loss


class AtmBatch(NamedTuple):
    """Sentences twice over, for `atm_losses`. Both sets of pairs have the sentence itself as their target."""

    kept: TokenPairs
    """Each source opens with the name of the sentence's own label."""
    flipped: TokenPairs
    """Each source opens with the name of another label."""
    label: Int[AnyArray, " *batch"]
    """The number of the sentence's own label."""
    wanted: Int[AnyArray, " *batch"]
    """The number of the other label."""


def init_discriminator(width: int, labels: int, key: Array) -> dict[str, Array]:
    """Random weights for the discriminator of `atm_losses`, a ReLU network of four layers.

    Args:
        width: The model's width, which is also that of the hidden layers.
        labels: The number of styles.
        key: A JAX random key.

    Returns:
        The weights, to pass as a loss's `critic`.

    >>> init_discriminator(64, 2, jax.random.key(0))["kernel_3"].shape
    (64, 2)
    """
    critic, initialise = {}, jax.nn.initializers.he_normal()
    for layer, shape in enumerate(itertools.pairwise([width] * _DISCRIMINATOR_LAYERS + [labels])):
        critic[f"kernel_{layer}"] = initialise(jax.random.fold_in(key, layer), shape, jnp.float32)
        critic[f"bias_{layer}"] = jnp.zeros(shape[1], jnp.float32)
    return critic


def _discriminator_loss(
    critic: Any,
    vectors: Float[Array, "batch target width"],
    is_real: Any,
    label: Int[AnyArray, " batch"],
) -> Float[Array, ""]:
    hidden = vectors.mean(1, where=is_real[..., None])
    for layer in range(_DISCRIMINATOR_LAYERS):
        inputs = jax.nn.relu(hidden) if layer else hidden
        hidden = inputs @ critic[f"kernel_{layer}"] + critic[f"bias_{layer}"]
    return optax.softmax_cross_entropy_with_integer_labels(hidden, label).mean()


def atm_losses(
    network: EncoderDecoder, *, reconstruction: bool = True, discriminator: bool = True, gumbel: bool = False
) -> Losses:
    """The losses of the adversarial transfer model (ATM) as Li, Long, Xia and Li (2022) wrote them.

    `rec` asks the model to copy a sentence x that has the label l. `style` asks that, given another label l', a frozen
    discriminator D finds l' in the mean of the decoder's teacher-forced states h:

        rec = -log p(x | l, x), per token
        style = -log D(l' | mean of h(l', x))

    Args:
        network: A T5 or BART module.
        reconstruction: False makes `rec` zero.
        discriminator: False makes `style` zero.
        gumbel: The discriminator reads token embeddings in place of states: the sentence's own in `pretrain`, and
            those of a Gumbel-softmax sample at each position in `style`.

    Returns:
        Functions of `(params, batch, key, critic)`, for an `AtmBatch` and the result of `init_discriminator`.

    >>> t5, key = models.load("t5-tiny"), jax.random.key(0)
    >>> kept, flipped = (tokenize_pairs(t5, [f"{label}: cold"], ["cold"], 16) for label in ("bad", "good"))
    >>> batch = AtmBatch(kept, flipped, label=np.array([0]), wanted=np.array([1]))
    >>> jax.jit(atm_losses(t5.network()).style)(t5.params, batch, key, init_discriminator(64, 2, key)).shape
    ()
    """
    pad_id, copying_loss = network.config.pad_id, sequence_loss(network)

    def pretrain(params: Any, batch: AtmBatch, key: Array, critic: Any) -> Array:
        states, target = decoder_states(network, params, batch.kept, key), batch.kept.target
        copying = _token_loss(network, params, states, target)
        vectors = jnp.take(params["embedding"], target, axis=0) if gumbel else states
        classifying = _discriminator_loss(critic, lax.stop_gradient(vectors), target != pad_id, batch.label)
        return reconstruction * copying + discriminator * classifying

    def rec(params: Any, batch: AtmBatch, key: Array, critic: Any) -> Array:
        return copying_loss(params, batch.kept, key)

    def style(params: Any, batch: AtmBatch, key: Array, critic: Any) -> Array:
        vectors = decoder_states(network, params, batch.flipped, key)
        if gumbel:
            logits: Any = network.apply({"params": params}, vectors, method="logits")
            noisy = logits + jax.random.gumbel(key, logits.shape, logits.dtype)
            vectors = jax.nn.softmax(noisy / _GUMBEL_TEMPERATURE) @ params["embedding"]
        return _discriminator_loss(critic, vectors, batch.flipped.target != pad_id, batch.wanted)

    return Losses(pretrain, *ablated(rec, style, reconstruction, discriminator))
