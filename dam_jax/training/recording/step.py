"""One step of training, its VJP and its JVP, each compiled once for a shape of batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dam_jax import meta
from dam_jax.errors import InputError
from dam_jax.runs import host_arrays, hosts
from dam_jax.training import machine, placement
from dam_kernels.jaxprs import footprint, tracing

Losses = Callable[..., jax.Array]
State = list[Any]  # the leaves of the trained weights, then of the optimiser state, then the step count


class Inputs(NamedTuple):
    """Everything that a step reads besides its state."""

    batch: Any
    weights: Any  # the row weights, with the shape of the batch's losses
    hyper: Any
    frozen: list[Any]


class Cotangents(NamedTuple):
    """The gradients of several query losses, stacked on a leading axis. Leaves that are not floating-point are None."""

    state: State
    totals: dict[str, Any]  # for the `Inputs` that all steps share: the gradient summed over the steps so far


def floats(tree: Any) -> Any:
    """Replaces every leaf that is not floating-point by None."""
    return jax.tree.map(lambda leaf: leaf if tracing.is_inexact(jax.typeof(leaf)) else None, tree)


def with_floats(tree: Any, new: Any) -> Any:
    """The inverse of `floats`: takes each leaf from `new`, or from `tree` where `new` has None."""
    return jax.tree.map(lambda old, leaf: old if leaf is None else leaf, tree, new)


def _mapped(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Like `vmap`, but skips an axis of size one, which would turn plain matmuls into slower batched ones."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(stacked)
    return jax.tree.map(lambda leaf: leaf[None], function(jax.tree.map(lambda leaf: leaf[0], stacked)))


class Step:
    """A compiled training step. `losses` and `optimizer` always take the hyperparameters, even if those are None."""

    def __init__(
        self,
        losses: Losses,
        optimizer: Callable[[Any], optax.GradientTransformation],
        params: Any,
        mask: Any,
        key: jax.Array,
        first: Inputs,
        microbatches: int,
    ) -> None:
        self._losses = losses if microbatches == 1 else functools.partial(_in_microbatches, losses, microbatches)
        self.optimizer, self.key, self._microbatches = optimizer, key, microbatches
        self.placement = placement.for_user_step((params, first.batch), None)
        trained, frozen, self._combine, _ = meta.partition(params, mask)
        _require_float32(jax.tree.leaves(trained))
        self.frozen = placement.place([jnp.asarray(leaf) for leaf in frozen], self.placement)

        learner = self._learner(first.hyper)
        leaves, self._structure = jax.tree.flatten(learner.init(trained))
        positions = jax.tree.unflatten(self._structure, range(len(leaves)))
        weights, self._trained_structure = jax.tree.flatten(learner.params(positions))
        self._weight_count = len(weights)
        self._order = [*weights, *sorted(set(range(len(leaves))) - {*weights, positions.count}), positions.count]
        state = placement.place([leaves[position] for position in self._order], self.placement)
        self.types = list(map(host_arrays.type_of, state))
        self.starting_weights = host_arrays.all_to_host(self.weights_in(state))

        self._shapes: dict[Any, jax.ShapeDtypeStruct] = {}
        self._jitted = machine.jit(self._step, donate_argnums=0)
        self.forward = hosts.with_compile_barrier(self._jitted)
        self.jvp = hosts.with_compile_barrier(machine.jit(self._jvp, donate_argnums=(0, 1)))
        self._vjps = functools.cache(self._compiled_vjp)

    def weights_in(self, state: State) -> list[Any]:
        return state[: self._weight_count]

    def as_tree(self, weights: list[Any]) -> Any:
        """The trained weights, in the tree that the optimiser sees."""
        return jax.tree.unflatten(self._trained_structure, weights)

    def as_params(self, weights: list[Any], frozen: list[Any]) -> Any:
        return self._combine(self.as_tree(weights), frozen)

    def on_device(self, state: list[np.ndarray]) -> State:
        """Accepts a whole state, or only its weights."""
        return host_arrays.all_to_device(state, self.types)

    def start(self, hyper: Any) -> list[np.ndarray]:
        state = self._first_state(self.on_device(self.starting_weights), hyper)
        return [*self.starting_weights, *host_arrays.all_to_host(state[len(self.starting_weights) :])]

    def losses_type(self, batch: Any, hyper: Any) -> jax.ShapeDtypeStruct:
        leaves, structure = jax.tree.flatten(batch)
        if (kind := (structure, *map(jax.typeof, leaves))) not in self._shapes:
            if not isinstance(found := self._traced_losses(batch, hyper)[1], jax.ShapeDtypeStruct):
                raise TypeError(f"losses must return one array, with a loss for each row or token; got {type(found)}")
            self._shapes[kind] = jax.ShapeDtypeStruct(found.shape, jnp.promote_types(found.dtype, jnp.float32))
        return self._shapes[kind]

    def activation_bytes(self, inputs: Inputs) -> int:
        return footprint.live_bytes(self._traced_losses(inputs.batch, inputs.hyper)[0].jaxpr)

    def jaxpr(self, inputs: Inputs) -> Any:
        return self._jitted.trace(self.types, inputs).jaxpr

    def vjp(
        self, names: tuple[str, ...], after: Cotangents, state: State, inputs: Inputs
    ) -> tuple[Cotangents, dict[str, Any]]:
        """Returns the cotangents before the step, and the gradients in the per-step `Inputs` among `names`.

        `after` and `state` may be donated, so neither can be used again.
        """
        is_float = list(map(tracing.is_inexact, self.types))
        at, others = (
            [leaf if flag == wanted else None for leaf, flag in zip(state, is_float)] for wanted in (True, False)
        )
        return self._vjps(names, len(after.state[0]) == 1)(after, at, others, inputs)

    def start_vjp(self, cotangents: State, hyper: Any) -> tuple[list[Any], Any]:
        """The VJP of the initial state, in the initial weights and the hyperparameters. `optimizer.init` reads both."""

        def transposed(weights: list[Any], hyper: Any, cotangents: State) -> Any:
            return _mapped(jax.vjp(lambda *given: floats(self._first_state(*given)), weights, hyper)[1], cotangents)

        return jax.jit(transposed)(self.on_device(self.starting_weights), hyper, cotangents)

    def start_jvp(self, hyper: Any, directions: Any) -> State:
        def tangents(weights: list[Any], hyper: Any, directions: Any) -> State:
            def jvp(direction: Any) -> State:
                return jax.jvp(lambda h: floats(self._first_state(weights, h)), (hyper,), (direction,))[1]

            return _mapped(jvp, directions)

        # Most tangents are constant zeros. Keeping the unused weights is what places them on the right devices.
        return jax.jit(tangents, keep_unused=True)(self.on_device(self.starting_weights), hyper, directions)

    def _traced_losses(self, batch: Any, hyper: Any) -> tuple[Any, Any]:
        def losses(weights: list[Any], frozen: list[Any], batch: Any, hyper: Any) -> Any:
            return self._losses(self.as_params(weights, frozen), batch, self.key, hyper)

        return jax.make_jaxpr(losses, return_shape=True)(self.weights_in(self.types), self.frozen, batch, hyper)

    def _learner(self, hyper: Any) -> meta.Learner:
        def weighted(trained: Any, given: tuple[Any, jax.Array], key: jax.Array, frozen: list[Any]) -> jax.Array:
            batch, weights = given
            return jnp.mean(weights * self._losses(self._combine(trained, frozen), batch, key, hyper))

        # The default budget scales with the trained weights. If it were exceeded, the VJP would rematerialise the
        # step's forward and backward pass.
        return meta.learner(weighted, inner_optimizer=self.optimizer(hyper), memory_budget=machine.device_memory() // 3)

    def _as_state(self, fit: meta.Fit) -> State:
        leaves = jax.tree.leaves(fit)
        return [leaves[position] for position in self._order]

    def _first_state(self, weights: list[Any], hyper: Any) -> State:
        return self._as_state(self._learner(hyper).init(self.as_tree(weights)))

    def _step(self, state: State, inputs: Inputs) -> tuple[State, jax.Array]:
        """The next state, and the loss before the step."""
        fit = jax.tree.unflatten(self._structure, [state[index] for index in np.argsort(self._order)])
        given = inputs.batch, inputs.weights
        fit, info = self._learner(inputs.hyper).run(fit, given, self.key, inputs.frozen, steps=1)
        return self._as_state(fit), info.inner_losses[0]

    def _compiled_vjp(self, names: tuple[str, ...], is_single: bool) -> Any:
        """A single query loss donates the state to its results. If it donated the cotangents, XLA would copy them."""
        return hosts.with_compile_barrier(
            machine.jit(functools.partial(self._vjp, names), donate_argnums=int(is_single))
        )

    def _vjp(
        self, names: tuple[str, ...], after: Cotangents, at: State, others: State, inputs: Inputs
    ) -> tuple[Cotangents, dict[str, Any]]:
        """All query losses share the primal step, and each frozen matmul handles all of their cotangents at once."""
        state = [leaf if other is None else other for leaf, other in zip(at, others)]

        def step(float_state: State, float_inputs: dict[str, Any]) -> State:
            merged = inputs._replace(**{name: with_floats(getattr(inputs, name), float_inputs[name]) for name in names})
            return floats(self._step(with_floats(state, float_state), merged)[0])

        _, pull_back = jax.vjp(step, at, {name: floats(getattr(inputs, name)) for name in names})
        before, grads = _mapped(pull_back, after.state)
        totals = {name: jax.tree.map(jnp.add, total, grads.pop(name)) for name, total in after.totals.items()}
        return Cotangents(before, totals), grads

    def _jvp(self, state: State, tangents: State, directions: Any, inputs: Inputs) -> tuple[State, State]:
        """The next state, and its derivatives along several directions of the hyperparameters."""

        def step(float_state: State, hyper: Any) -> tuple[State, State]:
            after, _ = self._step(with_floats(state, float_state), inputs._replace(hyper=hyper))
            return floats(after), after

        def jvp(tangent: State, direction: Any) -> tuple[State, State]:
            _, new_tangents, after = jax.jvp(step, (floats(state), inputs.hyper), (tangent, direction), has_aux=True)
            return after, new_tangents

        # `vmap` adds an axis to the primal state, whose entries are all equal.
        after, new_tangents = jax.vmap(jvp)(tangents, directions)
        return [leaf[0] for leaf in after], new_tangents


def _in_microbatches(losses: Losses, count: int, params: Any, batch: Any, key: jax.Array, hyper: Any) -> jax.Array:
    """Gradient accumulation: each derivative holds the activations of one microbatch at a time."""
    if uneven := [jnp.shape(leaf) for leaf in jax.tree.leaves(batch) if not jnp.ndim(leaf) or len(leaf) % count]:
        raise InputError(f"microbatches={count} must divide the first axis of every leaf of a batch; got {uneven[0]}")

    @jax.checkpoint
    def of_microbatch(indexed: tuple[Any, jax.Array]) -> jax.Array:
        return jnp.atleast_1d(losses(params, indexed[0], jax.random.fold_in(key, indexed[1]), hyper))

    parts = jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), batch)
    return lax.collapse(lax.map(of_microbatch, (parts, jnp.arange(count))), 0, 2)


def _require_float32(weights: list[Any]) -> None:
    if not weights:
        raise InputError("there is nothing to train: params has no floating-point leaf that mask selects")
    if low_precision := [leaf.dtype for leaf in weights if leaf.dtype.itemsize < 4]:
        raise InputError(f"rounding would swamp the scores of weights in {low_precision[0]}; train them in float32")
