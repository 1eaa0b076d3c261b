"""A run's manifest, `run.json`: what was trained, from what, and whether it finished. It also guards the folder."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pydantic
from etils import epath

from dam_jax.data.disk import outputs, stored
from dam_jax.data.text import privacy
from dam_jax.errors import InputError
from dam_jax.runs import announcements, hosts, integrity, locks, storage, training_text
from dam_jax.runs.upgrade import FORMAT_VERSION, Upgraded, move_training_text, upgrade

_log = logging.getLogger(__name__)

_FILE = outputs.RECORD
_MODEL_FILES, _PRIVACY_RULE = "model_files", "privacy_rule"  # in a record's `data`
# Settings that a repeated command may change. Step counts are compared through `stages`, and may only grow.
_MAY_CHANGE = (
    *("checkpoint_every", "checkpoint_seconds"),
    *("pretrain_steps", "meta_steps", "adapt_steps", "trunk_steps", "head_steps"),
)


@dataclasses.dataclass(frozen=True)
class Run:
    kind: str
    system: str
    model: str  # the source of the initial weights, which a finished run no longer needs
    labels: list[str]
    seed: int
    settings: dict[str, Any]
    stages: dict[str, int]  # the number of steps of each stage, in order
    data: dict[str, Any]  # fingerprints
    finished: bool = False
    version: int = FORMAT_VERSION
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)  # of a finished run's files
    first_version: int | None = None  # the format version that the run started in, if that was older


class _Target(pydantic.BaseModel):
    rows: str
    shots: int


class _Data(pydantic.BaseModel, strict=True):
    """Validates the entries of `Run.data` that other code reads."""

    sources: list[str] = []
    target: _Target | None = pydantic.Field(None, strict=False)
    clients: dict[str, str] = {}


def exists(folder: epath.Path) -> bool:
    return (folder / _FILE).is_file()


def read(folder: epath.Path) -> Run:
    if not exists(folder):
        raise InputError(f"{folder} is not a run: it has no {_FILE}")
    what = "a run's record: it is damaged, or was not written by dam-jax"
    run = stored.read(folder / _FILE, Run, FORMAT_VERSION, what)
    try:
        _Data.model_validate(run.data)
    except pydantic.ValidationError as error:
        raise InputError(f"{folder / _FILE} is not {what}: data.{stored.first_cause(error)}") from None
    return run


def begun(folder: epath.Path) -> Upgraded | None:
    """The run that `folder` already holds, if any."""
    return upgrade(read(folder)) if exists(folder) else None


def note_model_files(folder: epath.Path, run: Run, names: Iterable[str | None]) -> None:
    """Adds to `run.data` the checksums of models given as folders, whose content can change under the same name.

    A run that started without checksums continues without them. If a model has been deleted, its old ones are kept.
    """
    stored_data = read(folder).data if exists(folder) else None
    if stored_data is None or _MODEL_FILES in stored_data:
        present = [name for name in names if name and epath.Path(name).is_dir()]
        found = {name: integrity.of_a_model(epath.Path(name)) for name in present}
        if checksums := (stored_data or {}).get(_MODEL_FILES, {}) | found:
            run.data[_MODEL_FILES] = checksums


def note_privacy_rule(folder: epath.Path, run: Run) -> None:
    """Records the version of the privacy rule. A resumed run keeps its original one, and version 1 is implicit."""
    recorded = read(folder).data.get(_PRIVACY_RULE) if exists(folder) else privacy.NEWEST
    run.data.pop(_PRIVACY_RULE, None)
    run.data.update({_PRIVACY_RULE: recorded} if recorded else {})


def privacy_rule(run: Run) -> privacy.Rule:
    return run.data.get(_PRIVACY_RULE, 1)


def read_finished(folder: epath.Path, kind: str) -> Run:
    run = read(folder)
    if run.kind != kind:
        raise InputError(f"{folder} is a {run.kind} run, not a {kind} run")
    if not run.finished:
        raise InputError(f"{folder} has not finished training; repeat its command to resume it")
    return run


@contextlib.contextmanager
def opening(folder: epath.Path, run: Run) -> Iterator[None]:
    """Verifies a finished run's checksums, and turns any error in reading its files into one `Damaged` message."""
    try:
        if damage := integrity.first_damage(folder, run.checksums):
            raise ValueError(damage)
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(folder, error) from error


class Damaged(InputError):
    def __init__(self, folder: epath.Path, cause: object) -> None:
        super().__init__(f"{folder} is damaged: {cause}; repeating the command that trained it mends it")
        self.cause = cause


