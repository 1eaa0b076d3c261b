"""DAST: Li, Zhang, Gan, Cheng, Brockett, Sun and Dolan (2019), "Domain Adaptive Text Style Transfer".

ControlGen, with a learned vector for each domain beside the style code, and a classifier for each domain, so that
the generator learns how each one says a style. Sources and target train together.

Departures: those of our ControlGen, and any number of sources, where the paper has one.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dam_jax.models.recurrent import Recurrent
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import controlgen, word_level
from dam_jax.style.systems.interface import Losses

_DOMAIN_WIDTH = 50


class Network(Recurrent):
    labels: int
    domains: int

    def setup(self) -> None:
        super().setup()
        self.styles = self.param("styles", nn.initializers.normal(0.5), (self.labels, self.config.code - _DOMAIN_WIDTH))
        self.places = self.param("domains", nn.initializers.normal(0.5), (self.domains, _DOMAIN_WIDTH))

    def first_state(self, content: Array, label: Array, domain: Array) -> Array:
        place = jnp.broadcast_to(self.places[domain], (len(content), _DOMAIN_WIDTH))
        return jnp.concatenate([jnp.take(self.styles, label, axis=0), place, content], -1)


def _network(model: StyleModel, domains: int | None = None) -> Network:
    config = word_level.recurrent_config(model, model.settings.style_width + _DOMAIN_WIDTH, attends=True)
    return Network(config, len(model.labels), domains or len(model.backbone.params["domains"]))


def _weights(model: StyleModel, domains: int, key: Array) -> tuple[Any, Any]:
    classifiers = jax.vmap(lambda own: controlgen.new_classifier(model, own))(jax.random.split(key, domains))
    return word_level.new_params(_network(model, domains), key), classifiers


def _losses(model: StyleModel) -> Losses:
    def own(classifiers: Any, domain: Array) -> Any:
        return jax.tree.map(lambda stacked: jnp.asarray(stacked)[domain], classifiers)

    return controlgen.guided_losses(model, _network(model), own)


SYSTEM = word_level.system(_weights, _losses, lambda model: word_level.greedy(_network(model)), meta_learns=False)
