"""The states of a run. It is trained once, and any state can then be replayed from an earlier checkpoint."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from dam_jax.errors import Diverged, InputError
from dam_jax.runs import host_arrays, hosts, work_folder
from dam_jax.training import optimizers, placement, progress
from dam_jax.training.recording import schedule, stores
from dam_jax.training.recording.step import Inputs, State, Step
from dam_jax.training.recording.stores import Arrays, Store
from dam_kernels.jaxprs import tracing

_STATE, _END, _LOSSES = "state-", "end", "losses"  # names in a store


class Trajectory:
    """Evenly spaced checkpoints are permanent, and serve every sweep. Revolve adds temporary ones between them.

    Memory holds every state if they all fit. A folder holds about √(2 · steps) permanent checkpoints, for later
    processes. It also holds the temporary ones if memory is too small for them.
    """

    def __init__(
        self,
        step: Step,
        batches: Sequence[Any],
        weights: Sequence[Any] | None,
        hyper: Any,
        folder: epath.PathLike | None,
        checkpoints: int | None,
        show_progress: bool,
    ) -> None:
        require_one_for_each_step(batches, weights)
        if checkpoints is not None and checkpoints < 1:
            raise InputError("checkpoints must be 1 or more")
        self.step, self.batches, self.weights, self.count = step, batches, weights, len(batches)
        self.hyper, self.show_progress, self.max_checkpoints = as_hyper(hyper, step), show_progress, checkpoints
        self.losses = np.full(self.count, np.nan)
        self._folder = None if folder is None else epath.Path(folder)
        self.disk = None if self._folder is None else stores.InFolder(self._folder)
        self._memory = stores.InMemory()
        self._checksums = [0]  # entry k is the checksum of all batches and row weights before step k
        self._kept: dict[Store, set[int]] = {self._memory: set()}
        self._spacing: dict[Store, int] = {}  # the steps between each store's permanent checkpoints
        self._scratch: Store = self._memory  # the store of the temporary checkpoints
        self._slots = 0  # how many temporary checkpoints there may be
        self._end: Arrays | None = None

    @functools.cached_property
    def start(self) -> Arrays:
        return self.step.start(self.hyper)

    @property
    def checksum(self) -> int:
        return self._checksums[self.count]

    def inputs(self, number: int) -> Inputs:
        """The inputs of a step, checked against their first read. First reads must come in step order."""
        batch, weights = self.batches[number], None if self.weights is None else self.weights[number]
        checksum = host_arrays.checksum((batch, weights), self._checksums[number])
        if number + 1 == len(self._checksums):
            self._checksums.append(checksum)
        if checksum != self._checksums[number + 1]:
            raise InputError(f"batches[{number}] or its weights has changed since it was first read")
        return self._as_inputs(batch, weights, number)

    def _as_inputs(self, batch: Any, weights: Any, number: int) -> Inputs:
        given = Inputs(placement.replicate(batch, self.step.placement), None, self.hyper, self.step.frozen)
        return given._replace(weights=self.row_weights(given, weights, number))

    def row_weights(self, inputs: Inputs, weights: Any, number: int) -> np.ndarray:
        like = self.step.losses_type(inputs.batch, inputs.hyper)
        if weights is not None and np.shape(weights) != like.shape:
            raise InputError(f"weights[{number}] needs the shape of its losses, {like.shape}; got {np.shape(weights)}")
        return np.ones(like.shape, like.dtype) if weights is None else np.asarray(weights, like.dtype)

    @contextlib.contextmanager
    def opened(self, kind: str, require: Callable[[work_folder.Folder], None] | None = None) -> Iterator[None]:
        """Locks the folder, if there is one, and checks that it belongs to this run. `require` adds further checks."""
        with contextlib.ExitStack() as held:
            if self._folder is not None or jax.process_count() > 1:
                hosts.require_same(self._description)
            if self._folder is not None and self.disk is not None:
                work = held.enter_context(work_folder.held(self._folder, kind))
                self._require_same_run(work)
                if require:
                    require(work)
                names = [name.removeprefix(_STATE) for name in self.disk.names() if name.startswith(_STATE)]
                self._kept[self.disk] = set(map(int, names))
                self._require_same_batches(self.disk, work)
                work.save()
            if not self._spacing:
                self._plan_checkpoints()
            yield

    def end(self) -> Arrays:
        """The trained weights."""
        if self._end is None:
            stored, losses = (self.disk.get(_END), self.disk.get(_LOSSES)) if self.disk else (None, None)
            self.losses = losses[0] if losses else self.losses
            self._end = stored[1:] if stored else self._train()
        return self._end

    def state_before(self, wanted: int) -> State:
        """Replays the state before step `wanted`. A backward sweep never returns, so later temporary checkpoints go."""
        temporary = {each for each in self._kept[self._scratch] if each % self._spacing[self._scratch]}
        self._drop(self._scratch, {each for each in temporary if each > wanted})
        first, state = self._last_checkpoint(wanted)
        to_checkpoint = schedule.checkpoints(first, wanted, self._slots - len(temporary & self._kept[self._scratch]))
        for number in range(first, wanted):
            state = self._advance(state, number, is_temporary_checkpoint=number + 1 in to_checkpoint)
        return state

    def drop_checkpoints(self) -> None:
        for store, kept in self._kept.items():
            self._drop(store, set(kept))

    def retrain(self, variants: Sequence[Callable[[int, Inputs], Inputs]], advance: Callable[[], None]) -> list[Any]:
        """The final weights of runs that each modify the inputs. The runs advance together, to read each batch once."""
        states: list[State] = []
        for number in range(self.count):
            inputs = self.inputs(number)
            for index, variant in enumerate(variants):
                changed = variant(number, inputs)
                if not number:
                    states.append(self.step.on_device(self.step.start(changed.hyper)))
                states[index], _ = self._forward(states[index], changed, number)
                advance()
        return [self.step.weights_in(state) for state in states]

    def _train(self) -> Arrays:
        first, state = self._last_checkpoint(self.count)
        with progress.bar(self.show_progress) as bar:
            task = bar.add_task("training", total=self.count, completed=first, note="")
            for number in range(first, self.count):
                state = self._advance(state, number)
                bar.update(task, advance=1, note=f"loss {self.losses[number]:.3f}")
        weights = host_arrays.all_to_host(self.step.weights_in(state))
        if self.disk:
            self.disk.put(_LOSSES, [self.losses])
            self.disk.put(_END, [np.array(self.checksum), *weights])
        return weights

    def _forward(self, state: State, inputs: Inputs, number: int) -> tuple[State, float]:
        state, found = self.step.forward(state, inputs)
        if not math.isfinite(loss := float(host_arrays.to_host(found))):
            raise Diverged(f"the loss is {loss} on batches[{number}]. Try a lower learning rate")
        return state, loss

    def _advance(self, state: State, number: int, is_temporary_checkpoint: bool = False) -> State:
        state, self.losses[number] = self._forward(state, self.inputs(number), number)
        reached, arrays = number + 1, None
        for store, spacing in self._spacing.items():
            is_wanted = reached % spacing == 0 or (is_temporary_checkpoint and store is self._scratch)
            if is_wanted and reached < self.count and reached not in self._kept[store]:
                arrays = arrays or [np.array(self._checksums[reached]), *host_arrays.all_to_host(state)]
                if store is self.disk and self._end is None:
                    store.put(_LOSSES, [self.losses])
                store.put(f"{_STATE}{reached}", arrays)
                self._kept[store].add(reached)
        return state

    def _last_checkpoint(self, wanted: int) -> tuple[int, State]:
        for number in sorted({each for kept in self._kept.values() for each in kept if each <= wanted}, reverse=True):
            for store in [store for store, kept in self._kept.items() if number in kept]:
                if stored := store.get(f"{_STATE}{number}"):
                    return number, self.step.on_device(stored[1:])
                self._drop(store, {number})
        return 0, self.step.on_device(self.start)

    def _drop(self, store: Store, numbers: set[int]) -> None:
        for number in sorted(numbers):
            store.drop(f"{_STATE}{number}")
        self._kept[store] -= numbers

    def _plan_checkpoints(self) -> None:
        def max_states(store: Store) -> int:
            """The number of states that fit, counting the initial one. All processes take the minimum."""
            states = min(self.count, 1 + store.capacity() / tracing.count_bytes(self.start))
            return -hosts.highest(-max(2, int(states)))[0]

        sqrt_slots = math.isqrt(2 * self.count) + 1
        slots = self.max_checkpoints or max_states(self._memory)
        if self.disk:
            on_disk = self.max_checkpoints or max_states(self.disk)
            self._spacing[self.disk] = math.ceil(self.count / min(sqrt_slots, on_disk))
            if slots < min(sqrt_slots, on_disk):
                self._scratch, slots = self.disk, min(2 * sqrt_slots, on_disk)
        permanent = slots if slots >= self.count else math.ceil(slots / 2)
        self._spacing[self._scratch], self._slots = math.ceil(self.count / permanent), slots - permanent

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        start = work_folder.describe_start(self.step.starting_weights, self.step.frozen, self.step.key)
        return start | {"number of batches": self.count, "hyperparameters": host_arrays.checksum(self.hyper)}

    def _require_same_run(self, work: work_folder.Folder) -> None:
        step = self.step
        first = self._as_inputs(self.batches[0], None, 0)

        def probe() -> list[float]:
            """The first loss, and the L1 distance that the first step moves the state."""
            after, loss = self._forward(step.on_device(self.start), first, 0)
            pairs = zip(host_arrays.all_to_host(after), self.start, step.types)
            return [
                loss,
                sum(np.abs(new - old).sum(dtype=float) for new, old, like in pairs if tracing.is_inexact(like)),
            ]

        work.require_same(self._description)
        optimizer = step.optimizer(jax.tree.map(jnp.asarray, jax.tree.map(host_arrays.to_host, self.hyper)))
        work.require_same_function("optimizer", optimizers.traced(optimizer, step.as_tree(step.starting_weights)))
        work.require_same_function("first step", work_folder.TracedFunction(step.jaxpr(first), probe))

    def _require_same_batches(self, disk: stores.InFolder, work: work_folder.Folder) -> None:
        """Each checkpoint starts with the checksum of the batches before it. The latest one is compared."""
        furthest = sorted(self._kept[disk], reverse=True)
        for name, count in [(_END, self.count), *((f"{_STATE}{number}", number) for number in furthest)]:
            if stored := disk.get(name, 1):
                for number in range(len(self._checksums) - 1, count):
                    self.inputs(number)
                if self._checksums[count] != int(stored[0]):
                    raise work.refusal("batches or their weights, one of which has changed")
                return


def require_one_for_each_step(batches: Any, weights: Any = None) -> None:
    if not hasattr(batches, "__getitem__") or not len(batches):
        raise InputError("batches must be a sequence of at least one batch; an iterator cannot be read again")
    if weights is not None and len(weights) != len(batches):
        raise InputError(f"weights needs an entry for each of the {len(batches)} batches; got {len(weights)}")


def as_hyper(hyper: Any, step: Step | None = None) -> Any:
    """Converts to strongly typed float arrays, so that other values do not trigger a recompilation."""

    def as_array(leaf: Any) -> jax.Array:
        return jnp.asarray(leaf, jnp.result_type(leaf if tracing.is_inexact(jax.typeof(leaf)) else float))

    arrays = jax.tree.map(as_array, hyper)
    return arrays if step is None else placement.replicate(arrays, step.placement)
