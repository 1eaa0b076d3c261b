import errno
import fcntl
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from dam_jax.errors import Diverged
from dam_jax.runs import history, storage
from dam_jax.training import loop


def noisy_step(state, batch, key):
    weight = 0.9 * state["weight"] + batch.mean() + jax.random.normal(key)
    return {"weight": weight}, {"loss": weight}


def train(folder, batch_at=lambda step: np.full(2, step, "float32"), step=noisy_step, seconds=1e9):
    folder.mkdir(exist_ok=True)
    saving = loop.Saving(epath.Path(folder), ["only"], 2, seconds)
    return loop.train(loop.Stage("only", 7, step, batch_at), {"weight": jnp.zeros(())}, jax.random.key(0), saving)


def logged(folder):
    return [
        (entry["step"], entry["loss"]) for entry in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    ]


def test_a_non_finite_loss_stops_the_run_and_resuming_repeats_a_clean_one(tmp_path):
    clean, broken = tmp_path / "clean", tmp_path / "broken"
    expected = train(clean)
    with pytest.raises(Diverged, match="loss is nan at step 6 of only; the checkpoint of step 4 is kept"):
        train(broken, lambda step: np.full(2, np.nan if step == 5 else step, "float32"))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "on')
    asked = []
    assert train(broken, lambda step: asked.append(step) or np.full(2, step, "float32")) == expected
    assert min(asked) == 4
    assert logged(broken) == logged(clean) and [step for step, _ in logged(clean)] == list(range(1, 8))


def test_one_trace_per_batch_shape_and_none_for_a_finished_stage(tmp_path):
    traced = []

    def step(state, batch, key):
        traced.append(batch.shape)
        return noisy_step(state, batch, key)

    first = train(tmp_path, lambda step: np.ones(1 + step % 2, "float32"), step)
    assert train(tmp_path, step=lambda *arguments: step(*arguments)) == first
    assert traced == [(1,), (2,)]


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints/only").iterdir())


@pytest.mark.parametrize(("seconds", "expected"), [(1e9, ["2", "4"]), (0, ["4", "5"])])
def test_checkpoints_are_written_by_time_too(tmp_path, seconds, expected):
    with pytest.raises(Diverged):
        train(tmp_path, lambda step: np.full(2, np.nan if step == 5 else step, "float32"), seconds=seconds)
    assert saved(tmp_path) == expected


@pytest.mark.parametrize("damage", ["emptied", "deleted", "changed"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage, caplog):
    expected, before, latest = train(tmp_path), logged(tmp_path), tmp_path / "checkpoints/only/7"
    if damage == "changed":  # readable, but not what was saved
        recorded = (latest / "_CHECKPOINT_METADATA").read_bytes()
        shutil.copytree(latest.with_name("6"), shutil.rmtree(latest) or latest)
        (latest / "_CHECKPOINT_METADATA").write_bytes(recorded)
    for path in [path for path in latest.rglob("*") if path.is_file() and damage != "changed"]:
        path.write_bytes(b"") if damage == "emptied" else path.unlink()
    asked = []
    assert train(tmp_path, lambda step: asked.append(step) or np.full(2, step, "float32")) == expected
    assert min(asked) == 6 and logged(tmp_path) == before and saved(tmp_path) == ["6", "7", "damaged-7"]
    assert "cannot be read" in caplog.text


def test_a_line_of_the_log_that_is_no_step_is_passed_over(tmp_path):
    train(tmp_path)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(
            b'5\nnull\n{"stage": "only"}\n{"stage": [], "step": 8, "loss": 1, "seconds": 1}\n\xff\n' + b"[" * 10**5
        )
    assert [entry["step"] for entry in history.read(epath.Path(tmp_path))] == list(range(1, 8))


def test_files_are_synced_where_the_system_has_the_rules_of_windows(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    storage.replace(epath.Path(tmp_path, "a.json"), "{}")
    assert synced == [(tmp_path / "a.json").stat().st_ino]
