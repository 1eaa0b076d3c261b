"""Fills in what the caller left open, from the data and the machine.

A run that has `begun` keeps what it was given then, even if the defaults or the machine have changed since.
"""

import typing
from collections.abc import Sequence

from dam_jax.data.domains import Pair, Row
from dam_jax.models import pretrained
from dam_jax.runs.upgrade import Upgraded
from dam_jax.style import systems
from dam_jax.style.settings import Settings
from dam_jax.style.stages import PlannedStage
from dam_jax.style.strategies import STRATEGIES
from dam_jax.style.system_settings import Precision


def as_begun(settings: Settings, begun: Upgraded | None) -> Settings:
    if begun is None:
        return settings
    precision = begun.settings.get("precision")
    kept = begun.former_defaults | ({"precision": precision} if precision in typing.get_args(Precision) else {})
    left_open = settings.read_values().keys() - settings.chosen_values().keys()
    return settings.with_values(**{name: value for name, value in kept.items() if name in left_open})


def with_a_loss(settings: Settings, model: str | None, rows: Sequence[Row], begun: Upgraded | None) -> Settings:
    """Pairs are learned from if the data has them, and otherwise made."""
    if "loss" not in settings.read_values() or "loss" in settings.chosen_values():
        return settings
    if any(isinstance(row, Pair) for row in rows):
        return settings.with_values(loss=systems.FOR_PAIRS)
    if begun and begun.settings.get("loss") in (settings.loss, systems.FOR_SENTENCES):
        return settings.with_values(loss=begun.settings["loss"])
    # A model that writes whole sentences must know how to copy, which it cannot without pretraining or without steps.
    is_trained = settings.preset == "cpu" and settings.pretrained and settings.pretrain_steps > 0
    can_copy = is_trained and not (model and pretrained.reads_bytes(model))
    return settings.with_values(loss=systems.FOR_SENTENCES if can_copy else settings.loss)


def with_a_strategy(settings: Settings, sources: int, has_shots: bool) -> Settings:
    has_too_few = sources < STRATEGIES[settings.strategy].min_sources and (sources or has_shots)
    if "strategy" not in settings.chosen_values() and has_too_few:
        return settings.with_values(strategy="fine-tuning" if sources else "in-domain")
    return settings


def for_this_machine(settings: Settings, begun: Upgraded | None) -> Settings:
    recorded, defaults = begun.settings if begun else {}, settings.system_settings.for_this_machine()
    left_open = (name for name in defaults if getattr(settings, name) is None)
    return settings.with_values(**{name: recorded.get(name) or defaults[name] for name in left_open})


def with_steps_as_begun(plan: Sequence[PlannedStage], begun: Upgraded | None) -> list[PlannedStage]:
    steps = begun.stages if begun else {}
    return [each._replace(steps=steps.get(each.kind.name, each.steps)) if each.stops_early else each for each in plan]
