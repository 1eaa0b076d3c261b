"""The folder of `train`, `record` or `attribute`. Its manifest stops a different call from resuming the work.

Arrays are identified by checksums, and functions by digests of their jaxprs. Another device or library version may
trace the same function to a different jaxpr. In that case, and in folders of version 1, a function is identified by a
numerical probe instead.
"""

import contextlib
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pydantic
from etils import epath

from dam_jax import meta
from dam_jax.data.disk import outputs
from dam_jax.errors import InputError
from dam_jax.runs import host_arrays, hosts, locks, storage
from dam_kernels.jaxprs import digests

FILE, VERSION = "training.json", 3
_SAVED = "checkpoints"
_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-4, 5e-2
_KEPT_BATCH_CHECKSUMS = 3  # of the two checkpoints, and of one that is being saved


class TracedFunction(NamedTuple):
    """A function that defines the work, such as the optimiser's update."""

    jaxpr: Any
    probe: Callable[[], Sequence[float]]  # computes a few numbers that distinguish it from most other functions
    is_portable: bool = False  # whether every device gives the same jaxpr, and the same numbers in float32


class Record(pydantic.BaseModel):
    version: int
    kind: str
    made_from: dict[str, Any]  # checksums, sizes, and the numbers of each function's probe
    digests: dict[str, dict[str, str]] = {}  # by function, and by the environment that traced it
    batches: dict[int, int] = {}  # for `train`: the checksum of all batches before each checkpoint's step


def describe_start(weights: Any, frozen: Any, key: jax.Array) -> dict[str, Any]:
    arrays = {"starting weights": weights, "frozen weights": frozen, "key": key}
    shapes = host_arrays.checksum([np.array(np.shape(leaf), np.int64) for leaf in jax.tree.leaves(weights)])
    return {"shapes of the trained weights": shapes} | {
        name: host_arrays.checksum(tree) for name, tree in arrays.items()
    }


class Folder:
    """Every process has its own instance, and only the first process writes."""

    def __init__(self, path: epath.Path, kind: str) -> None:
        self.path, self.is_new = path, not (path / _SAVED).exists()
        self.record = Record(version=VERSION, kind=kind, made_from={}) if self.is_new else _read(path)
        if self.record.kind != kind:
            raise InputError(f"{path} holds the work of {self.record.kind}, not of {kind}; choose another folder")

    def refusal(self, name: str) -> InputError:
        return InputError(f"{self.path} holds another run (it differs in its {name}); choose another folder")

    def require_same(self, made_from: Mapping[str, Any]) -> None:
        """Compares each value with the manifest's, and adds those that the manifest lacks."""
        for name, value in made_from.items():
            if self.record.made_from.setdefault(name, value) != value:
                raise self.refusal(name)

    def require_same_function(self, name: str, function: TracedFunction) -> None:
        known, environment = self.record.digests.setdefault(name, {}), _environment(function.is_portable)
        digest = digests.of(function.jaxpr, host_arrays.checksum)
        if digest not in known.values():
            if environment in known:
                raise self.refusal(name)
            found = list(function.probe())
            is_exact = function.is_portable or (self.record.version == 1 and meta.current_target().is_cpu)
            tolerance = _FLOAT32_TOLERANCE if is_exact else _BFLOAT16_TOLERANCE
            if found and not _is_close(self.record.made_from.setdefault(name, found), found, tolerance):
                raise self.refusal(name)
        known[environment] = digest

    def record_batches(self, step: int, checksum: int) -> None:
        earlier = sorted(each for each in self.record.batches.items() if each[0] < step)
        self.record.batches = dict([*earlier, (step, checksum)][-_KEPT_BATCH_CHECKSUMS:])

    def save(self) -> None:
        """Call only after every check has passed, so that a refused call leaves the folder unchanged."""
        self.record.version = VERSION
        text = json.dumps(self.record.model_dump(), indent=2) + "\n"

        def write() -> None:
            locks.require_still_held(self.path)
            storage.replace(self.path / FILE, text)

        hosts.on_the_writer(write, f"write {self.path}")


@contextlib.contextmanager
def held(path: epath.Path, kind: str) -> Iterator[Folder]:
    def take() -> None:
        _require_empty_or_ours(path)
        path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locks.held(path))

    with contextlib.ExitStack() as stack:
        hosts.on_the_writer(take, f"use {path}")
        folder = Folder(path, kind)
        hosts.wait_for_all("after reading the record")
        yield folder


def _environment(is_portable: bool) -> str:
    """Describes everything that can change the jaxpr of an unchanged function."""
    parts = [f"dam-jax {_own_source():08x}", *(f"{name} {metadata.version(name)}" for name in ("jax", "optax", "flax"))]
    if not is_portable:
        target, precision = meta.current_target(), jax.config.values["jax_default_matmul_precision"] or "default"
        parts += [f"{jax.device_count()} x {target.name} of {target.memory} bytes", f"{precision} precision"]
    return ", ".join(parts)


@functools.cache
def _own_source() -> int:
    """A checksum of our source code, since two commits can have the same version number."""
    paths = (path for name in ("dam_jax", "dam_kernels") for path in sorted(Path(str(files(name))).rglob("*.py")))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def _is_close(stored: Any, measured: Any, tolerance: float) -> bool:
    is_alike = np.shape(stored) == np.shape(measured)
    return is_alike and np.allclose(stored, measured, rtol=tolerance, atol=0, equal_nan=True)


def _require_empty_or_ours(folder: epath.Path) -> None:
    outputs.require_outside_runs(folder)
    if (folder / FILE).exists():
        _read(folder)  # raises if it is not ours
    elif not locks.is_unused(folder, FILE):
        raise InputError(f"{folder} already holds something else; choose a new or empty folder")


def _read(folder: epath.Path) -> Record:
    try:
        record = Record.model_validate(json.loads((folder / FILE).read_bytes()))
    except ValueError as error:
        raise InputError(f"{folder / FILE} is damaged, or is not ours; choose another folder") from error
    if record.version > VERSION:
        raise InputError(
            f"{folder} has format {record.version}, and this dam-jax reads up to {VERSION}; upgrade dam-jax"
        )
    return record