def is_finished(folder: epath.Path, run: Run, load: Callable[[epath.Path], object]) -> bool:
    """Whether `folder` holds this run, finished and intact. Raises if it holds something else, or is being written."""
    hosts.require_same({"data": run.data, "settings": [run.settings, run.stages, run.seed], "model": run.model})
    found = _same_run(folder, run)
    if found and found.finished and upgrade(found).steps_in(run.stages) == run.stages:
        try:
            load(folder)
        except Damaged as error:
            _log.warning(
                "%s is damaged (%s); going on from its checkpoints, or without them from the start", folder, error.cause
            )
        else:
            _log.info("%s is already trained", folder)
            return True
    with contextlib.ExitStack() as held:  # report a held lock now, before the models take time to load
        _lock(folder, held, only_if_marked=True)
    return False


@contextlib.contextmanager
def writing(folder: epath.Path, run: Run) -> Iterator[None]:
    """Locks the folder while training. The run is marked finished only after all its files have been flushed."""
    with contextlib.ExitStack() as held:
        _lock(folder, held)
        found = _same_run(folder, run)  # another command may have written the folder since the first check
        run = dataclasses.replace(run, first_version=upgrade(found).first_version if found else None)
        announcements.announce()
        hosts.on_the_writer(lambda: move_training_text(folder, training_text.folder), f"write {folder}")
        _write(folder, dataclasses.replace(run, checksums={}))
        yield
        if hosts.is_writer():
            storage.flush_all(folder)
            run = dataclasses.replace(run, finished=True, checksums=integrity.checksums(folder))
        _write(folder, run)


def fingerprint(run: Run) -> str:
    """A hash of the manifest. It leaves out the checksums, so that a repaired run keeps its fingerprint."""
    described = {name: value for name, value in _as_json(run).items() if name not in ("checksums", "first_version")}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def _lock(folder: epath.Path, held: contextlib.ExitStack, only_if_marked: bool = False) -> None:
    def take() -> None:
        if not only_if_marked or (folder / locks.FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(locks.held(folder))

    hosts.on_the_writer(take, f"lock {folder}")


def _write(folder: epath.Path, run: Run) -> None:
    hosts.wait_for_all("before run.json")
    if hosts.is_writer():
        locks.require_still_held(folder)
        storage.replace(folder / _FILE, json.dumps(_as_json(run), indent=2) + "\n")
    hosts.wait_for_all("after run.json")


def require_empty_or_a_run(folder: epath.Path) -> None:
    outputs.require_outside_runs(folder)
    if not (locks.is_unused(folder, _FILE) or exists(folder)):
        raise InputError(f"{folder} already holds something that is not a run; choose another --out")


def _same_run(folder: epath.Path, run: Run) -> Run | None:
    """The folder's manifest if `run` can resume from it, or None if the folder is empty. Raises otherwise."""
    require_empty_or_a_run(folder)
    if not exists(folder):
        return None
    found = read(folder)
    earlier = upgrade(found)
    compared = [name for name in run.settings if name not in _MAY_CHANGE + earlier.left_open]

    def comparable(record: Run, settings: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        ignored: dict[str, Any] = {
            "stages": {},
            "finished": False,
            "version": 0,
            "checksums": {},
            "first_version": None,
        }
        kept = {name: settings.get(name) for name in compared}
        return _as_json(dataclasses.replace(record, settings=kept, data=data, **ignored))

    before = comparable(found, earlier.settings | earlier.former_defaults, earlier.data)
    changes = list(_changes(before, comparable(run, run.settings, run.data))) or [
        f"{stage} had {steps} steps, now {run.stages.get(stage, 0)}, and steps can only be added"
        for stage, steps in earlier.steps_in(run.stages).items()
        if run.stages.get(stage, 0) < steps
    ]
    if changes:
        raise InputError(f"{folder} holds another run ({'; '.join(changes[:3])}); choose another --out")
    return found


def _as_json(run: Run) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(run)))


def _changes(found: Any, wanted: Any, name: str = "") -> Iterator[str]:
    is_data = name.startswith("data.")
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _changes(found.get(key), wanted.get(key), f"{name}.{key}" if name else key)
    elif is_data and isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        yield from _changes(dict(enumerate(found, 1)), dict(enumerate(wanted, 1)), name)
    elif found != wanted:
        is_fingerprint = is_data and (not isinstance(found, int) or _MODEL_FILES in name)
        yield f"{name} has changed" if is_fingerprint else f"{name} was {found}, now {wanted}"
