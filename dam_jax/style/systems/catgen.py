"""CatGen: Wang, Wang, Qin, Packer, Li, Chen, Beutel and Chi (2020), "CAT-Gen: Improving Robustness in NLP Models
via Controlled Adversarial Text Generation".

An MLP projects the attribute into the encoder's own space, and the decoder starts from the sum of the two. With the
attribute changed, an attribute classifier scores the soft output.

The paper has no public code, and does not fix the layers. The GRUs, their attention, the classifier, the sampling and
the content constraint are our ControlGen's. Its last step, a search over attributes for text that fools a task model,
is not style transfer and is left out.
"""

import flax.linen as nn
import jax
from jax import Array

from dam_jax.models.recurrent import Recurrent
from dam_jax.style.model import StyleModel
from dam_jax.style.systems import controlgen, word_level


class Network(Recurrent):
    labels: int
    projector_width: int

    def setup(self) -> None:
        super().setup()
        self.projector = nn.Sequential([nn.Dense(self.projector_width), nn.tanh, nn.Dense(self.config.hidden)])

    def first_state(self, content: Array, label: Array, domain: Array) -> Array:
        return content + self.projector(jax.nn.one_hot(label, self.labels))


def _network(model: StyleModel) -> Network:
    return Network(word_level.recurrent_config(model, 0, attends=True), len(model.labels), model.settings.style_width)


SYSTEM = word_level.system(
    weights=lambda model, _, key: (word_level.new_params(_network(model), key), controlgen.new_classifier(model, key)),
    losses=lambda model: controlgen.guided_losses(model, _network(model)),
    transfer=lambda model: word_level.greedy(_network(model)),
)
