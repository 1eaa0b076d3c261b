"""Changes to a frozen dataclass of settings, from flags or from `--config FILE.toml`, checked by pydantic."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from dam_jax.errors import InputError

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

Settings = TypeVar("Settings", bound=Any)


def changed(settings: Settings, changes: Mapping[str, Any], source: object = "settings") -> Settings:
    """`settings` with `changes`, checked. `source` names where they came from, for the message."""
    try:
        return pydantic.TypeAdapter(type(settings)).validate_python(dataclasses.asdict(settings) | dict(changes))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = (
            "no such setting"
            if first["type"] == "unexpected_keyword_argument"
            else first["msg"].removeprefix("Value error, ")
        )
        raise InputError(f"{source}: {first['loc'][0]}: {cause}") from None


def from_file(path: Path, defaults: Settings) -> Settings:
    try:
        return changed(defaults, tomllib.loads(path.read_text("utf-8-sig")), path)
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def chosen(defaults: Settings, config: Path | None, **flags: Any) -> Settings:
    """A command's settings: flags that were given, over the file, over the defaults."""
    filed = defaults if config is None else from_file(config, defaults)
    return changed(filed, {name: value for name, value in flags.items() if value is not None})
