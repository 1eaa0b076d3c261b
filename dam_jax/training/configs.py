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


def changed(settings: Settings | type[Settings], changes: Mapping[str, Any], source: object = "settings") -> Settings:
    """`settings` with `changes`, checked. `source` names where they came from, for the message.

    Given a class, its defaults fill in the rest, and may depend on the changes.
    """
    kind, start = (settings, {}) if isinstance(settings, type) else (type(settings), dataclasses.asdict(settings))
    try:
        return pydantic.TypeAdapter(kind).validate_python(start | dict(changes))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = (
            "no such setting"
            if first["type"] == "unexpected_keyword_argument"
            else first["msg"].removeprefix("Value error, ")
        )
        raise InputError(f"{source}: {first['loc'][0]}: {cause}") from None


def chosen(defaults: Settings | type[Settings], config: Path | None, **flags: Any) -> Settings:
    """A command's settings: flags that were given, over the file, over the defaults."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        filed = {} if config is None else tomllib.loads(config.read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"cannot read {config}: {error}") from None
    return changed(defaults, filed | given, "settings" if config is None else f"settings, with {config}")
