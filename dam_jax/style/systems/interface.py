"""What the stages and the commands need from a style system."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.data.words import Edit
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings

Loss = Callable[[Any, Any, jax.Array, Any], jax.Array]  # (params, batch, key, critic) -> scalar


class Example(NamedTuple):
    words: list[str]
    label: int  # in training its own, in rewriting the wanted one


class Losses(NamedTuple):
    pretrain: Loss  # stage 1; the only one that trains the critic
    rec: Loss
    style: Loss


def ablated(rec: Loss, style: Loss, settings: Settings) -> tuple[Loss, Loss]:
    """The two losses, with zero in place of one that the settings turn off."""

    def nothing(*_: Any) -> jax.Array:
        return jnp.zeros(())

    return rec if settings.reconstruction else nothing, style if settings.discriminator else nothing


class System(NamedTuple):
    init: Callable[[StyleModel, Sequence[Sequence[Example]], jax.Array], StyleModel]  # given the source domains
    meet: Callable[[StyleModel, Sequence[Example]], StyleModel]  # what it learns from the shots without gradients
    select: Callable[[StyleModel, Sequence[Example]], list[Example]]  # those worth training on
    # Padded to a length. With the flag, both losses get inputs of one shape, so that a DAML step can stack them.
    batch: Callable[[StyleModel, Sequence[Example], int, np.random.Generator, bool], Any]
    losses: Callable[[StyleModel], Losses]
    rewriter: Callable[[StyleModel], Callable[[Sequence[Example]], list[list[Edit]]]]  # made once, called by batch
