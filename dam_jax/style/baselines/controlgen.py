"""ControlGen: Hu, Yang, Liang, Salakhutdinov and Xing (2017), "Toward Controlled Generation of Text".

A GRU autoencoder with attention has a style code in its decoder's first state. Stage 1 trains it to reconstruct, and
trains a CNN to classify real text. Stage 2 freezes the CNN, which then scores what the decoder generates under another
style:

    loss = reconstruction + style_weight * (classifier's cross-entropy + content_weight * drift)

Departures from the paper: as in the comparison of Li et al. (2019), it is not a VAE. The content term, `drift`, does
not encode the output again. It is the cosine distance between the embeddings of the output's words and the source's,
position by position. Reconstruction is from a sentence with word dropout. The Gumbel-softmax samples are
straight-through, at a fixed temperature, over the top-k words. On a target's shots the classifier goes on training,
from real text alone.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax.models.recurrent import Recurrent
from dam_jax.models.text_cnn import WordCnn
from dam_jax.style.baselines import gru, word_level
from dam_jax.style.baselines.word_level import Batch
from dam_jax.style.losses import Losses, ablated, summed
from dam_jax.style.model import ModelSpec, Weights
from dam_jax.style.system_settings import MetaSettings


class GuidedSettings(gru.GruSettings):
    """The settings of any system that is guided by a classifier of its output."""

    pretrain_steps: NonNegativeInt = 2000
    meta_steps: NonNegativeInt = 2000
    content_weight: NonNegativeFloat = 0.4


class ControlGenSettings(GuidedSettings, MetaSettings):
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": gru.PAPER_PRESET}

    meta_learning_rate: PositiveFloat = 1e-3
    inner_lr: PositiveFloat = 0.1
    support_sentences: PositiveInt = 8
    query_sentences: PositiveInt = 8


def _classifier(spec: ModelSpec[GuidedSettings]) -> WordCnn:
    return WordCnn(spec.system_settings.vocabulary, spec.system_settings.filters, len(spec.labels))


def new_classifier(spec: ModelSpec[GuidedSettings], key: Array) -> dict[str, Any]:
    return word_level.new_params(_classifier(spec), jax.random.fold_in(key, 1), jnp.ones((1, 1), int))


def guided_losses(
    spec: ModelSpec[GuidedSettings],
    generator: Recurrent,
    classifier_of: Callable[[Any, Array], Any] = lambda critic, domain: critic,
) -> Losses:
    """The losses for any generator. `classifier_of` picks one domain's classifier from the critic."""
    settings, classifier = spec.system_settings, _classifier(spec)

    def classification_loss(critic: Any, domain: Array, output: Any, label: Array) -> Array:
        logits: Any = classifier.apply({"params": classifier_of(critic, domain)}, output)
        return word_level.classification_loss(logits, label)

    def rec(params: Any, batch: Batch, key: Array, critic: Any) -> Array:
        network = generator.bind({"params": params})
        reading = network.read(batch.noisy)
        first_state = network.first_state(reading.last, batch.label, batch.domain)
        _, logits = network.forced(reading, first_state, batch.tokens)
        return word_level.reconstruction_loss(logits, batch.tokens)

    def style(params: Any, batch: Batch, key: Array, critic: Any) -> Array:
        network = generator.bind({"params": params})
        reading = network.read(batch.tokens)
        first_state = network.first_state(reading.last, batch.wanted, batch.domain)
        sample = network.sampled(reading, first_state, key, settings.temperature, settings.candidates)
        # Without a content term, the decoder would repeat the classifier's favourite word at every position.
        output = lax.stop_gradient(jnp.take(network.embedding, sample.candidates, axis=0))
        distances = optax.cosine_distance(output, lax.stop_gradient(reading.words)[:, :, None])
        drift = (sample.weights * distances).sum((1, 2), where=reading.mask[..., None]).mean()
        style_term = classification_loss(lax.stop_gradient(critic), batch.domain, sample, batch.wanted)
        return settings.style_weight * (style_term + settings.content_weight * drift)

    def classifier_loss(params: Any, batch: Batch, key: Array, critic: Any) -> Array:
        return classification_loss(critic, batch.domain, batch.tokens, batch.label)

    rec_loss, style_loss = ablated(rec, style, settings.reconstruction, settings.discriminator)
    pretrain = summed(rec_loss, classifier_loss)
    return Losses(pretrain, rec_loss, style_loss, with_critic={"adapt": summed(pretrain, style_loss)})


def _network(spec: ModelSpec[ControlGenSettings]) -> Recurrent:
    return gru.style_code_network(spec, attends=True)


def _new_weights(spec: ModelSpec[ControlGenSettings], domains: int, key: Array) -> Weights:
    return Weights(gru.new_params(_network(spec), key), new_classifier(spec, key))


SYSTEM = word_level.system(
    ControlGenSettings,
    _new_weights,
    losses=lambda model: guided_losses(model, _network(model)),
    transfer=lambda model: gru.greedy_transfer(_network(model)),
)
