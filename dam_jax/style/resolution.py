"""Resolves the settings of a run, once, before it trains. Afterwards they are only read.

A value comes from the first of these that has one: the caller's choices, the run that the output folder already holds
(`begun`), the data and the machine, and the system's defaults. So a resumed run keeps the values that it began with,
even if the defaults or the machine have changed since.
"""

import json
import typing
from collections.abc import Sequence
from typing import Any

from dam_jax.data.domains import Pair, Row
from dam_jax.errors import InputError
from dam_jax.models import pretrained
from dam_jax.runs.upgrade import Upgraded
from dam_jax.style import systems
from dam_jax.style.settings import Settings
from dam_jax.style.strategies import STRATEGIES
from dam_jax.style.system_settings import Precision, TrainingSettings


def held_out_share(chosen: Settings, begun: Upgraded | None) -> float:
    """The one setting that is needed to read the data, on which the others depend."""
    return _kept_from(begun, chosen).get("held_out_share", chosen.held_out_share)


def for_training(
    chosen: Settings, begun: Upgraded | None, model: str | None, rows: Sequence[Row], sources: int, has_shots: bool
) -> Settings:
    """The settings of `train`. `rows` are all that it trains on, and `sources` is the number of source domains."""
    values, schema = _kept_from(begun, chosen), type(chosen.system_settings)
    if _is_open(chosen, "loss"):
        values["loss"] = _default_loss(chosen, begun, model, rows)
        schema = systems.SYSTEMS[values["loss"]].settings_type
    has_too_few_sources = sources < STRATEGIES[chosen.strategy].min_sources and (sources or has_shots)
    if _is_open(chosen, "strategy") and has_too_few_sources:
        values["strategy"] = "fine-tuning" if sources else "in-domain"
    return chosen.with_values(**values | _machine_defaults(schema, chosen, begun))


def for_adapting(chosen: Settings, begun: Upgraded | None, parent: Settings, parent_run: object) -> Settings:
    """The settings of `adapt`. What was not chosen is the parent's, and what shapes the weights cannot change."""
    before, fixed = parent.read_values(), ("system", "loss", *parent.system_settings.FIXED)
    inherited = parent.chosen_values() | {name: before[name] for name in fixed if name in before}
    merged = Settings(**inherited | chosen.chosen_values())
    for name in fixed:
        if before.get(name) != merged.read_values().get(name):
            raise InputError(
                f"{parent_run} was trained with {name} = {json.dumps(before[name])}, which adapting cannot change"
            )
    from_the_machine = _machine_defaults(type(merged.system_settings), merged, begun)
    return merged.with_values(**_kept_from(begun, merged) | from_the_machine)


def _is_open(settings: Settings, name: str) -> bool:
    return name in settings.read_values() and name not in settings.chosen_values()


def _kept_from(begun: Upgraded | None, chosen: Settings) -> dict[str, Any]:
    """The values of a resumed run for the settings whose defaults have changed between releases."""
    if begun is None:
        return {}
    precision = begun.settings.get("precision")
    kept = begun.former_defaults | ({"precision": precision} if precision in typing.get_args(Precision) else {})
    return {name: value for name, value in kept.items() if _is_open(chosen, name)}


def _default_loss(chosen: Settings, begun: Upgraded | None, model: str | None, rows: Sequence[Row]) -> str:
    """Trains on the data's pairs if it has any, and otherwise on pairs that are distilled from a teacher."""
    if any(isinstance(row, Pair) for row in rows):
        return systems.FOR_PAIRS
    if begun and begun.settings.get("loss") in (chosen.loss, systems.FOR_SENTENCES):
        return begun.settings["loss"]
    # A model that decodes whole sentences must be able to copy. That takes pretrained weights and a stage 1.
    is_trained = chosen.preset == "cpu" and chosen.pretrained and chosen.pretrain_steps > 0
    can_copy = is_trained and not (model and pretrained.reads_bytes(model))
    return systems.FOR_SENTENCES if can_copy else chosen.loss


def _machine_defaults(schema: type[TrainingSettings], chosen: Settings, begun: Upgraded | None) -> dict[str, Any]:
    given, recorded = chosen.chosen_values() | chosen.read_values(), begun.settings if begun else {}
    defaults = schema.for_this_machine()
    return {name: recorded.get(name) or value for name, value in defaults.items() if given.get(name) is None}
