"""DAST: Li, Zhang, Gan, Cheng, Brockett, Sun and Dolan (2019), "Domain Adaptive Text Style Transfer".

ControlGen, with a learned vector for each domain beside the style code, and a classifier for each domain, so that
the generator learns how each domain expresses a style. Sources and target train together.

Departures from the paper: those of our ControlGen, and any number of sources, where the paper has one.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dam_jax.models.recurrent import Recurrent
from dam_jax.style.baselines import controlgen, gru, word_level
from dam_jax.style.losses import Losses
from dam_jax.style.model import ModelSpec, StyleModel, Weights
from dam_jax.style.system_settings import StrategyName

_DOMAIN_WIDTH = 50


class DastSettings(controlgen.GuidedSettings):
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {**gru.PAPER_PRESET, "style_width": 150}}

    strategy: StrategyName = "joint"


Model = StyleModel[DastSettings, word_level.WordState]


class Network(Recurrent):
    labels: int
    domains: int

    def setup(self) -> None:
        super().setup()
        self.styles = self.param("styles", nn.initializers.normal(0.5), (self.labels, self.config.code - _DOMAIN_WIDTH))
        self.domain_codes = self.param("domains", nn.initializers.normal(0.5), (self.domains, _DOMAIN_WIDTH))

    def first_state(self, content: Array, label: Array, domain: Array) -> Array:
        domain_code = jnp.broadcast_to(self.domain_codes[domain], (len(content), _DOMAIN_WIDTH))
        return jnp.concatenate([jnp.take(self.styles, label, axis=0), domain_code, content], -1)


def _network(spec: ModelSpec[DastSettings], domains: int) -> Network:
    settings = spec.system_settings
    return Network(gru.config(settings, settings.style_width + _DOMAIN_WIDTH, attends=True), len(spec.labels), domains)


def _network_of(model: Model) -> Network:
    return _network(model, domains=len(model.state.backbone.params["domains"]))


def _new_weights(spec: ModelSpec[DastSettings], domains: int, key: Array) -> Weights:
    classifiers = jax.vmap(lambda own_key: controlgen.new_classifier(spec, own_key))(jax.random.split(key, domains))
    return Weights(gru.new_params(_network(spec, domains), key), classifiers)


def _losses(model: Model) -> Losses:
    def classifier_of(classifiers: Any, domain: Array) -> Any:
        return jax.tree.map(lambda stacked: jnp.asarray(stacked)[domain], classifiers)

    return controlgen.guided_losses(model, _network_of(model), classifier_of)


SYSTEM = word_level.system(DastSettings, _new_weights, _losses, lambda model: gru.greedy_transfer(_network_of(model)))
