"""The paper's six ways to use source domains and a target's shots, and the stages that each of them takes."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from dam_jax.data.domains import Pair, Row
from dam_jax.errors import InputError
from dam_jax.models import pretrained
from dam_jax.style import stages, systems
from dam_jax.style.settings import Settings
from dam_jax.style.stages import PlannedStage

_LEAST_FIRST_STEPS = 60  # in which a model learns to copy


class Strategy(NamedTuple):
    second_stage: stages.StageKind
    # "throughout": the shots are one more domain in both stages. "last": they get their own, now or by `adapt`.
    target: Literal["throughout", "last", "never"]
    least_sources: int = 1  # 0 means that it takes none
    pooled: bool = False  # stage 2 draws from all the sources' rows as one domain

    @property
    def meta_learns(self) -> bool:
        return self.second_stage is stages.META


STRATEGIES = {
    "in-domain": Strategy(stages.PLAIN, "throughout", least_sources=0),
    "joint": Strategy(stages.PLAIN, "throughout"),
    "fine-tuning": Strategy(stages.PLAIN, "last"),
    "domain-shift": Strategy(stages.PLAIN, "never"),
    "maml": Strategy(stages.META, "last", pooled=True),
    "daml": Strategy(stages.META, "last", least_sources=2),
}


def default_loss(settings: Settings, model: str, rows: Sequence[Row]) -> str:
    """Pairs are learned from if the data has them, and otherwise made."""
    if any(isinstance(row, Pair) for row in rows):
        return systems.FOR_PAIRS
    # A model that writes whole sentences must know how to copy, which it cannot without pretraining or without steps.
    is_trained = settings.preset == "cpu" and settings.pretrained and settings.pretrain_steps > 0
    return systems.FOR_SENTENCES if is_trained and not (model and pretrained.reads_bytes(model)) else settings.loss


def for_the_data(settings: Settings, sources: int, has_shots: bool) -> Settings:
    """Fills in the strategy, if the caller left it open."""
    has_too_few = sources < STRATEGIES[settings.strategy].least_sources and (sources or has_shots)
    if "strategy" not in settings.chosen_values() and has_too_few:
        return settings.with_values(strategy="fine-tuning" if sources else "in-domain")
    return settings


def checked(settings: Settings, sources: int, has_shots: bool) -> Strategy:
    """The strategy that the settings name, if the system and the data allow it."""
    name, strategy = settings.strategy, STRATEGIES[settings.strategy]
    if sources and not strategy.least_sources:
        raise InputError(f"{name} takes no source domain; name its one domain with --target")
    if sources < strategy.least_sources:
        raise InputError(
            f"{name} needs a source domain"
            if strategy.least_sources == 1
            else "DAML needs at least two source domains: it adapts on one and is judged on another"
        )
    if strategy.target == "throughout" and not has_shots:
        raise InputError(f"{name} needs --target, and --shots above 0")
    if strategy.meta_learns and not settings.find_system().meta_learns:
        raise InputError(f"{settings.system} has no {name}, which needs one frozen classifier; controlgen has")
    return strategy


def plan_training(strategy: Strategy, settings: Settings, rows: int, shots: int | None) -> list[PlannedStage]:
    """`rows` are the sources', and `shots` is None where there is no target."""
    uses_shots, most_steps = strategy.target == "throughout", settings.find_system().schedule.most_steps
    first = PlannedStage(stages.PRETRAIN, settings.pretrain_steps, "apart", uses_shots)
    if most_steps and settings.preset == "cpu" and "pretrain_steps" not in settings.chosen_values():
        steps = max(most_steps(rows + uses_shots * (shots or 0), settings.system_settings), _LEAST_FIRST_STEPS)
        first = first._replace(steps=steps, may_stop=True)
    plan = [
        first,
        PlannedStage(strategy.second_stage, settings.meta_steps, "pooled" if strategy.pooled else "apart", uses_shots),
    ]
    if shots is not None and strategy.target == "last":
        plan += plan_adaptation(settings, shots, stages.steps_by_name(plan))
    return plan


def plan_adaptation(settings: Settings, shots: int, earlier_steps: Mapping[str, int]) -> list[PlannedStage]:
    """The stages on the shots alone, after stages that took `earlier_steps`."""
    if not shots:
        return [PlannedStage(stages.ADAPT, 0, "none", uses_shots=True)]
    steps, schedule = settings.adapt_steps, settings.find_system().schedule
    may_stop = steps is None and schedule.most_steps is not None
    if steps is None and schedule.most_steps:
        steps = schedule.most_steps(shots, settings.system_settings)
    elif steps is None:
        steps = schedule.adapt_steps(shots, settings.batch_size)
    plan = [PlannedStage(stages.ADAPT, steps, "none", uses_shots=True, may_stop=may_stop)]
    # Weights that come straight from meta-training first get the bare steps that they were trained to expect.
    if earlier_steps.get(stages.META.name) and not earlier_steps.get(stages.ADAPT.name):
        plan.insert(0, PlannedStage(stages.INNER, settings.inner_steps, "none", uses_shots=True))
    return plan
