"""What the stages and the commands need from a style system."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dam_jax.style.model import StyleModel
from dam_jax.style.words import Edit

Loss = Callable[[Any, Any, jax.Array, Any], jax.Array]  # (params, batch, key, critic) -> scalar


class Example(NamedTuple):
    words: list[str]
    label: int  # in training its own, in rewriting the wanted one


class Losses(NamedTuple):
    pretrain: Loss  # stage 1; the only one that trains the critic
    rec: Loss
    style: Loss


class System(NamedTuple):
    init: Callable[[StyleModel, Sequence[Sequence[Example]], jax.Array], StyleModel]  # given the source domains
    meet: Callable[[StyleModel, Sequence[Example]], StyleModel]  # what it learns from the shots without gradients
    select: Callable[[StyleModel, Sequence[Example]], list[Example]]  # those worth training on
    # Padded to a length. With the flag, both losses get inputs of one shape, so that a DAML step can stack them.
    batch: Callable[[StyleModel, Sequence[Example], int, np.random.Generator, bool], Any]
    losses: Callable[[StyleModel], Losses]
    rewrite: Callable[[StyleModel, Sequence[Example]], list[list[Edit]]]
