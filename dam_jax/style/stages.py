"""The kinds of training stage: each one's loss, optimiser and batches."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import optax
from jax.sharding import Mesh

from dam_jax import meta
from dam_jax.models.weights import sharding
from dam_jax.style import batches
from dam_jax.style.batches import BatchAt, Domain
from dam_jax.style.losses import Loss, Losses, summed
from dam_jax.style.model import StyleModel, Weights
from dam_jax.style.system_settings import MetaSettings, TrainingSettings
from dam_jax.training import descent, loop, placement, precision


class Objective(NamedTuple):
    gradient: descent.Gradient
    optimizer: descent.Optimizer
    trains_critic: bool = False


class StageKind(NamedTuple):
    name: str  # in run.json, metrics.jsonl and the checkpoints' folder
    random_stream: int  # stored runs resume with this, so it must never change
    objective: Callable[[StyleModel, Mesh | None], Objective]
    batches: Callable[[StyleModel, Sequence[Domain], tuple[int, int]], BatchAt] = batches.plain_batches
    may_average: bool = True  # whether its result may be an average of its recent weights


class PlannedStage(NamedTuple):
    """One stage of one run."""

    kind: StageKind
    steps: int
    sources: Literal["apart", "pooled", "none"]  # how it reads the source domains
    uses_shots: bool
    stops_early: bool = False  # whether it ends once the validation loss stops falling


def steps_by_name(plan: Sequence[PlannedStage]) -> dict[str, int]:
    """As run.json records a plan."""
    return {stage.kind.name: stage.steps for stage in plan}


def daml_loss(losses: Losses, settings: MetaSettings) -> Callable[..., Any]:
    return meta.daml(losses.rec, losses.style, settings.inner_lr, settings.inner_steps, method=settings.method)


def _adam(learning_rate: float, settings: TrainingSettings) -> descent.Optimizer:
    return descent.adam(learning_rate, settings.warmup_steps, settings.clip_norm)


def _gradient_of(loss: Loss, mesh: Mesh | None) -> descent.Gradient:
    return descent.over_groups(lambda weights, group, key: loss(weights["params"], group, key, weights["critic"]), mesh)


def _pretraining(model: StyleModel, mesh: Mesh | None) -> Objective:
    settings = model.system_settings
    gradient = _gradient_of(model.system.losses(model).pretrain, mesh)
    return Objective(gradient, _adam(settings.learning_rate, settings), trains_critic=True)


def _meta_training(model: StyleModel[MetaSettings, Any], mesh: Mesh | None) -> Objective:
    settings = model.system_settings
    task_loss = daml_loss(model.system.losses(model), settings)
    mean_over_tasks = meta.value_and_grad(task_loss, mesh=mesh, tasks_per_pass=settings.tasks_per_pass)

    def gradient(trained: Any, frozen: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        arguments = trained["params"], *batch, key, frozen["critic"]
        with jax.default_matmul_precision(precision.of_inner_steps(settings.precision, settings.method)):
            loss, grads = mean_over_tasks(*arguments)
        return loss, {"params": grads}

    return Objective(gradient, _adam(settings.meta_learning_rate, settings))


def _plain_training(stage_name: str) -> Callable[[StyleModel, Mesh | None], Objective]:
    def objective(model: StyleModel, mesh: Mesh | None) -> Objective:
        settings, losses = model.system_settings, model.system.losses(model)
        trains_critic = stage_name in losses.with_critic
        loss = losses.with_critic[stage_name] if trains_critic else summed(losses.rec, losses.style)
        return Objective(_gradient_of(loss, mesh), _adam(settings.learning_rate, settings), trains_critic)

    return objective


def _inner_steps(model: StyleModel[MetaSettings, Any], mesh: Mesh | None) -> Objective:
    losses = model.system.losses(model)
    sgd = descent.Optimizer(optax.sgd(model.system_settings.inner_lr))
    return Objective(_gradient_of(summed(losses.rec, losses.style), mesh), sgd)


# Stage 1 trains the model and its critic on the source domains.
PRETRAIN = StageKind("pretrain", 0, _pretraining)
# Stage 2 either differentiates through inner steps, or is ordinary training.
META = StageKind("meta", 1, _meta_training, batches.task_batches)
PLAIN = StageKind("plain", 3, _plain_training("plain"))
# On the target come the plain SGD steps that META differentiated through, and then Adam (the paper's Algorithm 3).
INNER = StageKind("inner", 4, _inner_steps, may_average=False)
ADAPT = StageKind("adapt", 2, _plain_training("adapt"))


def start(
    kind: StageKind, model: StyleModel, domains: Sequence[Domain], steps: int, seed: int
) -> tuple[loop.Stage, descent.State | descent.Averaged]:
    """The stage as the training loop takes it, and its first state."""
    placed = placement.choose(model.system_settings.sharding, model.state.weights)
    # The weights are placed first, so that the optimiser state is sharded as they are.
    objective, weights = kind.objective(model, placed.mesh), placement.place(model.state.weights, placed)
    params, critic = {"params": weights.params}, {"critic": weights.critic}
    trained, frozen = (params | critic, {}) if objective.trains_critic else (params, critic)

    state: descent.State | descent.Averaged
    step, state = descent.start(objective.gradient, trained, frozen, objective.optimizer)
    step = jax.default_matmul_precision(model.system_settings.precision)(step)
    if kind.may_average and model.system_settings.SCHEDULE.averages:
        step, state = descent.averaged(step, state)
    return loop.Stage(kind.name, steps, step, kind.batches(model, domains, (seed, kind.random_stream)), placed), state


def weights_in(state: descent.State | descent.Averaged) -> Weights:
    return Weights(**jax.tree.map(sharding.fetch, state.trained | state.frozen))
