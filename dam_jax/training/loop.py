"""The training loop, with checkpoints, hooks and preemption. The loss and the optimiser are inside the step."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from dam_jax.errors import Diverged
from dam_jax.runs import checkpoints, history, hosts, locks
from dam_jax.training import machine, placement, progress, signals

_log = logging.getLogger(__name__)

MAX_STEPS = 2**31 - 1  # the largest int32, in which Optax counts steps
Step = Callable[..., tuple[Any, dict[str, jax.Array]]]  # (state, batch, key, *constants) -> (state, metrics)


class Stage(NamedTuple):
    name: str
    steps: int
    step: Step  # its metrics are scalars, "loss" among them
    batch_at: Callable[[int], Any]
    placed: placement.Placement | None = None  # by default, replicated on every device
    constants: tuple[Any, ...] = ()  # arrays that no step changes, which are left out of checkpoints


class Saving(NamedTuple):
    folder: epath.Path  # the run folder
    stages: Sequence[str]  # the names of all the run's stages, in order
    every_steps: int
    every_seconds: float
    before_saving: Callable[[int], None] = lambda step: None


class Watching(NamedTuple):
    """Hooks. `log` and `evaluate` receive the number of steps taken so far."""

    log: Callable[[int, dict[str, float]], object] | None = None
    evaluate: Callable[[int, Any], Mapping[str, float]] | None = None  # computes extra metrics from the state
    evaluate_every: int = 1
    stop_early: Callable[[], bool] = lambda: False


def train(stage: Stage, state: Any, key: jax.Array, saving: Saving | None, watching: Watching | None = None) -> Any:
    """Resumes the stage from its latest checkpoint, takes the remaining steps, and returns the final state.

    Step n gets `batch_at(n)` and `fold_in(key, n)`, so resuming needs only the state. The state is donated. With
    `saving`, SIGTERM or Ctrl-C finishes the current step, saves a checkpoint, and raises SystemExit.
    """
    layout, watching = stage.placed or placement.choose(), watching or Watching()
    done, state = 0, placement.place(state, layout)
    if saving:
        done, state = checkpoints.restore(checkpoints.folder_of(saving.folder, stage.name), state)
    if done >= stage.steps:
        return state
    saver = _Saver(stage.name, done, saving) if saving else None
    step = hosts.with_compile_barrier(machine.jit(stage.step, donate_argnums=0))
    batch = stage.batch_at(done)
    with signals.held() if saver else contextlib.nullcontext(list[int]()) as received, progress.bar() as bar:
        task = bar.add_task(
            stage.name, total=None if stage.steps == MAX_STEPS else stage.steps, completed=done, note=""
        )

        def report(number: int, metrics: dict[str, float]) -> None:
            if saver and saver.history:
                saver.history.append(number, metrics)
            if watching.log and hosts.is_writer():
                watching.log(number, metrics)
            bar.update(task, completed=number, note=f"loss {metrics['loss']:.3f}")

        def stop_and_save_requests() -> tuple[int, bool, bool]:
            return max(received, default=0), saver is not None and saver.is_overdue(), bool(watching.stop_early())

        pending = _PendingMetrics(stage.name, saver)
        for number in range(done + 1, stage.steps + 1):
            machine.release_freed_memory_if_short()
            decision = hosts.highest_async(stop_and_save_requests)
            inputs = placement.replicate((batch, jax.random.fold_in(key, number - 1)), layout)
            state, pending.metrics[number] = step(state, *inputs, *stage.constants)
            batch = stage.batch_at(number) if number < stage.steps else None
            if number - 1 in pending.metrics:  # read metrics one step late, so the device always has work queued
                report(number - 1, pending.finish(number - 1))
            stop, overdue, stops_early = decision()
            is_last = stops_early or number == stage.steps
            saves = saving and (stop or overdue or is_last or number % saving.every_steps == 0)
            evaluates = watching.evaluate and (is_last or number % watching.evaluate_every == 0)
            if saves or evaluates or is_last:
                metrics = pending.finish(number)  # raises before a step that diverged can be saved
                if watching.evaluate and evaluates:
                    metrics = dict(watching.evaluate(number, state)) | metrics
                report(number, metrics)
                if saver and saves:
                    saver.save(number, state)
                pending.reset_timer()
            if stop or is_last:
                break
    if stop := hosts.highest(max(received, default=0))[0]:
        _log.warning("stopped, with step %d of %s saved; the same command resumes it", number, stage.name)
        raise SystemExit(128 + stop)
    return state


class _Saver:
    """Writes one stage's checkpoints and metrics, from step `done` on."""

    def __init__(self, stage: str, done: int, saving: Saving) -> None:
        self.folder, self.history = checkpoints.folder_of(saving.folder, stage), None
        if done:
            _log.info("resuming %s after step %d", stage, done)
        index = saving.stages.index(stage)
        hosts.wait_for_all("before tidying")
        if hosts.is_writer():
            # Later stages started from weights that this stage is about to change, so their checkpoints are stale.
            for later in saving.stages[index + 1 :]:
                checkpoints.discard(checkpoints.folder_of(saving.folder, later))
            checkpoints.clear_drafts(self.folder)
            self.history = history.Writer(saving.folder, saving.stages[:index], stage, done)
        hosts.wait_for_all("after tidying")
        self._saving, self._saved_at = saving, time.monotonic()
        self._saves: checkpoints.Manager | None = None

    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at > self._saving.every_seconds

    def save(self, step: int, state: Any) -> None:
        locks.require_still_held(self._saving.folder)
        if self.history:
            self.history.flush()
        self._saving.before_saving(step)
        if self._saves is None:  # not sooner: it makes the checkpoint folder, without which a run folder is reusable
            self._saves = checkpoints.manager(self.folder, state)
        checkpoints.save(self._saves, step, state)
        self._saved_at = time.monotonic()


class _PendingMetrics:
    """The metrics of steps that have been dispatched, and may still be running on the device."""

    def __init__(self, stage: str, saver: _Saver | None) -> None:
        self.metrics: dict[int, dict[str, jax.Array]] = {}
        self._stage, self._saver = stage, saver
        self.reset_timer()

    def reset_timer(self) -> None:
        self._since = time.perf_counter()

    def finish(self, step: int) -> dict[str, float]:
        """Waits for the step and returns its metrics. Raises `Diverged` if any is not finite."""
        metrics = {name: float(value) for name, value in self.metrics.pop(step).items()}
        for name, value in metrics.items():
            if not math.isfinite(value):
                kept = f"; {checkpoints.describe_latest(self._saver.folder)}" if self._saver else ""
                raise Diverged(f"{name} is {value} at step {step} of {self._stage}{kept}. Try a lower learning rate")
        started, self._since = self._since, time.perf_counter()
        return metrics | {"seconds": round(self._since - started, 4)}
