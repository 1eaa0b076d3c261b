"""Describes the public interface of whichever dam-jax is imported: its names, signatures, flags and routes.

`interface_0_1_0.json` is what this printed for release 0.1.0:

    python tests/released/interface.py A_KYC_RUN > interface.json
"""

import dataclasses
import importlib
import inspect
import json
import sys
import tempfile
from pathlib import Path

import typer

# Beside every `__all__`, the manual showed these.
SHOWN = {"dam_jax.data.domains": ["read_split"]}
MODULES = (
    *("dam_jax.cli", "dam_jax.data", "dam_jax.errors", "dam_jax.kyc", "dam_jax.meta", "dam_jax.models"),
    *("dam_jax.models.decoding", "dam_jax.style", "dam_jax.style.systems", "dam_kernels.sparse_counts"),
)


def _plain(default):
    if default is inspect.Parameter.empty:
        return "required"
    return json.dumps(default) if isinstance(default, str | int | float | None) else "an object"


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, _plain(each.default)] for each in parameters]


def _object(value):
    if isinstance(value, dict):
        return {"members": list(value)}
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return {}
    described = {"parameters": _parameters(value)}
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("dam_")]
        members = {name for base in own for name in vars(base) if not name.startswith(("_", "model_"))}
        members |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        described["members"] = sorted(members)
    return described


def names():
    exported = {module: importlib.import_module(module).__all__ for module in MODULES} | SHOWN
    return {
        f"{module}.{name}": _object(getattr(importlib.import_module(module), name))
        for module, own in exported.items()
        for name in own
    }


def commands(command=None, path="dam"):
    from dam_jax import cli

    command = command or typer.main.get_command(cli.app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    found = {
        path: {
            "arguments": [[each.name, each.required, each.nargs] for each in arguments],
            "flags": {
                flag: [each.required, _plain(each.default)]
                for each in command.params
                if each not in arguments
                for flag in each.opts
            },
        }
    }
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found


def routes(run):
    from dam_jax import kyc
    from dam_jax.kyc.service import routes
    from dam_jax.kyc.service.registry import Registry

    with tempfile.TemporaryDirectory() as folder:
        paths = routes.application(kyc.load(run), Registry(Path(folder, "db"), create=True)).openapi()["paths"]
    return {
        f"{method.upper()} {path}": next(iter(operation["responses"]))  # that of success
        for path, methods in paths.items()
        for method, operation in methods.items()
    }


if __name__ == "__main__":
    parts = {"names": names(), "commands": commands(), "routes": routes(sys.argv[1])}
    lines = [
        f"{json.dumps(f'{part}: {key}')}: {json.dumps(value)}" for part in parts for key, value in parts[part].items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
