"""Builds the training loop's step from a gradient function and an Optax optimiser, on one device or many."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from dam_jax import meta
from dam_jax.training.loop import Step

Gradient = Callable[[Any, Any, Any, jax.Array], tuple[jax.Array, Any]]  # (trained, frozen, batch, key)


class State(NamedTuple):
    trained: dict[str, Any]
    frozen: dict[str, Any]
    optimizer: Any


class Optimizer(NamedTuple):
    """An Optax transformation with global-norm clipping, which is separate so that the unclipped norm can be logged."""

    transformation: optax.GradientTransformation
    clip_norm: float = math.inf


def adam(learning_rate: float, warmup_steps: int, clip_norm: float, decay_step: int | None = None) -> Optimizer:
    """Adam with a linear warm-up and then a constant learning rate, which drops to a fifth at `decay_step`.

    The schedule does not depend on the total number of steps, so a finished run can be extended.
    """
    warmup = optax.linear_schedule(learning_rate / (warmup_steps + 1), learning_rate, warmup_steps)
    if decay_step is None:
        return Optimizer(optax.adam(warmup), clip_norm)
    return Optimizer(optax.adam(lambda count: warmup(count) * jnp.where(count < decay_step, 1, 0.2)), clip_norm)


def faster_on(part: str, factor: float, optimizer: Optimizer) -> Optimizer:
    """Multiplies the learning rate of the weights under the key `part` by `factor`.

    The optimiser state is unchanged.
    """

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates: Any
        updates, state = optimizer.transformation.update(grads, state, params)
        return updates | {part: optax.tree.scale(factor, updates[part])}, state

    return optimizer._replace(transformation=optax.GradientTransformation(optimizer.transformation.init, update))


def start(gradient: Gradient, trained: Any, frozen: Any, optimizer: Optimizer) -> tuple[Step, State]:
    """Returns the step function for `loop.train`, and its initial state."""

    def step(state: State, batch: Any, key: jax.Array) -> tuple[State, dict[str, jax.Array]]:
        loss, grads = gradient(state.trained, state.frozen, batch, key)
        norm = optax.tree.norm(grads)
        clipped = optax.tree.scale(jnp.minimum(1, optimizer.clip_norm / norm), grads)
        updates, optimizer_state = optimizer.transformation.update(clipped, state.optimizer)
        state = state._replace(trained=optax.apply_updates(state.trained, updates), optimizer=optimizer_state)
        return state, {"loss": loss, "grad_norm": norm}

    return step, State(trained, frozen, optimizer.transformation.init(trained))


def over_groups(loss: Callable[[dict[str, Any], Any, jax.Array], jax.Array], mesh: Mesh | None) -> Gradient:
    """The gradient of the mean of `loss(weights, group, key)` over a batch's leading axis.

    This is data parallelism: the groups are sharded over the mesh in the same way as the tasks of a meta-batch.
    """

    def group_loss(trained: Any, group: Any, _: None, key: jax.Array, frozen: Any) -> jax.Array:
        return loss(trained | frozen, group, key)

    mean = meta.value_and_grad(group_loss, mesh=mesh)
    return lambda trained, frozen, batch, key: mean(trained, batch, None, key, frozen)


class Averaged(NamedTuple):
    latest: State
    trained: dict[str, Any]  # the moving average of `latest.trained`
    steps: jax.Array

    @property
    def frozen(self) -> dict[str, Any]:
        return self.latest.frozen


def averaged(step: Step, state: State, recency: float = 8) -> tuple[Step, Averaged]:
    """Adds polynomial-decay averaging of the weights, over roughly the last 1/`recency` of the steps.

    After step t, from 0, the average moves towards the weights by recency / (t + recency). This removes the noise of a
    constant learning rate as a decay would, but needs no total number of steps.
    """

    def averaging_step(state: Averaged, *given: Any) -> tuple[Averaged, dict[str, jax.Array]]:
        latest, metrics = step(state.latest, *given)
        mean = optax.incremental_update(latest.trained, state.trained, recency / (state.steps + recency))
        return Averaged(latest, mean, state.steps + 1), metrics  # type: ignore[arg-type]

    return averaging_step, Averaged(state, jax.tree.map(jnp.array, state.trained), jnp.zeros((), jnp.int32))
