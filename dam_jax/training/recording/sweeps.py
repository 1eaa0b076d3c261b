"""Differentiates a run, by one backward sweep per group of query losses, or in forward mode."""

import itertools
import math
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from dam_jax.errors import Diverged, InputError
from dam_jax.runs import host_arrays, hosts
from dam_jax.training import machine, progress
from dam_jax.training.recording.query_losses import QueryLosses
from dam_jax.training.recording.step import Cotangents, State, floats
from dam_jax.training.recording.stores import Arrays
from dam_jax.training.recording.trajectory import Trajectory
from dam_kernels.jaxprs import tracing

# Maps each name in `wrt` to its field of `Inputs`. The gradient in the trained part of "params" comes from the initial
# state instead.
INPUTS = {"weights": "weights", "hyper": "hyper", "params": "frozen", "batches": "batch"}
_MAX_SAVING_SHARE = 0.05  # of a sweep's time that may go to saving its progress


class _Sweep(NamedTuple):
    """A scan over the steps, run once per group of query losses or tangents. Results are stacked on the first axis."""

    title: str
    begin: Callable[[np.ndarray], Any]  # the initial carry of a group
    advance: Callable[[Any, int], tuple[Any, Any]]  # (carry, steps done) -> (next carry, this step's results)
    finish: Callable[[Any], Any]  # the results of the final carry


def group_size(trajectory: Trajectory, count: int, wrt: Collection[str], max_size: int | None = None) -> int:
    """The number of query losses per sweep that minimises the work, within half of the device's free memory.

    A group's primal computation costs about as much as one more query loss, and the last group is padded to full size.
    """
    if max_size is not None and max_size < 1:
        raise InputError("measures_at_once must be 1 or more")
    if max_size is None and count > 1:
        step, frozen = trajectory.step, tracing.count_bytes(trajectory.step.frozen)
        state, activations = tracing.count_bytes(step.types), step.activation_bytes(trajectory.inputs(0))
        free = machine.device_memory() - frozen - state - activations
        # XLA fuses away more than half of the activations that the jaxpr counts.
        bytes_per_query = 2 * state + activations / 2 + 2 * frozen * ("params" in wrt)
        max_size = -hosts.highest(-int(min(count, free / 2 / bytes_per_query)))[0]
    sizes = range(1, min(count, max(max_size or 1, 1)) + 1)
    return min(sizes, key=lambda size: math.ceil(count / size) * (1 + size))


def reverse(
    trajectory: Trajectory, query_losses: QueryLosses, wrt: Collection[str], size: int, name: str
) -> dict[str, Any]:
    """The backward sweep. Each leaf of the result has a last axis of query losses. Progress is saved under `name`."""
    step, count, hyper = trajectory.step, trajectory.count, trajectory.hyper
    names = tuple(INPUTS[each] for each in INPUTS if each in wrt)

    def begin(chosen: np.ndarray) -> Cotangents:
        found = query_losses.cotangents(step.on_device(trajectory.end()), chosen, "params" in wrt)
        zeros = jax.tree.map(lambda leaf: host_arrays.stacked_zeros(size, host_arrays.type_of(leaf)), hyper)
        return found._replace(totals=found.totals | ({"hyper": zeros} if "hyper" in wrt else {}))

    def advance(after: Cotangents, done: int) -> tuple[Cotangents, Any]:
        number = count - 1 - done
        before, grads = step.vjp(names, after, trajectory.state_before(number), trajectory.inputs(number))
        return before, [grads.get("weights"), grads.get("batch")]

    def finish(first: Cotangents) -> Any:
        if not first.totals:
            return []
        of_weights, of_hyper = step.start_vjp(first.state, hyper)
        found = [jax.tree.map(jnp.add, of_hyper, first.totals["hyper"])] if "hyper" in wrt else []
        return [*found, *([of_weights, first.totals["frozen"]] if "params" in wrt else [])]

    *by_step, at_the_end = _run(_Sweep("backward", begin, advance, finish), trajectory, query_losses.count, size, name)
    by_step = [[np.moveaxis(leaf, 0, -1) for leaf in leaves] for leaves in reversed(by_step)]
    totals, found = (np.moveaxis(leaf, 0, -1) for leaf in at_the_end), dict[str, Any]()
    if "weights" in wrt:
        found["weights"] = [leaves.pop(0) for leaves in by_step]
    if "batches" in wrt:
        structures = (jax.tree.structure(floats(trajectory.batches[number])) for number in range(count))
        found["batches"] = list(map(jax.tree.unflatten, structures, by_step))
    if "hyper" in wrt:
        found["hyper"] = jax.tree.map(lambda _: next(totals), hyper)
    if "params" in wrt:
        parts = jax.tree.map(lambda _: next(totals), (step.starting_weights, floats(step.frozen)))
        whole = step.as_params(*parts)
        found["params"] = jax.tree.map(lambda leaf: np.asarray(leaf) if hasattr(leaf, "dtype") else None, whole)
    return found


