"""`Settings` holds the user's choices. It picks a system, whose schema checks them and supplies the defaults."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic

from dam_jax.style import systems
from dam_jax.style.model import System
from dam_jax.style.system_settings import TrainingSettings
from dam_jax.training import configs

_log = logging.getLogger(__name__)


class _Selection(pydantic.BaseModel):
    """The settings that pick a system and its defaults."""

    system: str = systems.FAMILY
    preset: Literal["cpu", "paper"] = "cpu"
    loss: str | None = None  # picks among the systems of a family

    @pydantic.field_validator("system")
    @classmethod
    def _is_a_system(cls, name: str) -> str:
        if name not in systems.names():
            raise ValueError(f"must be one of {', '.join(systems.names())}")
        return name

    @pydantic.field_validator("loss")
    @classmethod
    def _is_in_the_family(cls, loss: str | None, info: pydantic.ValidationInfo) -> str | None:
        if info.data.get("system") == systems.FAMILY and loss not in systems.LOSSES:
            raise ValueError(f"must be one of {', '.join(systems.LOSSES)}")
        return loss

    def as_dict(self) -> dict[str, str]:
        """Only the family reads `loss`."""
        loss = {"loss": self.loss or systems.DEFAULT_LOSSES[self.preset]} if self.system == systems.FAMILY else {}
        return {"system": self.system, "preset": self.preset} | loss

    def name(self) -> str:
        """In the table of systems."""
        return self.as_dict().get("loss", self.system)


class _Resolution(NamedTuple):
    """The caller's choices, the system that they select, and that system's validated settings."""

    chosen: dict[str, Any]
    selection: _Selection
    system_settings: TrainingSettings

    @classmethod
    def of(cls, chosen: dict[str, Any]) -> "_Resolution":
        selection = _Selection.model_validate(chosen)
        schema = systems.SYSTEMS[selection.name()].settings_type
        # A key that no system has is passed on, so that the schema refuses it.
        of_others = _known_names() - schema.model_fields.keys()
        own = {name: value for name, value in chosen.items() if name not in of_others}
        return cls(chosen, selection, schema.with_preset(selection.preset, own))

    @property
    def read(self) -> dict[str, Any]:
        return self.selection.as_dict() | dict(self.system_settings)

    @property
    def unread(self) -> list[str]:
        """The chosen keys that the system ignores. While `loss` is unset, those of distillation may still be read."""
        is_open = "loss" in self.read and "loss" not in self.chosen
        later = systems.SYSTEMS[systems.FOR_SENTENCES].settings_type.model_fields if is_open else {}
        return [name for name in self.chosen if name not in self.read and name not in later]


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Settings:
    """Any system's settings as keywords, as `--config FILE.toml` has them. docs/reference/settings.md explains each.

    `system` and `loss` pick a system. That system checks the values, and supplies its own defaults for the `preset`.
    A key that only other systems read gets a warning. The attributes are the system's own settings, and any others
    that were given. `dataclasses.replace` keeps what was chosen and works out the rest again.

    >>> Settings(system="fgim").hidden
    384
    >>> dataclasses.replace(Settings(system="fgim", layers=3), preset="paper").hidden
    256
    """

    resolution: _Resolution  # the one field, which `dataclasses.replace` hands on beside its changes

    def __init__(self, /, **chosen: Any) -> None:
        replaced = chosen.pop("resolution") if isinstance(chosen.get("resolution"), _Resolution) else None
        object.__setattr__(self, "resolution", _Resolution.of(replaced.chosen | chosen if replaced else chosen))
        _warn_of_unread(self.resolution, replaced)

    @property
    def system_settings(self) -> Any:
        """The system's own typed settings."""
        return self.resolution.system_settings

    @property
    def picked(self) -> System:
        """The system that these settings name."""
        return systems.SYSTEMS[self.resolution.selection.name()]

    def with_values(self, **changes: Any) -> "Settings":
        """`dataclasses.replace`, for code whose type checker knows only the stored field."""
        return dataclasses.replace(self, **changes)

    def chosen_values(self) -> dict[str, Any]:
        """The settings that were given, as opposed to filled in."""
        return dict(self.resolution.chosen)

    def read_values(self) -> dict[str, Any]:
        """Every setting that the system reads."""
        return self.resolution.read

    def __getattr__(self, name: str) -> Any:
        if resolution := vars(self).get("resolution"):  # which is missing while a pickle is being read
            for values in (resolution.read, resolution.chosen):
                if name in values:
                    return values[name]
        raise AttributeError(f"this system has no setting {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.read_values() == other.read_values()

    def __hash__(self) -> int:
        return hash(self.system_settings)

    def __repr__(self) -> str:
        return "Settings(" + ", ".join(f"{name}={value!r}" for name, value in self.read_values().items()) + ")"


def _known_names() -> set[str]:
    """The names of the settings of all systems."""
    of_systems = {name for system in systems.SYSTEMS.values() for name in system.settings_type.model_fields}
    return of_systems | _Selection.model_fields.keys()


def _warn_of_unread(new: _Resolution, replaced: _Resolution | None) -> None:
    unread = [name for name in new.unread if replaced is None or name not in replaced.unread]
    if unread:
        selected = ", ".join(f'{name} = "{new.read[name]}"' for name in ("system", "loss") if name in new.read)
        _log.warning("warning: %s does not read %s", selected, ", ".join(unread))


def to_record(settings: Settings) -> dict[str, Any]:
    """As run.json stores them. `sharding` belongs to the machine, and a run may go on with any."""
    return {name: value for name, value in settings.read_values().items() if name != "sharding"}


def from_record(stored: Mapping[str, Any], source: object) -> Settings:
    """The settings of a run.json. A key counts as chosen if the system reads it and it differs from its default."""
    selection = configs.checked(_Selection, stored, source)
    defaults = dict(systems.SYSTEMS[selection.name()].settings_type.with_preset(selection.preset, {}))
    unread = _known_names() - defaults.keys()
    chosen = {
        name: value
        for name, value in stored.items()
        if name not in unread and (name not in defaults or value != defaults[name])
    }
    return configs.checked(Settings, chosen | selection.as_dict(), source)
