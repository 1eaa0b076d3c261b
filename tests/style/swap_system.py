"""A whole style system in one module, as docs/contributing.md describes.

It learns how likely each of a few `choices` is under each label, and swaps any of them for the likeliest.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.data.text.words import Edit
from dam_jax.style.losses import Losses
from dam_jax.style.model import System, TextForm, Weights
from dam_jax.style.records import unscored
from dam_jax.style.system_settings import TrainingSettings


class SwapSettings(TrainingSettings):
    FIXED = ("choices",)

    learning_rate: float = 0.1
    choices: tuple[str, ...] = ("yes", "no")


def init(spec, name, sources, seed):
    scores = jnp.zeros((len(spec.labels), len(spec.system_settings.choices)))
    return spec.with_state(Weights(params={"scores": scores}, critic={}))


def batch(model, examples, domain, length, rng, same_shapes):
    counts = [[example.words.count(word) for word in model.system_settings.choices] for example in examples]
    return np.array([example.label for example in examples]), np.array(counts, np.float32)


def loss(params, batch, key, critic):
    labels, counts = batch
    return -(jax.nn.log_softmax(params["scores"])[labels] * counts).mean()


def proposer(model):
    choices = model.system_settings.choices
    likeliest = [choices[number] for number in model.state.params["scores"].argmax(1)]

    def edits(example):
        return [Edit(i, i + 1, likeliest[example.label]) for i, word in enumerate(example.words) if word in choices]

    return unscored(lambda examples: [edits(example) for example in examples])


SYSTEM = System(
    settings_type=SwapSettings,
    init=init,
    text_form=lambda model: TextForm(lengths=lambda sentences: [len(sentence) for sentence in sentences]),
    batch=batch,
    losses=lambda model: Losses(pretrain=loss, rec=loss, style=loss),
    proposer=proposer,
)