def forward(trajectory: Trajectory, query_losses: QueryLosses, size: int, name: str) -> dict[str, Any]:
    """Forward mode, for the hyperparameters only. One sweep serves every query loss, and needs no checkpoints."""
    step, hyper = trajectory.step, trajectory.hyper
    flat, unravel = ravel_pytree(jax.tree.map(host_arrays.to_host, hyper))

    def begin(chosen: np.ndarray) -> tuple[State, State, Any]:
        directions = jax.vmap(unravel)(jax.nn.one_hot(chosen, flat.size, dtype=flat.dtype))
        return step.on_device(trajectory.start), step.start_jvp(hyper, directions), directions

    def advance(carry: tuple[State, State, Any], done: int) -> tuple[Any, Any]:
        return (*step.jvp(*carry, trajectory.inputs(done)), carry[2]), []

    def finish(carry: tuple[State, State, Any]) -> Any:
        return query_losses.jvp(step.weights_in(carry[0]), carry[1])

    (jacobian,) = _run(_Sweep("forward", begin, advance, finish), trajectory, flat.size, size, name)[-1]
    return {"hyper": jax.tree.map(np.asarray, jax.vmap(unravel, 1, -1)(jnp.asarray(jacobian, flat.dtype)))}


def _run(sweep: _Sweep, trajectory: Trajectory, count: int, size: int, name: str) -> list[Arrays]:
    """Returns the leaves of each step's results, followed by the final ones, concatenated over the groups."""
    length, disk = trajectory.count + 1, trajectory.disk
    results, saved_carry = _restored(disk.get(name) if disk else None, length, size)
    total, carry, save_at = length * math.ceil(count / size), None, 0.0
    with progress.bar(trajectory.show_progress) as bar:
        task = bar.add_task(sweep.title, total=total - total // length, note="")
        while len(results) < total:
            group, done = divmod(len(results), length)
            bar.update(task, completed=len(results) - group)
            if carry is None:  # the last group is padded with repeats, so that all compile to one program
                carry = sweep.begin(np.minimum(group * size + np.arange(size), count - 1))
            if saved_carry:
                carry, saved_carry = host_arrays.restored_like(carry, saved_carry), []
            carry, found = sweep.advance(carry, done) if done < length - 1 else (None, sweep.finish(carry))
            results.append(host_arrays.all_to_host(jax.tree.leaves(found)))
            if not all(np.isfinite(leaf).all() for leaf in results[-1]):
                raise Diverged(
                    f"the gradient is not finite after {done + 1} steps of the {sweep.title} sweep. "
                    "Try a lower learning rate, or a larger eps_root"
                )
            if disk and (carry is None or hosts.highest(time.monotonic() >= save_at)[0]):
                started = time.monotonic()
                disk.put(name, _as_arrays(results, carry))
                save_at = started + (time.monotonic() - started) / _MAX_SAVING_SHARE
        bar.update(task, completed=total - total // length)
    return [[np.concatenate(groups)[:count] for groups in zip(*results[index::length])] for index in range(length)]


def _as_arrays(results: list[Arrays], carry: Any) -> Arrays:
    """Flattens a sweep's progress for saving. The first array is a header with the number of leaves in each result."""
    counts = np.array([[len(result) for result in results]])
    return [counts, *itertools.chain(*results), *host_arrays.all_to_host(jax.tree.leaves(carry))]


def _restored(stored: Arrays | None, length: int, size: int) -> tuple[list[Arrays], Arrays]:
    """The inverse of `_as_arrays`: the results so far, and the leaves of the carry."""
    if not stored:
        return [], []
    header, *arrays = stored
    if header.ndim == 1:
        return _upgraded(arrays[: header[0]], arrays[header[0] :], length, size)
    remaining = iter(arrays)
    return [list(itertools.islice(remaining, count)) for count in header[0]], list(remaining)


def _upgraded(scores: Arrays, cotangents: Arrays, length: int, size: int) -> tuple[list[Arrays], Arrays]:
    """Converts a sweep saved in format 1 or 2.

    Its scores had the query axis last, and its cotangents were unstacked.
    """
    results: list[Arrays] = []
    for step_scores in scores:
        results.append([np.moveaxis(step_scores, -1, 0)])
        results += [[]] * (len(results) % length == length - 1)
    leaves = len(cotangents) // size
    return results, [np.stack(cotangents[index::leaves]) for index in range(leaves)]
