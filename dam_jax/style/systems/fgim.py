"""FGIM: Wang, Hua and Wan (2019), "Controllable Unsupervised Text Attribute Transfer via Editing Entangled Latent
Representation".

A Transformer autoencoder knows nothing of style, and an MLP learns to classify its latent code. Transfer takes up to
five gradient steps on the code, with each of seven weights, and keeps the smallest weight that reaches the target.

Departures: the encoder has no GRU before its sum. A step follows the gradient's direction, and its length is the
weight times `latent_step`, since the paper's weights suit only the scale of its own code. The target is reached at
a log-odds of `latent_margin`. The classifier reads the code with noise, which keeps it from resting on directions
that the decoder ignores.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from dam_jax.models.bottleneck import Bottleneck, BottleneckConfig
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems import word_level
from dam_jax.style.systems.interface import Losses
from dam_jax.style.systems.word_level import Batch

_WEIGHTS, _STEPS, _DECAY = range(2, 9), 5, 0.9
_CLASSIFIER_NOISE = 2.0


def _network(model: StyleModel) -> Bottleneck:
    settings = model.settings
    return Bottleneck(BottleneckConfig(settings.vocabulary, settings.embedding, settings.hidden, settings.layers))


def _classifier(model: StyleModel) -> Any:
    return nn.Sequential([nn.Dense(100), nn.leaky_relu, nn.Dense(50), nn.leaky_relu, nn.Dense(len(model.labels))])


def _weights(model: StyleModel, domains: int, key: Array) -> tuple[Any, Any]:
    critic = word_level.new_params(_classifier(model), jax.random.fold_in(key, 1), jnp.zeros(model.settings.hidden))
    return word_level.new_params(_network(model), key, jnp.ones((1, 1), int)), critic


def _losses(model: StyleModel) -> Losses:
    def terms(params: Any, batch: Batch, key: Array, critic: Any) -> tuple[Array, Array]:
        net = _network(model).bind({"params": params})
        latent = net.encode(batch.noisy)
        blurred = lax.stop_gradient(latent) + _CLASSIFIER_NOISE * jax.random.normal(key, latent.shape)
        rec = word_level.reconstruction(net.forced(latent, batch.tokens), batch.tokens)
        telling = word_level.classification(_classifier(model).apply({"params": critic}, blurred), batch.label)
        return model.settings.reconstruction * rec, model.settings.discriminator * telling

    def together(*arguments: Any) -> Array:
        return jnp.add(*terms(*arguments))

    rec, style = (lambda *arguments, i=i: terms(*arguments)[i] for i in range(2))
    return Losses(together, rec, style, {"plain": together, "adapt": together})


def edited(classify: Callable[[Array], Array], latent: Array, wanted: Array, settings: Settings) -> Array:
    """One sentence's code. If no weight reaches the target, where the largest ends."""

    def margin(code: Array) -> Array:
        logits = classify(code)
        return logits[wanted] - jax.nn.logsumexp(logits, where=jnp.arange(len(logits)) != wanted)

    def attempt(weight: Array) -> tuple[Array, Array]:
        code = latent
        for step in range(_STEPS):
            odds, slope = jax.value_and_grad(margin)(code)
            length = settings.latent_step * weight * _DECAY**step * (odds < settings.latent_margin)
            code += length * slope / (jnp.linalg.norm(slope) + 1e-12)
        return code, margin(code) >= settings.latent_margin

    codes, reached = jax.vmap(attempt)(jnp.array(_WEIGHTS))
    return codes[reached.at[-1].set(True).argmax()]


def _transfer(model: StyleModel) -> word_level.Transfer:
    def transfer(params: Any, critic: Any, tokens: Array, wanted: Array, domain: Array, *limits: Any) -> Array:
        net, classify = _network(model).bind({"params": params}), _classifier(model).apply

        def edit(latent: Array, label: Array) -> Array:
            return edited(lambda code: classify({"params": critic}, code), latent, label, model.settings)

        return net.greedy(jax.vmap(edit)(net.encode(tokens), wanted), *limits)

    return transfer


SYSTEM = word_level.system(_weights, _losses, _transfer, meta_learns=False)
