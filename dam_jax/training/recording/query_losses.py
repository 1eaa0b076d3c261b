"""The query losses of a trained model: one scalar, a vector, or one scalar per query. Users pass a `measure`."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.errors import InputError
from dam_jax.runs import host_arrays, work_folder
from dam_jax.training import machine
from dam_jax.training.recording.step import Cotangents, State, Step, floats, with_floats
from dam_jax.training.recording.stores import Arrays
from dam_kernels.jaxprs import digests

_PROBE_SHIFT = 1e-2


class Compiled(NamedTuple):
    value: Any
    gradient: Any


class QueryLosses:
    @staticmethod
    def compile(measure: Callable[..., jax.Array], step: Step) -> Compiled:
        @jax.jit
        def value(weights: list[Any], frozen: list[Any], *query: Any) -> jax.Array:
            return jnp.asarray(measure(step.as_params(weights, frozen), *query))

        return Compiled(value, machine.jit(functools.partial(_gradient_of_one, value), static_argnums=0))

    def __init__(self, compiled: Compiled, queries: Any, step: Step) -> None:
        self._step, self._queries, (self._of_weights, self._gradient) = step, queries, compiled
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(queries)}
        if queries is not None and (len(sizes) != 1 or sizes & {(), (0,)}):
            raise InputError(f"the leaves of queries must share a leading axis; found {sorted(sizes)}")
        found = jax.eval_shape(self._of_weights, step.weights_in(step.types), step.frozen, *self._query(0))
        if found.ndim > (queries is None) or not found.size or not jnp.issubdtype(found.dtype, jnp.floating):
            wanted = "scalar or vector" if queries is None else "scalar for each query"
            raise TypeError(f"measure must return a floating-point {wanted}; got {found.dtype}{list(found.shape)}")
        self.shape = found.shape if queries is None else sizes.pop()
        self.count = int(np.prod(self.shape))

    def at(self, weights: list[Any]) -> jax.Array:
        if self._queries is None:
            return self._of_weights(weights, self._step.frozen)
        return jnp.stack([self._of_weights(weights, self._step.frozen, *self._query(i)) for i in range(self.count)])

    def cotangents(self, weights: list[Any], chosen: np.ndarray, in_frozen: bool) -> Cotangents:
        """The cotangents of the final state for the `chosen` query losses. Those of the optimiser state are zero."""
        step = self._step
        gradients = [self._gradient(in_frozen, weights, step.frozen, index, self._query(index)) for index in chosen]
        of_weights, totals = jax.tree.map(lambda *leaves: jnp.stack(leaves), *gradients)
        zeros = functools.partial(host_arrays.stacked_zeros, len(chosen))
        of_optimizer_state = jax.tree.map(zeros, floats(step.types)[len(weights) :])
        return Cotangents([*of_weights, *of_optimizer_state], totals)

    def jvp(self, weights: list[Any], tangents: State) -> jax.Array:
        """`[tangents, query losses]`: the JVPs along several tangents of the final state."""

        @jax.jit
        def derivatives(weights: list[Any], tangents: list[Any], *rest: Any) -> jax.Array:
            def jvp(tangent: list[Any]) -> jax.Array:
                return jax.jvp(lambda point: self._of_weights(point, *rest).ravel(), (weights,), (tangent,))[1]

            return jax.vmap(jvp)(tangents)

        arguments = weights, self._step.weights_in(tangents), self._step.frozen
        calls = range(1 if self._queries is None else self.count)
        return jnp.concatenate([derivatives(*arguments, *self._query(index)) for index in calls], 1)

    @functools.cached_property
    def digest(self) -> int:
        """A checksum of the traced losses and the queries, which names their results in a folder."""
        joined = "".join(digests.of(function.jaxpr, host_arrays.checksum) for function in self.traced().values())
        return host_arrays.checksum(self._queries, zlib.crc32(joined.encode()))

    def traced(self) -> dict[str, work_folder.TracedFunction]:
        """The value and the gradient, by which a folder notices a change of query loss.

        Two losses can agree at the initial weights, for example under a zero-initialised head. So the gradient's probe
        is taken at perturbed weights.
        """
        step = self._step

        def probe(shift: float) -> list[float]:
            start: Arrays = step.starting_weights
            perturbed = [
                weight + shift * np.cos(np.arange(weight.size, dtype=weight.dtype)).reshape(weight.shape)
                for weight in start
            ]
            grads, _ = self._gradient(False, weights := step.on_device(perturbed), step.frozen, 0, self._query(0))
            size = sum(np.abs(leaf).sum(dtype=float) for leaf in host_arrays.all_to_host(grads))
            return [*host_arrays.to_host(self.at(weights)).ravel().tolist(), size]

        arguments = step.weights_in(step.types), step.frozen
        value = self._of_weights.trace(*arguments, *self._query(0)).jaxpr
        gradient = self._gradient.trace(False, *arguments, 0, self._query(0)).jaxpr
        return {
            "measure": work_folder.TracedFunction(value, lambda: probe(0)),
            "measure's gradient": work_folder.TracedFunction(gradient, lambda: probe(_PROBE_SHIFT)),
        }

    def _query(self, index: int) -> tuple[Any, ...]:
        return () if self._queries is None else (jax.tree.map(lambda leaf: leaf[index], self._queries),)


def _gradient_of_one(
    value: Any, in_frozen: bool, weights: list[Any], frozen: list[Any], index: Any, query: tuple[Any, ...]
) -> tuple[list[Any], dict[str, Any]]:
    def one(weights: list[Any], differentiated: dict[str, Any]) -> jax.Array:
        losses = value(weights, with_floats(frozen, differentiated["frozen"]) if in_frozen else frozen, *query)
        return losses[index] if losses.ndim else losses

    return jax.grad(one, (0, 1))(weights, {"frozen": floats(frozen)} if in_frozen else {})
