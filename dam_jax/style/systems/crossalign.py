"""CrossAlign: Shen, Lei, Barzilay and Jaakkola (2017), "Style Transfer from Non-Parallel Text by Cross-Alignment".

A GRU autoencoder without attention keeps style and content in separate units of its state. For each style, a CNN
learns to tell the decoder's states on real text of that style from its free-running states on text transferred to
it. The generator learns to fool them, but only while every one of them does better than `_TRUSTED`.

Departures: stage 1 is reconstruction alone. The encoder is not told the style. Generator and discriminators step
together, at one rate, and not in turn. Gumbel samples are straight-through, over the likeliest words.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dam_jax.models.recurrent import PAD
from dam_jax.models.text_cnn import TextCnn
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import controlgen, word_level
from dam_jax.style.systems.interface import Losses
from dam_jax.style.systems.word_level import Batch

_TRUSTED = 1.2  # a discriminator's loss on real states plus that on transferred ones; guessing gives 1.39


def _weights(model: StyleModel, domains: int, key: Array) -> tuple[Any, Any]:
    settings = model.settings
    inputs = jnp.zeros((1, 1, settings.hidden + settings.style_width)), jnp.ones((1, 1), bool)
    keys = jax.random.split(key, len(model.labels))
    critic = jax.vmap(lambda own: word_level.new_params(TextCnn(settings.filters, 1), own, *inputs))(keys)
    return word_level.new_params(controlgen.network(model, attends=False), key), critic


def _losses(model: StyleModel) -> Losses:
    settings, network = model.settings, controlgen.network(model, attends=False)
    cnn = TextCnn(settings.filters, 1)

    def surprise(critic: Any, states: Array, mask: Array, label: Array, is_real: bool) -> Array:
        """Of each style's discriminator, over the sentences of that style."""
        logits = jax.vmap(lambda own: jnp.ravel(cnn.apply({"params": own}, states, mask)))(critic)  # type: ignore[arg-type]
        its = label == jnp.arange(len(model.labels))[:, None]
        return (jax.nn.softplus(-logits if is_real else logits) * its).sum(1) / jnp.maximum(its.sum(1), 1)

    def terms(params: Any, batch: Batch, key: Array, critic: Any) -> tuple[Array, Array, Array]:
        net = network.bind({"params": params})
        reading = net.read(batch.noisy)
        own, other = (net.first_state(reading.last, label, batch.domain) for label in (batch.label, batch.wanted))
        real, logits = net.forced(reading, own, batch.tokens)
        made = net.sampled(reading, other, key, settings.temperature, settings.candidates)
        # The style units are left in. They are the same in both kinds of sequence, and so give nothing away.
        telling = surprise(critic, lax.stop_gradient(real), batch.tokens != PAD, batch.label, True)
        telling += surprise(critic, lax.stop_gradient(made.states), made.mask, batch.wanted, False)
        fooling = surprise(lax.stop_gradient(critic), made.states, made.mask, batch.wanted, True).sum()
        weight = settings.discriminator * settings.style_weight * (telling.max() < _TRUSTED)
        return (
            settings.reconstruction * word_level.reconstruction(logits, batch.tokens),
            weight * fooling,
            telling.sum(),
        )

    def rec(*arguments: Any) -> Array:
        return terms(*arguments)[0]

    def together(*arguments: Any) -> Array:
        return jnp.stack(terms(*arguments)).sum()

    return Losses(rec, rec, lambda *arguments: terms(*arguments)[1], {"plain": together, "adapt": together})


SYSTEM = word_level.system(
    _weights, _losses, lambda model: word_level.greedy(controlgen.network(model, attends=False)), meta_learns=False
)
