"""CrossAlign: Shen, Lei, Barzilay and Jaakkola (2017), "Style Transfer from Non-Parallel Text by Cross-Alignment".

A GRU autoencoder without attention keeps style and content in separate units of its state. For each style, a CNN
discriminator learns to tell the decoder's teacher-forced states on real text of that style from its free-running states
on text transferred to it. The generator's adversarial loss counts only while every discriminator's loss is below
`_MAX_DISCRIMINATOR_LOSS`, since a discriminator that guesses gives no useful gradient.

Departures from the paper: stage 1 is reconstruction alone. The encoder is not given the style. The generator and the
discriminators are updated together, at one learning rate, and not in turn. The Gumbel-softmax samples are
straight-through, over the top-k words.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from dam_jax.models.recurrent import PAD, Recurrent
from dam_jax.models.text_cnn import TextCnn
from dam_jax.style.baselines import gru, word_level
from dam_jax.style.baselines.word_level import Batch
from dam_jax.style.losses import Losses
from dam_jax.style.model import ModelSpec, Weights

# A discriminator's loss on real states plus its loss on transferred ones. Guessing gives 2 log 2 = 1.39.
_MAX_DISCRIMINATOR_LOSS = 1.2


class CrossAlignSettings(gru.GruSettings):
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            **gru.PAPER_PRESET,
            "pretrain_steps": 0,
            "meta_steps": 140_000,
            "word_shuffle": 3,
            "style_weight": 0.1,
        }
    }

    pretrain_steps: NonNegativeInt = 2500
    meta_steps: NonNegativeInt = 2500
    learning_rate: PositiveFloat = 1.5e-3
    vocabulary: word_level.VocabularySize = 3000
    word_shuffle: NonNegativeInt = 1
    style_weight: NonNegativeFloat = 0.3


class _Terms(NamedTuple):
    reconstruction: Array
    adversarial: Array  # the generator's loss
    discriminating: Array  # the discriminators' loss


def _network(spec: ModelSpec[CrossAlignSettings]) -> Recurrent:
    return gru.style_code_network(spec, attends=False)


def _new_weights(spec: ModelSpec[CrossAlignSettings], domains: int, key: Array) -> Weights:
    settings = spec.system_settings
    states, mask = jnp.zeros((1, 1, settings.hidden + settings.style_width)), jnp.ones((1, 1), bool)

    def new_discriminator(own_key: Array) -> dict[str, Any]:
        return word_level.new_params(TextCnn(settings.filters, 1), own_key, states, mask)

    critic = jax.vmap(new_discriminator)(jax.random.split(key, len(spec.labels)))
    return Weights(gru.new_params(_network(spec), key), critic)


def _losses(spec: ModelSpec[CrossAlignSettings]) -> Losses:
    settings = spec.system_settings
    discriminator: Any = TextCnn(settings.filters, 1)

    def loss_by_style(critic: Any, states: Array, mask: Array, label: Array, is_real: bool) -> Array:
        """Each discriminator's mean loss over the sentences of its style."""
        logits = jax.vmap(lambda params: discriminator.apply({"params": params}, states, mask).ravel())(critic)
        has_style = label == jnp.arange(len(spec.labels))[:, None]
        losses = jax.nn.softplus(-logits if is_real else logits)
        return (losses * has_style).sum(1) / jnp.maximum(has_style.sum(1), 1)

    def terms(params: Any, batch: Batch, key: Array, critic: Any) -> _Terms:
        network = _network(spec).bind({"params": params})
        reading = network.read(batch.noisy)
        own_start = network.first_state(reading.last, batch.label, batch.domain)
        other_start = network.first_state(reading.last, batch.wanted, batch.domain)
        real_states, logits = network.forced(reading, own_start, batch.tokens)
        sample = network.sampled(reading, other_start, key, settings.temperature, settings.candidates)
        # The style units are left in. They are the same in both kinds of sequence, and so give nothing away.
        on_real = loss_by_style(critic, lax.stop_gradient(real_states), batch.tokens != PAD, batch.label, is_real=True)
        on_sampled = loss_by_style(critic, lax.stop_gradient(sample.states), sample.mask, batch.wanted, is_real=False)
        discriminating = on_real + on_sampled
        adversarial = loss_by_style(lax.stop_gradient(critic), sample.states, sample.mask, batch.wanted, is_real=True)
        is_reliable = discriminating.max() < _MAX_DISCRIMINATOR_LOSS
        return _Terms(
            reconstruction=settings.reconstruction * word_level.reconstruction_loss(logits, batch.tokens),
            adversarial=settings.discriminator * settings.style_weight * is_reliable * adversarial.sum(),
            discriminating=discriminating.sum(),
        )

    def rec(*arguments: Any) -> Array:
        return terms(*arguments).reconstruction

    def style(*arguments: Any) -> Array:
        return terms(*arguments).adversarial

    def total(*arguments: Any) -> Array:
        return jnp.stack(terms(*arguments)).sum()

    return Losses(pretrain=rec, rec=rec, style=style, with_critic={"plain": total, "adapt": total})


SYSTEM = word_level.system(
    CrossAlignSettings, _new_weights, _losses, lambda model: gru.greedy_transfer(_network(model))
)
