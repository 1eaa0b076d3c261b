"""The training loop. It knows no loss and no optimiser."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from rich import progress
from rich.console import Console

from dam_jax.errors import Diverged
from dam_jax.training import machine

Step = Callable[[Any, Any, jax.Array], tuple[Any, dict[str, jax.Array]]]  # (state, batch, key) -> (state, metrics)


class Stage(NamedTuple):
    name: str
    steps: int
    step: Step  # its metrics are scalars, "loss" among them
    batch_at: Callable[[int], Any]


def train(stage: Stage, state: Any, key: jax.Array, folder: Path, checkpoint_every: int) -> Any:
    """Takes the steps that the stage's latest checkpoint in `folder` has not, and returns the final state.

    Step n gets `batch_at(n)` and `fold_in(key, n)`, so resuming needs nothing but the state. The state is donated.
    """
    step = machine.jit(stage.step, donate_argnums=0)
    state = machine.replicate(state)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager((folder / "checkpoints" / stage.name).resolve(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        log = _Log(folder / "metrics.jsonl", stage.name)
        log.forget_after(done)
        with _progress_bar() as bar:
            line = bar.add_task(stage.name, total=stage.steps, completed=done, loss="")
            batch = stage.batch_at(done) if done < stage.steps else None
            for number in range(done + 1, stage.steps + 1):
                started = time.perf_counter()
                state, on_device = step(state, *machine.replicate((batch, jax.random.fold_in(key, number - 1))))
                batch = stage.batch_at(number)  # while the device works
                metrics = {name: float(value) for name, value in on_device.items()}
                _require_finite(metrics, stage.name, number, checkpoints.latest_step())
                log.append(number, metrics | {"seconds": round(time.perf_counter() - started, 3)})
                bar.update(line, completed=number, loss=f"loss {metrics['loss']:.3f}")
                if number % checkpoint_every == 0 or number == stage.steps:
                    checkpoints.save(number, args=ocp.args.StandardSave(state), force=True)
    return state


def _require_finite(metrics: dict[str, float], stage: str, step: int, saved: int | None) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            kept = f"the checkpoint of step {saved} is kept" if saved else "this stage has no checkpoint yet"
            raise Diverged(f"{name} is {value} at step {step} of {stage}; {kept}. Try a lower learning rate")


class _Log(NamedTuple):
    """One JSON line per step. Only the first process writes."""

    path: Path
    stage: str

    def append(self, step: int, metrics: dict[str, float]) -> None:
        if machine.is_writer():
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"stage": self.stage, "step": step, **metrics}) + "\n")

    def forget_after(self, step: int) -> None:
        """Drops the steps that are about to be taken again, and a last line cut short by a crash."""
        if not (machine.is_writer() and self.path.exists()):
            return
        with self.path.open("r+b") as file:
            kept = 0
            for line in file:
                entry = json.loads(line) if line.endswith(b"\n") else None
                if entry is None or (entry["stage"] == self.stage and entry["step"] > step):
                    break
                kept += len(line)
            file.truncate(kept)


def _progress_bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description:<9}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[loss]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=1,
        speed_estimate_period=300,
        disable=not machine.is_writer(),
    )
