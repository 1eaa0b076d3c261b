"""The flat `Settings` that users write, and its translation into the typed settings of the system that it names."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pydantic
from pydantic_core import ArgsKwargs

from dam_jax.style import systems
from dam_jax.style.system_settings import TrainingSettings
from dam_jax.training import configs

_log = logging.getLogger(__name__)


class _Selection(pydantic.BaseModel):
    """The settings that pick a system and its defaults."""

    system: str = systems.DEFAULT_FAMILY
    preset: Literal["cpu", "paper"] = "cpu"
    loss: str | None = None  # picks among the systems of a family

    resolution: None = None  # the one key of `Settings` that is no setting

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
        later = systems.SYSTEMS[systems.FOR_MANY_SENTENCES].settings_type.model_fields if is_open else {}
        return [name for name in self.chosen if name not in self.read and name not in later]


@pydantic.dataclasses.dataclass(frozen=True, eq=False, repr=False, config=configs.STRICT)
class Settings:
    """Any system's settings in one flat list, as `--config FILE.toml` has them. docs/style.md explains each.

    `system` and `loss` pick a system. That system checks the values, and supplies its own defaults for the `preset`;
    those shown here are T5's. A key that the system does not read gets a warning. `dataclasses.replace` keeps what
    was chosen and works out the rest again.

    >>> Settings(system="fgim").hidden
    384
    >>> dataclasses.replace(Settings(system="fgim", layers=3), preset="paper").hidden
    256
    """

    # Not for callers: `dataclasses.replace` hands it on. It must stay first; see `_chosen_values`.
    resolution: dataclasses.InitVar[Any] = dataclasses.field(default=None, kw_only=True)

    # These keys are released, in this order. A system's further keys need no line here.
    loss: str = "infill"
    pretrain_steps: int = 120
    meta_steps: int = 60
    adapt_steps: int | None = None
    batch_size: int = 32
    learning_rate: float = 6e-4
    meta_learning_rate: float = 1e-4
    warmup_steps: int = 15
    clip_norm: float = 1.0
    dropout: float = 0.0
    tasks: int = 4
    support_sentences: int = 2
    query_sentences: int = 2
    inner_steps: int = 1
    inner_lr: float = 1e-2
    method: str = "auto"
    tasks_per_pass: int | None = None
    dtype: str = "float32"
    buckets: tuple[int, ...] | None = None
    beams: int = 4
    reranker: str | None = None
    checkpoint_every: int = 100
    checkpoint_seconds: float = 300
    strategy: str = "daml"
    reconstruction: bool = True
    discriminator: bool = True
    pretrained: bool = True
    gumbel: bool = False
    system: str = "t5"
    preset: str = "cpu"
    vocabulary: int = 4000
    embedding: int = 128
    hidden: int = 192
    style_width: int = 64
    filters: int = 64
    layers: int = 2
    word_dropout: float = 0.15
    word_shuffle: int = 0
    style_weight: float = 0.1
    content_weight: float = 0.4
    temperature: float = 1.0
    candidates: int = 16
    latent_step: float = 0.5
    latent_margin: float = 2.0
    precision: str = "highest"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _resolve(cls, arguments: ArgsKwargs | dict[str, Any]) -> ArgsKwargs:
        if not isinstance(arguments, dict):
            arguments = dict(zip(_FLAT_DEFAULTS, arguments.args)) | (arguments.kwargs or {})
        chosen = _chosen_values(arguments)
        selection = _Selection(**chosen)
        settings_type = selection.settings_type()
        own = {name: value for name, value in chosen.items() if name in settings_type.model_fields}
        system_settings = settings_type.with_preset(selection.preset, own)
        resolution = _Resolution(chosen, selection.as_dict() | dict(system_settings), system_settings)

        # A key of no system at all is passed on, for pydantic to refuse.
        further_keys = _known_keys() - _FLAT_DEFAULTS.keys()
        flat = {name: value for name, value in (chosen | resolution.read).items() if name not in further_keys}
        return ArgsKwargs((), flat | {"resolution": (resolution, arguments.get("resolution"))})

    def __post_init__(self, resolution: tuple[_Resolution, _Resolution | None]) -> None:
        new, replaced = resolution
        object.__setattr__(self, "resolution", new)
        _warn_of_unread(new, replaced)

    @property
    def _resolved(self) -> _Resolution:
        return vars(self)["resolution"]

    @property
    def system_settings(self) -> Any:
        """The system's own typed settings."""
        return self._resolved.system_settings

    def find_system(self) -> systems.System:
        """The entry in the table of systems that these settings pick."""
        return systems.of(self)

    def chosen_values(self) -> dict[str, Any]:
        """The settings that were given, as opposed to filled in."""
        return dict(self._resolved.chosen)

    def read_values(self) -> dict[str, Any]:
        """Every setting that the system reads."""
        return dict(self._resolved.read)

    def __getattr__(self, name: str) -> Any:
        """Finds the keys that only the system declares."""
        resolution = vars(self).get("resolution")
        if resolution is None or name not in resolution.read:
            raise AttributeError(f"there is no setting {name!r}")
        return resolution.read[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.read_values() == other.read_values()

    def __hash__(self) -> int:
        return hash(self.system_settings)

    def __repr__(self) -> str:
        return "Settings(" + ", ".join(f"{name}={value!r}" for name, value in self.read_values().items()) + ")"


_FLAT_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Settings)}


def _known_keys() -> set[str]:
    return set(_FLAT_DEFAULTS).union(*(system.settings_type.model_fields for system in systems.SYSTEMS.values()))


def _chosen_values(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`dataclasses.replace` passes its changes first, then `resolution`, and then every field that it did not change.

    Those last are mostly the old system's defaults, which must not be mistaken for choices.
    """
    if not isinstance(arguments.get("resolution"), _Resolution):
        return dict(arguments)
    names = list(arguments)
    changes = {name: arguments[name] for name in names[: names.index("resolution")]}
    return arguments["resolution"].chosen | changes


def _warn_of_unread(new: _Resolution, replaced: _Resolution | None) -> None:
    unread = [name for name in new.unread if replaced is None or name not in replaced.unread]
    if new.chosen.keys() >= _FLAT_DEFAULTS.keys():  # a copy through `asdict`, which names every key
        unread = [name for name in unread if new.chosen[name] != _FLAT_DEFAULTS.get(name)]
    if unread:
        selected = ", ".join(f'{name} = "{new.read[name]}"' for name in ("system", "loss") if name in new.read)
        _log.warning("warning: %s does not read %s", selected, ", ".join(unread))


def to_record(settings: Settings) -> dict[str, Any]:
    """As run.json stores them."""
    return dataclasses.asdict(settings) | settings.read_values()


def from_record(stored: Mapping[str, Any], source: object) -> Settings:
    """A record has every key. Those that its system does not read, or that have their default, were no choices."""
    selection = configs.checked(_Selection, stored, source)
    defaults = dict(selection.settings_type().with_preset(selection.preset, {}))
    unread = _known_keys() - defaults.keys()
    chosen = {
        name: value
        for name, value in stored.items()
        if name not in unread and (name not in defaults or value != defaults[name])
    }
    return configs.checked(Settings, chosen | selection.as_dict(), source)


def compared_defaults(settings: Settings) -> dict[str, Any]:
    """The keys by which a resumed run is recognised, each with the value that a record without it stands for."""
    own_defaults = dict(type(settings.system_settings)())
    return {name: (own_defaults | _FLAT_DEFAULTS)[name] for name in settings.read_values()}
