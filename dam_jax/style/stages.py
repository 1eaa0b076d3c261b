"""The steps of DAML-ATM's three stages, and the batches that feed them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from dam_jax import meta
from dam_jax.data import sampling
from dam_jax.style import systems
from dam_jax.style.model import StyleModel
from dam_jax.style.settings import Settings
from dam_jax.style.systems.interface import Example, Losses
from dam_jax.training import descent, machine
from dam_jax.training.descent import State
from dam_jax.training.loop import Stage


class Domain(NamedTuple):
    examples: list[Example]
    pool: sampling.Pool
    number: int = 0


def daml_loss(losses: Losses, settings: Settings) -> Callable[..., Any]:
    return meta.daml(losses.rec, losses.style, settings.inner_lr, settings.inner_steps, method=settings.method)


def daml_gradient(losses: Losses, settings: Settings, mesh: Mesh | None) -> Callable[..., Any]:
    """(params, support, query, key, critic) -> (loss, gradient): one step of the DAML stage."""
    return meta.value_and_grad(daml_loss(losses, settings), mesh=mesh, tasks_per_pass=settings.tasks_per_pass)


def pretraining(model: StyleModel, domains: Sequence[Domain], steps: int, seed: int) -> tuple[Stage, State]:
    """Stage 1: plain training of the model and the discriminator on the source domains."""
    trained = {"params": model.backbone.params, "critic": model.critic}
    gradient = _plain_gradient(systems.of(model.settings).losses(model).pretrain)
    step, state = descent.start(gradient, trained, {}, _adam(model.settings.learning_rate, model.settings))
    return Stage("pretrain", steps, step, _plain_batches(model, domains, (seed, 0))), state


def meta_training(model: StyleModel, domains: Sequence[Domain], steps: int, seed: int) -> tuple[Stage, State]:
    """Stage 2: DAML, with the discriminator frozen."""
    settings = model.settings
    daml = daml_gradient(systems.of(settings).losses(model), settings, machine.mesh())

    def gradient(trained: Any, frozen: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        loss, grads = daml(trained["params"], *batch, key, frozen["critic"])
        return loss, {"params": grads}

    def batch_at(step: int) -> Any:
        rng = np.random.default_rng((seed, 1, step))
        bucket = sampling.draw_bucket([domain.pool for domain in domains], rng)
        support, query = zip(*sampling.daml_domains(len(domains), settings.tasks, rng))
        return (
            _groups(model, [domains[i] for i in support], bucket, settings.support_sentences, rng, alike=True),
            _groups(model, [domains[i] for i in query], bucket, settings.query_sentences, rng, alike=True),
        )

    trained, frozen = {"params": model.backbone.params}, {"critic": model.critic}
    step, state = descent.start(gradient, trained, frozen, _adam(settings.meta_learning_rate, settings))
    return Stage("meta", steps, step, batch_at), state


def plain_training(
    name: str, model: StyleModel, domains: Sequence[Domain], steps: int, seed: int
) -> tuple[Stage, State]:
    """rec + style by ordinary descent: the paper's Algorithm 3 as "adapt", or as "plain" a stage 2 without DAML.

    As "inner" it takes the bare gradient steps that stage 2 was trained through.
    """
    settings = model.settings
    losses = systems.of(settings).losses(model)
    loss = losses.with_critic.get(name, lambda *arguments: losses.rec(*arguments) + losses.style(*arguments))
    rule = descent.Rule(optax.sgd(settings.inner_lr)) if name == "inner" else _adam(settings.learning_rate, settings)
    params, critic = {"params": model.backbone.params}, {"critic": model.critic}
    trained, frozen = (params | critic, {}) if name in losses.with_critic else (params, critic)
    step, state = descent.start(_plain_gradient(loss), trained, frozen, rule)
    return Stage(name, steps, step, _plain_batches(model, domains, (seed, list(STAGES).index(name)))), state


# A stage's place here picks its random numbers, so new ones go at the end.
STAGES: dict[str, Callable[..., tuple[Stage, State]]] = {
    "pretrain": pretraining,
    "meta": meta_training,
    **{name: partial(plain_training, name) for name in ("adapt", "plain", "inner")},
}


def start(name: str, model: StyleModel, domains: Sequence[Domain], steps: int, seed: int) -> tuple[Stage, Any]:
    stage, state = STAGES[name](model, domains, steps, seed)
    stage = stage._replace(step=jax.default_matmul_precision(model.settings.precision)(stage.step))
    if name == "inner" or not systems.of(model.settings).schedule.averages:
        return stage, state
    step, averaged = descent.averaged(stage.step, state)
    return stage._replace(step=step), averaged


def pooled(domains: Sequence[Domain]) -> Domain:
    pool = sampling.Pool.merged([domain.pool for domain in domains], [len(domain.examples) for domain in domains])
    return Domain([example for domain in domains for example in domain.examples], pool)


def with_weights(model: StyleModel, state: State | descent.Averaged) -> StyleModel:
    weights = jax.device_get(state.trained | state.frozen)
    return model._replace(backbone=model.backbone._replace(params=weights["params"]), critic=weights["critic"])


def _adam(rate: float, settings: Settings) -> descent.Rule:
    return descent.adam(rate, settings.warmup_steps, settings.clip_norm)


def _plain_gradient(loss: Callable[..., jax.Array]) -> descent.Gradient:
    return descent.over_groups(lambda weights, group, key: loss(weights["params"], group, key, weights["critic"]))


def _plain_batches(model: StyleModel, domains: Sequence[Domain], seed: tuple[int, int]) -> Callable[[int], Any]:
    size = math.gcd(model.settings.batch_size, systems.of(model.settings).schedule.group)

    def batch_at(step: int) -> Any:
        rng = np.random.default_rng((*seed, step))
        bucket = sampling.draw_bucket([domain.pool for domain in domains], rng)
        turns = sampling.domains_in_turn(len(domains), model.settings.batch_size // size, rng)
        return _groups(model, [domains[i] for i in turns], bucket, size, rng)

    return batch_at


def _groups(
    model: StyleModel, domains: Sequence[Domain], bucket: int, size: int, rng: np.random.Generator, alike: bool = False
) -> Any:
    """A batch of `size` sentences from each of `domains`, stacked."""
    make = systems.of(model.settings).batch
    drawn = [[domain.examples[i] for i in domain.pool.draw(bucket, size, rng)] for domain in domains]
    batches = [
        make(model, own, domain.number, model.buckets[bucket], rng, alike) for domain, own in zip(domains, drawn)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
