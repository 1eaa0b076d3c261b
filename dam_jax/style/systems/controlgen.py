"""ControlGen: Hu, Yang, Liang, Salakhutdinov and Xing (2017), "Toward Controlled Generation of Text".

An attentional GRU autoencoder has a style code in its decoder's first state. Stage 1 trains it to reconstruct, and
a CNN to classify real text. Stage 2 freezes the CNN, which then scores what the decoder writes under another style.

Departures: as in the comparison of Li et al. (2019) it is no VAE. Its content constraint does not encode the output
again, but compares the embeddings of its words with the source's, place by place. It reconstructs from a sentence
with some words hidden. Its Gumbel samples are straight-through, at a fixed temperature, over the likeliest words. On
a target's shots the classifier goes on learning, from real text alone.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from dam_jax.models.recurrent import Recurrent
from dam_jax.models.text_cnn import WordCnn
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import word_level
from dam_jax.style.systems.interface import Losses, ablated
from dam_jax.style.systems.word_level import Batch


class Network(Recurrent):
    labels: int

    def setup(self) -> None:
        super().setup()
        self.styles = self.param("styles", nn.initializers.normal(0.5), (self.labels, self.config.code))

    def first_state(self, content: Array, label: Array, domain: Array) -> Array:
        return jnp.concatenate([jnp.take(self.styles, label, axis=0), content], -1)


def network(model: StyleModel, attends: bool = True) -> Network:
    return Network(word_level.recurrent_config(model, model.settings.style_width, attends), len(model.labels))


def classifier(model: StyleModel) -> WordCnn:
    return WordCnn(model.settings.vocabulary, model.settings.filters, len(model.labels))


def new_classifier(model: StyleModel, key: Array) -> dict[str, Any]:
    return word_level.new_params(classifier(model), jax.random.fold_in(key, 1), jnp.ones((1, 1), int))


def guided_losses(
    model: StyleModel, generator: Recurrent, own: Callable[[Any, Array], Any] = lambda critic, domain: critic
) -> Losses:
    """For any generator. `own` picks from the critic the classifier of a batch's domain."""
    settings, cnn = model.settings, classifier(model)

    def judged(critic: Any, domain: Array, written: Any, label: Array) -> Array:
        logits: Any = cnn.apply({"params": own(critic, domain)}, written)
        return word_level.classification(logits, label)

    def rec(params: Any, batch: Batch, key: Array, critic: Any) -> Array:
        net = generator.bind({"params": params})
        reading = net.read(batch.noisy)
        first = net.first_state(reading.last, batch.label, batch.domain)
        return word_level.reconstruction(net.forced(reading, first, batch.tokens)[1], batch.tokens)

    def style(params: Any, batch: Batch, key: Array, critic: Any) -> Array:
        net = generator.bind({"params": params})
        reading = net.read(batch.tokens)
        first = net.first_state(reading.last, batch.wanted, batch.domain)
        sample = net.sampled(reading, first, key, settings.temperature, settings.candidates)
        # Unopposed, the classifier has its favourite word written in every place.
        written = lax.stop_gradient(jnp.take(net.embedding, sample.candidates, axis=0))
        distances = optax.cosine_distance(written, lax.stop_gradient(reading.words)[:, :, None])
        drift = (sample.weights * distances).sum((1, 2), where=reading.mask[..., None]).mean()
        verdict = judged(lax.stop_gradient(critic), batch.domain, sample, batch.wanted)
        return settings.style_weight * (verdict + settings.content_weight * drift)

    first, second = ablated(rec, style, settings)

    def pretrain(params: Any, batch: Batch, key: Array, critic: Any) -> Array:
        return first(params, batch, key, critic) + judged(critic, batch.domain, batch.tokens, batch.label)

    return Losses(pretrain, first, second, {"adapt": lambda *arguments: pretrain(*arguments) + second(*arguments)})


SYSTEM = word_level.system(
    weights=lambda model, domains, key: (word_level.new_params(network(model), key), new_classifier(model, key)),
    losses=lambda model: guided_losses(model, network(model)),
    transfer=lambda model: word_level.greedy(network(model)),
)
