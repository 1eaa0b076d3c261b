"""CatGen: Wang, Wang, Qin, Packer, Li, Chen, Beutel and Chi (2020), "CAT-Gen: Improving Robustness in NLP Models
via Controlled Adversarial Text Generation".

An MLP projects the attribute into the encoder's own space, and the decoder starts from the sum of the two. With the
attribute changed, an attribute classifier scores the soft output.

The paper has no public code, and does not fix the layers. The GRUs, their attention, the classifier, the sampling and
the content constraint are our ControlGen's. Its last step, a search over attributes for text that fools a task model,
is not style transfer and is left out.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
from jax import Array

from dam_jax.models.recurrent import Recurrent
from dam_jax.style.baselines import controlgen, gru, word_level
from dam_jax.style.model import ModelSpec, Weights


class CatGenSettings(controlgen.ControlGenSettings):
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {**gru.PAPER_PRESET, "embedding": 256, "hidden": 256, "style_width": 256}
    }


class Network(Recurrent):
    labels: int
    projector_width: int

    def setup(self) -> None:
        super().setup()
        self.projector = nn.Sequential([nn.Dense(self.projector_width), nn.tanh, nn.Dense(self.config.hidden)])

    def first_state(self, content: Array, label: Array, domain: Array) -> Array:
        return content + self.projector(jax.nn.one_hot(label, self.labels))


def _network(spec: ModelSpec[CatGenSettings]) -> Network:
    settings = spec.system_settings
    return Network(gru.config(settings, code_width=0, attends=True), len(spec.labels), settings.style_width)


def _new_weights(spec: ModelSpec[CatGenSettings], domains: int, key: Array) -> Weights:
    return Weights(gru.new_params(_network(spec), key), controlgen.new_classifier(spec, key))


SYSTEM = word_level.system(
    CatGenSettings,
    _new_weights,
    losses=lambda model: controlgen.guided_losses(model, _network(model)),
    transfer=lambda model: gru.greedy_transfer(_network(model)),
)
