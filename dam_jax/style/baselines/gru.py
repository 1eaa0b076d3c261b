"""What the four comparison systems with a GRU encoder and decoder share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from dam_jax.models.recurrent import Recurrent, RecurrentConfig
from dam_jax.style.baselines import word_level
from dam_jax.style.model import ModelSpec, Weights

# The steps are about 20 epochs of Yelp's 444,000 sentences.
PAPER_PRESET: Mapping[str, Any] = {
    "vocabulary": 10_000,
    "embedding": 100,
    "hidden": 500,
    "style_width": 200,
    "filters": 128,
    "learning_rate": 5e-4,
    "temperature": 0.1,
    "pretrain_steps": 70_000,
    "meta_steps": 70_000,
}


class GruSettings(word_level.WordSettings):
    FIXED: ClassVar[tuple[str, ...]] = (*word_level.WordSettings.FIXED, "style_width", "filters")

    style_width: PositiveInt = 64
    filters: PositiveInt = 64
    style_weight: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 1.0
    candidates: Annotated[int, Field(ge=2)] = 16


def config(settings: GruSettings, code_width: int, attends: bool) -> RecurrentConfig:
    return RecurrentConfig(settings.vocabulary, settings.embedding, settings.hidden, code_width, attends)


class StyleCodeNetwork(Recurrent):
    """The decoder starts from a learned code for the label, concatenated with the encoder's last state."""

    labels: int

    def setup(self) -> None:
        super().setup()
        self.styles = self.param("styles", nn.initializers.normal(0.5), (self.labels, self.config.code))

    def first_state(self, content: Array, label: Array, domain: Array) -> Array:
        return jnp.concatenate([jnp.take(self.styles, label, axis=0), content], -1)


def style_code_network(spec: ModelSpec[GruSettings], attends: bool) -> StyleCodeNetwork:
    settings = spec.system_settings
    return StyleCodeNetwork(config(settings, settings.style_width, attends), len(spec.labels))


def new_params(network: Recurrent, key: Array) -> dict[str, Any]:
    tokens, label, domain = jnp.ones((1, 1), int), jnp.zeros(1, int), jnp.zeros((), int)
    return word_level.new_params(network, key, tokens, label, domain)


def greedy_transfer(network: Recurrent) -> word_level.Transfer:
    def transfer(weights: Weights, tokens: Array, wanted: Array, domain: Array, length: int, allowed: Array) -> Array:
        bound = network.bind({"params": weights.params})
        reading = bound.read(tokens)
        return bound.greedy(reading, bound.first_state(reading.last, wanted, domain), length, allowed)

    return transfer
