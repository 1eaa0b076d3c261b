"""Settings, from flags or from `--config FILE.toml`, checked by pydantic."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from dam_jax.errors import InputError

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

Settings = TypeVar("Settings")


def checked(kind: type[Settings], values: Mapping[str, Any], source: object = "settings") -> Settings:
    """Builds the settings class `kind` from `values`. An error message begins with `source`."""
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = (
            "no such setting"
            if first["type"] in ("unexpected_keyword_argument", "extra_forbidden")
            else first["msg"].removeprefix("Value error, ")
        )
        raise InputError(f"{source}: {first['loc'][0]}: {cause}") from None


def chosen(
    kind: type[Settings], config: Path | None, inherited: Mapping[str, Any] | None = None, **flags: Any
) -> Settings:
    """Resolves a command's settings. Flags override the file, then a run's `inherited` settings, then the defaults."""
    from_flags = {name: value for name, value in flags.items() if value is not None}
    try:
        from_file = {} if config is None else tomllib.loads(config.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {config}: {error}") from None
    start = dict(inherited or {})
    return checked(kind, start | from_file | from_flags, "settings" if config is None else f"settings, with {config}")
