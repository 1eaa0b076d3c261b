"""The records that describe an inner loop and its results. Each loss is reduced to a function of the stepped leaves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import Leaves, PyTree
from dam_jax.meta.engine.options import Loss, Options

Result = tuple[jax.Array, tuple[Any, Any]]  # (loss, (state, aux))
BoundLoss = Callable[[Leaves, Any, Any, PyTree], Result]  # of (leaves, state, count, this step's batch)

PER_STEP_BATCH = object()  # passed to `bind` in place of a batch, if each step has its own


class LoopSpec(NamedTuple):
    """MAML has one inner loss and one final loss. DAML has two of each."""

    options: Options
    inner: Sequence[BoundLoss] = ()
    steps: int = 0
    batches: PyTree = None  # with a leading axis of steps; None where the losses hold one batch for all
    step_query: BoundLoss | None = None  # a query loss that is evaluated after every step
    final: Sequence[BoundLoss] = ()  # loss i is evaluated at the weights after inner loss i's last update
    will_materialise: bool = False  # whether the caller wants the adapted weights as arrays

    def inputs(self, fit: Fit) -> tuple[Any, PyTree]:
        """Each step's count and batch. Using NumPy keeps a concrete count concrete under `jit`."""
        return fit.count + np.arange(self.steps, dtype=np.int32), self.batches

    @property
    def first_batch(self) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[0], self.batches) if self.steps else None

    def part(self, start: int, stop: int) -> "LoopSpec":
        if (start, stop) == (0, self.steps):
            return self
        batches = jax.tree.map(lambda leaf: leaf[start:stop], self.batches)
        return self._replace(steps=stop - start, batches=batches, final=self.final if stop == self.steps else ())


class Loop(NamedTuple):
    """What the pipeline is given."""

    spec: LoopSpec
    fit: Fit
    memory_budget: int  # the bytes that one task's loop may keep for its backward pass
    choose: Callable[..., Any] | None  # replaces the cost model, so that it can be measured


class Carry(NamedTuple):
    """What changes from step to step."""

    points: list[Leaves]  # the weights after each inner loss's update in the last step: DAML's (old, new)
    opt_states: list[Any]
    state: Any

    @classmethod
    def of(cls, fit: Fit) -> "Carry":
        return cls([fit.weights] * len(fit.opt_states), fit.opt_states, fit.state)

    def into(self, fit: Fit, steps: int) -> Fit:
        count = fit.count + steps
        return dataclasses.replace(
            fit, weights=self.points[-1], opt_states=self.opt_states, state=self.state, count=count
        )


class Record(NamedTuple):
    """What one step reports. A run stacks them."""

    inner: list[tuple[jax.Array, Any]]  # (loss, aux) of each inner loss, before the step
    step_query: jax.Array | None  # after the step

    @classmethod
    def of(cls, results: Sequence[Result], step_query: jax.Array | None) -> "Record":
        return cls([(value, aux) for value, (_, aux) in results], step_query)

    @classmethod
    def of_no_steps(cls, spec: LoopSpec) -> "Record":
        return cls([(jnp.zeros(0), None) for _ in spec.inner], spec.step_query and jnp.zeros(0))


class Outcome(NamedTuple):
    fit: Fit
    records: Record
    final: list[Result]


class LeafMethod(NamedTuple):
    """How one leaf is stepped."""

    name: str  # "factored" or "dense"
    reason: str


class Solved(NamedTuple):
    outcome: Outcome
    methods: list[LeafMethod]  # one for each stepped leaf


def bind(options: Options, loss: Loss, fit: Fit, batch: PyTree, key: jax.Array, extra: Sequence[Any]) -> BoundLoss:
    """Closes over everything that is constant across steps, so that non-array arguments are never traced."""

    def bound(leaves: Leaves, state: Any, count: Any, own_batch: PyTree) -> Result:
        arguments = own_batch if batch is PER_STEP_BATCH else batch, jax.random.fold_in(key, count), *extra
        params = fit.layout.as_params(leaves, fit.frozen)
        return _as_result(loss(params, state, *arguments) if options.has_state else loss(params, *arguments), options)

    return bound


def _as_result(result: Any, options: Options) -> Result:
    def pair(value: Any) -> Sequence[Any]:
        if isinstance(value, tuple | list) and len(value) == 2:
            return value
        flags = [f"{name}=True" for name in ("has_state", "has_aux") if getattr(options, name)]
        wanted = "(state, aux)" if len(flags) == 2 else "state" if options.has_state else "aux"
        raise TypeError(f"with {' and '.join(flags)}, a loss must return (scalar, {wanted})")

    value, rest = pair(result) if options.has_aux or options.has_state else (result, None)
    if options.has_state:
        state, aux = pair(rest) if options.has_aux else (rest, None)
    else:
        state, aux = None, rest
    if isinstance(value, tuple | list):
        raise TypeError("a loss must return a scalar; pass has_aux=True if it returns (scalar, aux)")
    if jnp.ndim(value):
        raise TypeError(f"a loss must return a scalar; got shape {jnp.shape(value)}")
    return jnp.asarray(value), (state, aux)
