"""One stage's checkpoints. Orbax writes each atomically, and the previous one is kept in case of later corruption."""

import json
import logging
from typing import Any, TypeAlias

import jax
import orbax.checkpoint as ocp
from etils import epath

from dam_jax.runs import host_arrays, hosts, storage, upgrade

_log = logging.getLogger(__name__)

Manager: TypeAlias = ocp.CheckpointManager

FOLDER = "checkpoints"  # of a run; it has a folder for each stage
_KEPT = 2
_DAMAGE_STATUSES = "DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE"  # TensorStore's
_COMMIT_FILE, _ITEM = "commit_success.txt", "default"  # Orbax's names


def folder_of(run: epath.Path, stage: str) -> epath.Path:
    """Orbax wants an absolute path, and resolving a bucket's would put it on the local disk."""
    folder = run / FOLDER / stage
    return folder.resolve() if storage.is_local(run) else folder


def _saves_in(folder: epath.Path) -> list[epath.Path]:
    storage.forget_listings(folder)
    return list(folder.iterdir()) if folder.exists() else []


def _is_draft(path: epath.Path) -> bool:
    """Whether a save is incomplete. Orbax commits by renaming on a disk, and by a marker file in a bucket."""
    if storage.is_local(path):
        return ".orbax-checkpoint-tmp" in path.name
    return path.name.isdecimal() and not (path / _COMMIT_FILE).exists()


def steps_in(folder: epath.Path) -> list[int]:
    """The steps that have a complete checkpoint, latest first."""
    whole = [path for path in _saves_in(folder) if path.name.isdecimal() and not _is_draft(path)]
    return sorted((int(path.name) for path in whole), reverse=True)


def latest_step(run: epath.Path, stage: str) -> int:
    return max(steps_in(folder_of(run, stage)), default=0)


def describe_latest(folder: epath.Path) -> str:
    saved = steps_in(folder)
    return f"the checkpoint of step {saved[0]} is kept" if saved else "this stage has no checkpoint yet"


def restore(folder: epath.Path, state: Any) -> tuple[int, Any]:
    """Returns the latest intact step and its state, sharded like `state`. Without one, returns 0 and a copy of `state`.

    `state` is donated, so that the devices never hold two copies.
    """
    if not (steps := steps_in(folder)):
        return 0, state
    is_uncommitted = jax.tree.map(lambda leaf: isinstance(leaf, jax.Array) and not leaf.committed, state)
    types, put_back = jax.tree.map(_restore_target, state), host_arrays.offload(state)
    for step in steps:
        path = folder / str(step)
        try:
            return step, jax.tree.map(_uncommitted, _read(path, types), is_uncommitted)
        except _Damaged as damage:
            cause = str(damage)
        aside = folder / f"damaged-{step}"
        _log.warning("%s cannot be read (%s); renaming it to %s, and trying the one before", path, cause, aside.name)
        hosts.wait_for_all("before setting aside")
        if hosts.is_writer():
            discard(aside)
            path.rename(aside)
    return 0, put_back()


class _Damaged(Exception):
    pass


def _restore_target(leaf: Any) -> Any:
    """Unlike `host_arrays.type_of`, always gives a sharding. Orbax would otherwise use that of the saving process."""
    is_array = isinstance(leaf, jax.Array)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) if is_array else leaf


def _read(path: epath.Path, types: Any) -> Any:
    checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    try:
        restored = checkpointer.restore(upgrade.checkpoint_state(path, _ITEM), args=ocp.args.StandardRestore(types))
        written = (checkpointer.metadata(path).custom_metadata or {}).get("crc32")
    except Exception as error:  # Orbax, TensorStore and the JSON reader share no base class
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        if _shows_damage(error):
            raise _Damaged(_short_message(error)) from error
        raise OSError(f"cannot read {path}, which is left as it is; try again: {_short_message(error)}") from error
    if written is not None and written != host_arrays.checksum(restored):
        raise _Damaged("its checksum is wrong")
    return restored


def _shows_damage(error: Exception) -> bool:
    """Whether the error is about the files' content. A lack of memory, permission or network may be transient."""
    if isinstance(error, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError):
        return True
    return isinstance(error, ValueError) and str(error).startswith(_DAMAGE_STATUSES)


def _gigabytes_in_flight(state: Any) -> int:
    """By default Orbax encodes all leaves at once, which takes as much host memory again as the state has.

    It refuses a leaf that is not smaller than the limit.
    """
    return 1 + max((getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(state)), default=0) // 10**9


def manager(folder: epath.Path, state: Any) -> Manager:
    """Every host must create one, after stale saves have been cleared. It deletes older steps as it saves."""
    storage.forget_listings(folder)  # another host may have deleted a step that is still in this one's cache
    options = ocp.CheckpointManagerOptions(
        max_to_keep=_KEPT,
        enable_async_checkpointing=False,
        save_root_metadata=False,
        lightweight_initialize=True,  # otherwise a damaged older step would make it fail
    )
    handler = ocp.StandardCheckpointHandler(save_concurrent_gb=_gigabytes_in_flight(state))
    return Manager(folder, item_handlers=handler, options=options)


def save(saves: Manager, step: int, state: Any) -> None:
    folder = saves.directory
    storage.forget_listings(folder)
    try:
        # Orbax notices a missing or shortened file, but not every changed byte.
        arguments, checksum = ocp.args.StandardSave(state), host_arrays.checksum(state)
        saves.save(step, args=arguments, force=True, custom_metadata={"crc32": checksum})
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter
        raise OSError(
            f"cannot save step {step} in {folder}; {describe_latest(folder)}: {_short_message(error)}"
        ) from error


def clear_drafts(folder: epath.Path) -> None:
    """Deletes the remains of interrupted saves."""
    for draft in filter(_is_draft, _saves_in(folder)):
        discard(draft)


def discard(path: epath.Path) -> None:
    storage.forget_listings(path)
    if path.exists():
        (path / _COMMIT_FILE).unlink(missing_ok=True)  # first, so that an interrupted deletion never looks complete
        path.rmtree()


def _uncommitted(restored: Any, was_uncommitted: bool) -> Any:
    """Orbax commits every array to its devices, and a step that has its own mesh would then reject the array."""
    if not was_uncommitted:
        return restored
    on_host, like = host_arrays.to_host(restored), jax.ShapeDtypeStruct(restored.shape, restored.dtype)
    restored.delete()
    return host_arrays.to_device(on_host, like)


def _short_message(error: Exception) -> str:
    """TensorStore appends pages of bracketed detail."""
    return " ".join(str(error).partition(" [")[0].split())[:300] or type(error).__name__
