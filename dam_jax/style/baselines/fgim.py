"""FGIM: Wang, Hua and Wan (2019), "Controllable Unsupervised Text Attribute Transfer via Editing Entangled Latent
Representation".

A Transformer autoencoder is trained without style labels, and an MLP learns to classify its latent code. Transfer takes
up to five gradient steps on the code, with each of seven step weights, and keeps the smallest weight that reaches the
target style.

Departures from the paper: the encoder has no GRU before its sum. The gradient is normalised, and a step's length is its
weight times `latent_step`, since the paper's weights suit only the scale of its own code. The target is reached at a
log-odds of `latent_margin`. The classifier trains on codes with Gaussian noise, which keeps it from relying on
directions that the decoder ignores.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dam_jax.models.bottleneck import Bottleneck, BottleneckConfig
from dam_jax.style.baselines import word_level
from dam_jax.style.baselines.word_level import Batch
from dam_jax.style.losses import Losses
from dam_jax.style.model import ModelSpec, Weights
from dam_jax.style.system_settings import Probability

_STEP_WEIGHTS = range(2, 9)
_STEPS, _STEP_DECAY = 5, 0.9
_CLASSIFIER_NOISE = 2.0


class FgimSettings(word_level.WordSettings):
    FIXED: ClassVar[tuple[str, ...]] = (*word_level.WordSettings.FIXED, "layers")
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            "vocabulary": 10_000,
            "embedding": 256,
            "hidden": 256,
            "batch_size": 128,
            "latent_margin": 6.9,
            "learning_rate": 1e-3,
            "warmup_steps": 2000,
            "pretrain_steps": 350_000,  # with stage 2, about 200 epochs of Yelp's 444,000 sentences
            "meta_steps": 350_000,
        }
    }

    pretrain_steps: NonNegativeInt = 5000
    meta_steps: NonNegativeInt = 5000
    vocabulary: word_level.VocabularySize = 3000
    hidden: PositiveInt = 384
    word_dropout: Probability = 0.0

    layers: PositiveInt = 2
    latent_step: NonNegativeFloat = 0.5
    latent_margin: PositiveFloat = 2.0


Spec = ModelSpec[FgimSettings]


def _network(spec: Spec) -> Bottleneck:
    settings = spec.system_settings
    return Bottleneck(BottleneckConfig(settings.vocabulary, settings.embedding, settings.hidden, settings.layers))


def _classifier(spec: Spec) -> Any:
    return nn.Sequential([nn.Dense(100), nn.leaky_relu, nn.Dense(50), nn.leaky_relu, nn.Dense(len(spec.labels))])


def _new_weights(spec: Spec, domains: int, key: Array) -> Weights:
    tokens, latent = jnp.ones((1, 1), int), jnp.zeros(spec.system_settings.hidden)
    critic = word_level.new_params(_classifier(spec), jax.random.fold_in(key, 1), latent)
    return Weights(word_level.new_params(_network(spec), key, tokens), critic)


def _losses(spec: Spec) -> Losses:
    settings = spec.system_settings

    def terms(params: Any, batch: Batch, key: Array, critic: Any) -> tuple[Array, Array]:
        network = _network(spec).bind({"params": params})
        latent = network.encode(batch.noisy)
        noisy_latent = lax.stop_gradient(latent) + _CLASSIFIER_NOISE * jax.random.normal(key, latent.shape)
        reconstructing = word_level.reconstruction_loss(network.forced(latent, batch.tokens), batch.tokens)
        logits = _classifier(spec).apply({"params": critic}, noisy_latent)
        classifying = word_level.classification_loss(logits, batch.label)
        return settings.reconstruction * reconstructing, settings.discriminator * classifying

    def total(*arguments: Any) -> Array:
        return jnp.add(*terms(*arguments))

    return Losses(
        pretrain=total,
        rec=lambda *arguments: terms(*arguments)[0],
        style=lambda *arguments: terms(*arguments)[1],
        with_critic={"plain": total, "adapt": total},
    )


def edited(classify: Callable[[Array], Array], latent: Array, wanted: Array, settings: FgimSettings) -> Array:
    """One sentence's edited latent code. If no weight reaches the target, it is the result of the largest weight."""

    def margin(code: Array) -> Array:
        logits = classify(code)
        return logits[wanted] - jax.nn.logsumexp(logits, where=jnp.arange(len(logits)) != wanted)

    def attempt(weight: Array) -> tuple[Array, Array]:
        code = latent
        for step in range(_STEPS):
            odds, gradient = jax.value_and_grad(margin)(code)
            length = settings.latent_step * weight * _STEP_DECAY**step * (odds < settings.latent_margin)
            code += length * gradient / (jnp.linalg.norm(gradient) + 1e-12)
        return code, margin(code) >= settings.latent_margin

    codes, reached = jax.vmap(attempt)(jnp.array(_STEP_WEIGHTS))
    return codes[reached.at[-1].set(True).argmax()]


def _transfer(spec: Spec) -> word_level.Transfer:
    def transfer(weights: Weights, tokens: Array, wanted: Array, domain: Array, length: int, allowed: Array) -> Array:
        network = _network(spec).bind({"params": weights.params})

        def classify(code: Array) -> Array:
            return _classifier(spec).apply({"params": weights.critic}, code)

        def edit(latent: Array, label: Array) -> Array:
            return edited(classify, latent, label, spec.system_settings)

        return network.greedy(jax.vmap(edit)(network.encode(tokens), wanted), length, allowed)

    return transfer


SYSTEM = word_level.system(FgimSettings, _new_weights, _losses, _transfer)
