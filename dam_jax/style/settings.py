"""The flat `Settings` that users write, and its translation into the typed settings of the system that it names."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pydantic
from pydantic_core import ArgsKwargs

from dam_jax.style import systems
from dam_jax.style.system_settings import TrainingSettings
from dam_jax.training import configs, upgrade

_log = logging.getLogger(__name__)


class _Selection(pydantic.BaseModel):
    """The settings that pick a system and its defaults."""

    system: str = systems.DEFAULT_FAMILY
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
        members = systems.members(info.data.get("system", ""))
        if members and loss not in members:
            raise ValueError(f"must be one of {', '.join(members)}")
        return loss

    def as_dict(self) -> dict[str, str]:
        """Only a family reads `loss`."""
        values = {"system": self.system, "preset": self.preset}
        if systems.members(self.system):
            values["loss"] = self.loss or systems.DEFAULT_LOSSES[self.preset]
        return values

    def settings_type(self) -> type[TrainingSettings]:
        return systems.find(self.system, self.as_dict().get("loss")).settings_type


class _Resolution(NamedTuple):
    """What became of the values that a caller chose."""

    chosen: dict[str, Any]
    read: dict[str, Any]  # every setting that the system reads, with defaults filled in
    system_settings: TrainingSettings

    @property
    def unread(self) -> list[str]:
        """While the loss is open, the data may yet pick one that reads more."""
        is_open = "loss" in self.read and "loss" not in self.chosen
        later = systems.SYSTEMS[systems.FOR_SENTENCES].settings_type.model_fields if is_open else {}
        return [name for name in self.chosen if name not in self.read and name not in later]


@pydantic.dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True, config=configs.STRICT)
class Settings:
    """Any system's settings as keywords, as `--config FILE.toml` has them. docs/style.md explains each.

    `system` and `loss` pick a system. That system checks the values, and supplies its own defaults for the `preset`.
    A key that the system does not read gets a warning. `dataclasses.replace` keeps what was chosen and works out the
    rest again.

    >>> Settings(system="fgim").hidden
    384
    >>> dataclasses.replace(Settings(system="fgim", layers=3), preset="paper").hidden
    256
    """

    # The one stored field, which `dataclasses.replace` hands on beside its changes.
    resolution: pydantic.SkipValidation[Any] = None

    if TYPE_CHECKING:

        def __init__(self, **chosen: Any) -> None: ...

    @pydantic.model_validator(mode="before")
    @classmethod
    def _resolve(cls, arguments: ArgsKwargs | dict[str, Any]) -> ArgsKwargs:
        if not isinstance(arguments, dict) and arguments.args:
            raise TypeError("Settings takes keywords only")
        chosen = dict(arguments if isinstance(arguments, dict) else arguments.kwargs or {})
        replaced = chosen.pop("resolution") if isinstance(chosen.get("resolution"), _Resolution) else None
        if replaced:
            chosen = replaced.chosen | chosen
        selection = _Selection(**chosen)
        settings_type = selection.settings_type()
        # A key of no system at all is passed on, for this one to refuse.
        of_others = _every_default().keys() - settings_type.model_fields.keys()
        own = {name: value for name, value in chosen.items() if name not in of_others}
        system_settings = settings_type.with_preset(selection.preset, own)
        resolution = _Resolution(chosen, selection.as_dict() | dict(system_settings), system_settings)
        _warn_of_unread(resolution, replaced)
        return ArgsKwargs((), {"resolution": resolution})

    @property
    def system_settings(self) -> Any:
        """The system's own typed settings."""
        return self.resolution.system_settings

    def find_system(self) -> systems.System:
        """The entry in the table of systems that these settings pick."""
        return systems.find(self.system, self.loss)

    def with_values(self, **changes: Any) -> "Settings":
        """`dataclasses.replace`, for code whose type checker knows only the stored field."""
        return dataclasses.replace(self, **changes)

    def chosen_values(self) -> dict[str, Any]:
        """The settings that were given, as opposed to filled in."""
        return dict(self.resolution.chosen)

    def read_values(self) -> dict[str, Any]:
        """Every setting that the system reads."""
        return dict(self.resolution.read)

    def __getattr__(self, name: str) -> Any:
        if resolution := vars(self).get("resolution"):  # which is missing while a pickle is being read
            for values in (resolution.read, resolution.chosen):
                if name in values:
                    return values[name]
            if name in (defaults := _every_default()):
                return defaults[name]
        raise AttributeError(f"there is no setting {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.read_values() == other.read_values()

    def __hash__(self) -> int:
        return hash(self.system_settings)

    def __repr__(self) -> str:
        return "Settings(" + ", ".join(f"{name}={value!r}" for name, value in self.read_values().items()) + ")"


def _every_default() -> dict[str, Any]:
    """Every setting of any system, with its default in the first that has it."""
    types = [system.settings_type for system in reversed(systems.SYSTEMS.values())]
    fields = {name: field.default for each in types for name, field in each.model_fields.items()}
    return fields | _Selection().as_dict()


def _warn_of_unread(new: _Resolution, replaced: _Resolution | None) -> None:
    unread = [name for name in new.unread if replaced is None or name not in replaced.unread]
    if unread:
        selected = ", ".join(f'{name} = "{new.read[name]}"' for name in ("system", "loss") if name in new.read)
        _log.warning("warning: %s does not read %s", selected, ", ".join(unread))


def to_record(settings: Settings) -> dict[str, Any]:
    """As run.json stores them. `sharding` belongs to the machine, and a run may go on with any."""
    return {name: value for name, value in settings.read_values().items() if name != "sharding"}


def from_record(stored: Mapping[str, Any], source: object) -> Settings:
    """Keys that the record's system does not read, or that have their default, were no choices."""
    stored = upgrade.settings(stored, "style")
    selection = configs.checked(_Selection, stored, source)
    defaults = dict(selection.settings_type().with_preset(selection.preset, {}))
    unread = _every_default().keys() - defaults.keys()
    chosen = {
        name: value
        for name, value in stored.items()
        if name not in unread and (name not in defaults or value != defaults[name])
    }
    return configs.checked(Settings, chosen | selection.as_dict(), source)
