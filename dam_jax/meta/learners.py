"""The inner loop as pure functions, which can be resumed, evaluated and differentiated."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine import inner_loop, update_rules
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import PyTree, same_structure
from dam_jax.meta.engine.loop_types import PER_STEP_BATCH, LoopSpec, bind
from dam_jax.meta.engine.options import Loss, Optimizer, Options, Scalar, check_steps

_NO_STATE: Any = object()


class RunInfo(NamedTuple):
    """What the loss returned during a run. Every leaf has a leading axis of steps."""

    inner_losses: jax.Array  # before each step
    inner_aux: Any  # None without `has_aux`
    query_losses: jax.Array | None  # after each step; None without `query=`


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """What `learner` returns. All five functions are pure."""

    _loss: Loss
    _options: Options

    def init(self, params: PyTree, state: Any = _NO_STATE) -> Fit:
        """A fit that has taken no step. `state` goes with `has_state`."""
        if self._options.has_state == (state is _NO_STATE):
            raise TypeError("init takes a state exactly when the learner was made with has_state=True")
        return inner_loop.init(self._options, params, None if state is _NO_STATE else state)

    def run(
        self, fit: Fit, batches: PyTree, key: jax.Array, *extra: Any, query: PyTree = None, steps: int | None = None
    ) -> tuple[Fit, RunInfo]:
        """Takes inner steps. With the same key, a second run continues as if the two were one longer run.

        Args:
            fit: what `init`, `run` or `fold` returned.
            batches: one batch for each entry of the leading axis. With `steps`, one batch for all.
            key: step k, counted from `init`, gets `fold_in(key, k)`.
            *extra: passed to the loss unchanged.
            query: a batch on which to `evaluate` after every step.
            steps: how many steps to take on the one batch.

        Returns:
            The new fit, whose structure may differ from the old one's until `fold`, and a `RunInfo`.
        """
        _check_fit(fit)
        options = self._options
        _check_own_fit(options, fit)
        if steps is None:
            inner = bind(options, self._loss, fit, PER_STEP_BATCH, key, extra)
            spec = LoopSpec(options, [inner], _count_batches(batches), batches)
        else:
            check_steps("steps", steps)
            spec = LoopSpec(options, [bind(options, self._loss, fit, batches, key, extra)], int(steps))
        step_query = None if query is None else bind(options, self._loss, fit, query, key, extra)
        outcome = inner_loop.run(spec._replace(step_query=step_query), fit)
        return outcome.fit, RunInfo(*outcome.records.inner[0], outcome.records.step_query)

    def evaluate(self, fit: Fit, batch: PyTree, key: jax.Array, *extra: Any, loss: Loss | None = None) -> Any:
        """The loss at the fit's weights, or `(value, aux)` with `has_aux`. Any state that it returns is dropped.

        Args:
            fit: the weights and the state to use.
            batch: one batch.
            key: after k steps the loss gets `fold_in(key, k)`.
            *extra: passed to the loss unchanged.
            loss: another loss, with the arguments and results of the learner's own.
        """
        _check_fit(fit)
        final = bind(self._options, self._loss if loss is None else loss, fit, batch, key, extra)
        ((value, (_, aux)),) = inner_loop.run(LoopSpec(self._options, final=[final]), fit).final
        return (value, aux) if self._options.has_aux else value

    def params(self, fit: Fit) -> PyTree:
        """The adapted parameters, as an ordinary pytree like the one that `init` was given."""
        _check_fit(fit)
        return fit.layout.as_params(fits.materialise(fit).weights, fit.frozen)

    def fold(self, fit: Fit) -> Fit:
        """Materialises the low-rank updates. The fit then has `init`'s structure, as a `scan` carry needs."""
        _check_fit(fit)
        return fits.materialise(fit)


