"""The paper's six ways to use source domains and a target's shots, and the stages that each of them takes."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from dam_jax.errors import InputError
from dam_jax.runs.upgrade import Upgraded
from dam_jax.style import stages
from dam_jax.style.settings import Settings
from dam_jax.style.stages import PlannedStage
from dam_jax.style.system_settings import MetaSettings

_MIN_FIRST_STEPS = 60  # stage 1 needs this many steps to learn to copy


class Strategy(NamedTuple):
    second_stage: stages.StageKind
    # "throughout": the shots are one more domain in both stages. "last": they get a last stage, in `train` or `adapt`.
    target: Literal["throughout", "last", "never"]
    min_sources: int = 1  # 0 means that it takes none
    pooled: bool = False  # stage 2 draws from all the sources' rows as one domain

    @property
    def meta_learns(self) -> bool:
        return self.second_stage is stages.META


STRATEGIES = {
    "in-domain": Strategy(stages.PLAIN, "throughout", min_sources=0),
    "joint": Strategy(stages.PLAIN, "throughout"),
    "fine-tuning": Strategy(stages.PLAIN, "last"),
    "domain-shift": Strategy(stages.PLAIN, "never"),
    "maml": Strategy(stages.META, "last", pooled=True),
    "daml": Strategy(stages.META, "last", min_sources=2),
}


def checked(settings: Settings, sources: int, has_shots: bool) -> Strategy:
    """The strategy that the settings name, if the system and the data allow it."""
    name, strategy = settings.strategy, STRATEGIES[settings.strategy]
    if sources and not strategy.min_sources:
        raise InputError(f"{name} takes no source domain; name its one domain with --target")
    if sources < strategy.min_sources:
        raise InputError(
            f"{name} needs a source domain"
            if strategy.min_sources == 1
            else "DAML needs at least two source domains: give another, or set --strategy fine-tuning"
        )
    if strategy.target == "throughout" and not has_shots:
        raise InputError(f"{name} needs --target, and --shots above 0")
    if strategy.meta_learns and not isinstance(settings.system_settings, MetaSettings):
        raise InputError(f"{settings.system} has no {name}, which needs one frozen classifier; change --strategy")
    return strategy


def plan_training(
    strategy: Strategy, settings: Settings, rows: int, shots: int | None, begun: Upgraded | None = None
) -> list[PlannedStage]:
    """The stages of `train`. `rows` counts the sources' rows, and `shots` is None if there is no target."""
    uses_shots = strategy.target == "throughout"
    max_steps = settings.system_settings.max_steps(rows + uses_shots * (shots or 0))
    first = PlannedStage(stages.PRETRAIN, settings.pretrain_steps, "apart", uses_shots)
    if max_steps and settings.preset == "cpu" and "pretrain_steps" not in settings.chosen_values():
        first = _stopping_early(first._replace(steps=max(max_steps, _MIN_FIRST_STEPS)), begun)
    plan = [
        first,
        PlannedStage(strategy.second_stage, settings.meta_steps, "pooled" if strategy.pooled else "apart", uses_shots),
    ]
    if shots is not None and strategy.target == "last":
        plan += plan_adaptation(settings, shots, stages.steps_by_name(plan), begun)
    return plan


def plan_adaptation(
    settings: Settings, shots: int, earlier_steps: Mapping[str, int], begun: Upgraded | None = None
) -> list[PlannedStage]:
    """The stages on the shots alone, after stages that took `earlier_steps`."""
    if not shots:
        return [PlannedStage(stages.ADAPT, 0, "none", uses_shots=True)]
    own = settings.system_settings
    steps, max_steps = own.adapt_steps, own.max_steps(shots)
    stops_early = steps is None and max_steps is not None
    if steps is None:
        steps = max_steps or own.SCHEDULE.adapt_steps(shots, own.batch_size)
    last = PlannedStage(stages.ADAPT, steps, "none", uses_shots=True)
    plan = [_stopping_early(last, begun) if stops_early else last]
    # Weights that come straight from meta-training first take the SGD steps that they were trained to expect.
    if earlier_steps.get(stages.META.name) and not earlier_steps.get(stages.ADAPT.name):
        plan.insert(0, PlannedStage(stages.INNER, settings.inner_steps, "none", uses_shots=True))
    return plan


def _stopping_early(stage: PlannedStage, begun: Upgraded | None) -> PlannedStage:
    """The step limit of such a stage depends on the machine, so a resumed run keeps the one that it began with."""
    recorded = begun.stages if begun else {}
    return stage._replace(steps=recorded.get(stage.kind.name, stage.steps), stops_early=True)
