"""What the stages and the commands need from a style system."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.data.words import Edit
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings

Loss = Callable[[Any, Any, jax.Array, Any], jax.Array]  # (params, batch, key, critic) -> scalar
TARGET = -1  # as a domain's number; the sources count from 0


class Example(NamedTuple):
    words: list[str]
    label: int  # in training its own, in rewriting the wanted one


class Losses(NamedTuple):
    pretrain: Loss  # stage 1, which trains the critic too
    rec: Loss
    style: Loss
    # By the name of a later stage in which the critic is not frozen: what it descends, in place of rec + style.
    with_critic: Mapping[str, Loss] = MappingProxyType({})


def ablated(rec: Loss, style: Loss, settings: Settings) -> tuple[Loss, Loss]:
    """The two losses, with zero in place of one that the settings turn off."""

    def nothing(*_: Any) -> jax.Array:
        return jnp.zeros(())

    return rec if settings.reconstruction else nothing, style if settings.discriminator else nothing


class Schedule(NamedTuple):
    group: int = 4  # the most sentences that stay together on a device, and so share a domain, in a plain step
    adapt_epochs: int = 4
    least_adapt_steps: int = 10
    most_adapt_steps: int = 200
    averages: bool = False  # a stage ends with a mean of its recent weights

    def adapt_steps(self, shots: int, batch_size: int) -> int:
        by_epochs = math.ceil(self.adapt_epochs * shots / batch_size)
        return min(max(by_epochs, self.least_adapt_steps), self.most_adapt_steps)


class System(NamedTuple):
    # Gives a model its backbone and critic, from `--model`, the source domains and the seed.
    init: Callable[[StyleModel, str, Sequence[Sequence[Example]], int], StyleModel]
    meet: Callable[[StyleModel, Sequence[Example]], StyleModel]  # what it learns from the shots without gradients
    lengths: Callable[[StyleModel, Sequence[Sequence[str]]], list[int]]  # of sentences, as `buckets` counts them
    select: Callable[[StyleModel, Sequence[Example]], list[Example]]  # those worth training on
    # Of the domain with that number, padded to a length. With the flag both losses' inputs have one shape, for DAML.
    batch: Callable[[StyleModel, Sequence[Example], int, int, np.random.Generator, bool], Any]
    losses: Callable[[StyleModel], Losses]
    rewriter: Callable[[StyleModel], Callable[[Sequence[Example]], list[list[Edit]]]]  # made once, called by batch
    schedule: Schedule = Schedule()
    meta_learns: bool = True  # whether MAML and DAML apply, which keep one critic frozen for all domains