def learner(
    loss: Loss,
    inner_lr: PyTree = None,
    *,
    momentum: Scalar | None = 0.0,
    weight_decay: Scalar | None = 0.0,
    clip_norm: Scalar | None = None,
    inner_optimizer: Optimizer | None = None,
    mask: PyTree = True,
    method: str = "auto",
    has_aux: bool = False,
    has_state: bool = False,
    memory_budget: int | None = None,
) -> Learner:
    """An inner loop that is differentiable in the parameters, the batches, the state and every hyperparameter.

    Each step is that of `optax.chain(clip_by_global_norm, add_decayed_weights, sgd)`:

        g = clip(∇loss(θ), clip_norm) + weight_decay · θ        v = g + momentum · v        θ = θ − inner_lr · v

    >>> halving = learner(lambda w, target, key: (w - target) ** 2, inner_lr=0.25)
    >>> fit, info = halving.run(halving.init(0.0), jnp.array([2.0, 2.0]), jax.random.key(0))
    >>> float(halving.params(fit)), info.inner_losses.tolist()
    (1.5, [4.0, 1.0])

    Args:
        loss: `(params, batch, key, *extra) -> scalar`, any JAX function.
        inner_lr: the learning rate: a scalar, a prefix tree of `params`, or a function of the step that returns either.
        momentum: a scalar.
        weight_decay: a scalar.
        clip_norm: the largest norm of the gradient over all stepped leaves, or None.
        inner_optimizer: an Optax optimiser, instead of the four settings above. Every leaf is then dense.
        mask: a prefix tree of booleans, or a function of `params` that returns one. Leaves under False take no
            step, but still get a meta-gradient. For stacked layers, a NumPy vector of booleans picks along the
            first axis.
        method: "auto" (the fastest exact method for each leaf), "factored" (low-rank updates wherever possible),
            "autodiff" (plain grad of grad), or the approximate "first_order".
        has_aux: the loss returns `(scalar, aux)`.
        has_state: the loss is `(params, state, batch, key, *extra) -> (scalar, state)`, or with `has_aux`
            `-> (scalar, (state, aux))`.
        memory_budget: the bytes that one task's loop may keep for its backward pass before it rematerialises.
            By default a sixteenth of the device's memory, or if that is more 8 times the weights (on a CPU, 24).

    Returns:
        A `Learner`, with `init`, `run`, `evaluate`, `params` and `fold`.
    """
    options = Options(
        inner_lr=inner_lr,
        momentum=momentum,
        weight_decay=weight_decay,
        clip_norm=clip_norm,
        inner_optimizer=inner_optimizer,
        mask=mask,
        method=method,
        has_aux=has_aux,
        has_state=has_state,
        memory_budget=memory_budget,
    )
    return Learner(loss, options)


def _check_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"expected a fit, as learner.init(params) gives; got {type(fit).__name__}")


def _check_own_fit(options: Options, fit: Fit) -> None:
    """Checks that the fit's mask and optimiser state suit this learner. The loss and learning rate may differ."""
    own, _, _ = fits.split(fit.layout.as_params(fit.shared, fit.frozen), options.mask)
    if (own.stepped, own.rows) != (fit.layout.stepped, fit.layout.rows):
        raise ValueError("this fit comes from a learner with another mask; start anew from init(other.params(fit))")
    first = jax.eval_shape(lambda weights: update_rules.init_opt_state(options, fit.layout, weights), fit.shared)
    if not same_structure(first, fit.opt_states[0]):
        raise ValueError(
            "this fit comes from a learner with another momentum or inner_optimizer; "
            "start anew from init(other.params(fit))"
        )


def _count_batches(batches: PyTree) -> int:
    leading = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batches)}
    if len(leading) != 1 or () in leading:
        raise ValueError(
            f"batches need one leading axis of steps on every leaf; found {sorted(leading)}. "
            "To reuse one batch, pass steps="
        )
    (steps,) = leading.pop()
    check_steps("the steps of batches", steps)
    return steps
