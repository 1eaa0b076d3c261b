"""Reads and validates the JSON that dam-jax writes, and the bodies of requests to its service."""

import json
from pathlib import Path
from typing import TypeVar

import pydantic
from etils import epath

from dam_jax.errors import InputError

Record = TypeVar("Record")
Model = TypeVar("Model", bound=pydantic.BaseModel)


def read(path: Path | epath.Path, shape: type[Record], newest: int, what: str) -> Record:
    """Reads a file of format version `newest` or older. `what` completes the error message "PATH is not ..."."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] <= newest:
            return pydantic.TypeAdapter(shape).validate_python(fields)
    except pydantic.ValidationError as error:
        raise InputError(f"{path} is not {what}: {first_cause(error)}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is not {what}") from None
    raise InputError(f"{path} has format version {fields['version']}; upgrade dam-jax to open it")


def validated(path: Path | epath.Path, shape: type[Record]) -> Record:
    """Reads a file that has no version of its own, because the run that it belongs to has one."""
    try:
        return pydantic.TypeAdapter(shape).validate_json(path.read_bytes())
    except pydantic.ValidationError as error:
        raise ValueError(f"{path.name}: {first_cause(error)}") from None


def parsed(body: bytes, shape: type[Model]) -> Model:
    """Validates the body of a request."""
    try:
        return shape.model_validate_json(body.decode("utf-8-sig"))
    except pydantic.ValidationError as error:
        raise InputError(first_cause(error)) from None
    except UnicodeDecodeError:
        raise InputError("the body is not UTF-8") from None


def first_cause(error: pydantic.ValidationError) -> str:
    """Returns the first of pydantic's errors as one line."""
    first = error.errors()[0]
    place = ".".join(str(part)[:40] for part in first["loc"])
    return f"{place}: " * bool(place) + first["msg"].removeprefix("Value error, ")
