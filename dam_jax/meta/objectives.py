"""MAML and DAML as ordinary functions of one task, on the learner's loop."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dam_jax.meta.engine import fit as fits
from dam_jax.meta.engine import inner_loop
from dam_jax.meta.engine.fit import Fit
from dam_jax.meta.engine.leaves import PyTree
from dam_jax.meta.engine.loop_types import PER_STEP_BATCH, LoopSpec, bind
from dam_jax.meta.engine.options import Loss, Optimizer, Options, Scalar, check_steps


class Info(NamedTuple):
    """What the losses returned during the inner loop. Under DAML each aux is a pair (rec, style)."""

    inner_losses: jax.Array  # before each step: [steps], or [steps, 2] under DAML
    inner_aux: Any  # each leaf has a leading axis of steps
    query_aux: Any


@dataclass(frozen=True, eq=False)
class TaskLoss:
    """`(params, support, query, key, *extra)` to the query loss after adapting; with `has_aux`, (loss, Info)."""

    _inner: tuple[Loss, ...]
    _query: tuple[Loss, ...]
    _steps: int
    _per_step: bool
    _options: Options

    def __post_init__(self) -> None:
        check_steps("steps", self._steps)

    def __call__(self, params: PyTree, support: PyTree, query: PyTree, key: jax.Array, *extra: Any) -> Any:
        spec, fit = self._start(params, support, key, extra)
        final = [bind(self._options, loss, fit, query, key, extra) for loss in self._query]
        outcome = inner_loop.run(spec._replace(final=final), fit)
        values = [value for value, _ in outcome.final]
        value = sum(values[1:], values[0])
        if not self._options.has_aux:
            return value
        query_aux = tuple(aux for _, (_, aux) in outcome.final)
        inner_losses, inner_aux = zip(*outcome.records.inner)
        if len(self._inner) == 1:
            return value, Info(inner_losses[0], inner_aux[0], query_aux[0])
        return value, Info(jnp.stack(inner_losses, axis=1), inner_aux, query_aux)

    def _start(self, params: PyTree, support: PyTree, key: jax.Array, extra: tuple[Any, ...]) -> tuple[LoopSpec, Fit]:
        if self._per_step:
            _check_step_axis(support, self._steps)
        fit = inner_loop.init(self._options, params, losses=len(self._inner))
        batch, batches = (PER_STEP_BATCH, support) if self._per_step else (support, None)
        inner = [bind(self._options, loss, fit, batch, key, extra) for loss in self._inner]
        return LoopSpec(self._options, inner, int(self._steps), batches), fit


def _check_step_axis(support: PyTree, steps: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(support):
        if jnp.shape(leaf)[:1] != (steps,):
            raise ValueError(
                f"with per_step=True, support{jax.tree_util.keystr(path)} needs a leading axis of "
                f"steps={steps}; its shape is {jnp.shape(leaf)}"
            )


def maml(
    loss: Loss,
    inner_lr: PyTree = None,
    steps: int = 1,
    *,
    query_loss: Loss | None = None,
    method: str = "auto",
    per_step: bool = False,
    has_aux: bool = False,
    mask: PyTree = True,
    inner_optimizer: Optimizer | None = None,
    momentum: Scalar | None = 0.0,
    weight_decay: Scalar | None = 0.0,
    clip_norm: Scalar | None = None,
    memory_budget: int | None = None,
) -> TaskLoss:
    """The MAML objective of one task (Finn et al. 2017), differentiable through every step.

        θₖ = θₖ₋₁ − inner_lr · ∇loss(θₖ₋₁; support)        result: query_loss(θ_steps; query)

    >>> loss = lambda w, target, key: (w - target) ** 2
    >>> task_loss = maml(loss, inner_lr=0.25, steps=1)
    >>> float(jax.grad(task_loss)(0.0, 2.0, 3.0, jax.random.key(0)))
    -2.0

    Args:
        loss: `(params, batch, key, *extra) -> scalar`, any JAX function. Step k gets `fold_in(key, k)`, and the
            query `fold_in(key, steps)`.
        inner_lr: a scalar, a prefix tree of `params`, or a function of the step that returns either. It may be
            traced, and so learned.
        steps: how many inner steps.
        query_loss: scores the adapted parameters; `loss` by default.
        per_step: the leaves of `support` have a leading axis of `steps`, one batch for each.
        has_aux: the losses return `(scalar, aux)`, and the result is `(value, Info)`.
        method, mask, inner_optimizer, momentum, weight_decay, clip_norm, memory_budget: as in `learner`.

    Returns:
        `task_loss(params, support, query, key, *extra)`.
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
        memory_budget=memory_budget,
    )
    return TaskLoss((loss,), (loss if query_loss is None else query_loss,), steps, per_step, options)


def daml(
    rec: Loss,
    style: Loss,
    inner_lr: PyTree = None,
    steps: int = 1,
    *,
    method: str = "auto",
    per_step: bool = False,
    has_aux: bool = False,
    mask: PyTree = True,
    inner_optimizer: Optimizer | None = None,
    momentum: Scalar | None = 0.0,
    weight_decay: Scalar | None = 0.0,
    clip_norm: Scalar | None = None,
    memory_budget: int | None = None,
) -> TaskLoss:
    """The DAML objective of one task (Li et al. 2022). The options are those of `maml`.

        oldₖ = newₖ₋₁ − inner_lr · ∇rec(newₖ₋₁; support)
        newₖ = oldₖ   − inner_lr · ∇style(newₖ₋₁; support)        result: rec(old; query) + style(new; query)

    The paper's Eq. 7 starts newₖ from oldₖ₋₁, which would drop the latest reconstruction step. Both losses get
    the same keys. Each has its own clipping, momentum and optimiser state; weight decay comes once, with `rec`.

    Args:
        rec: The first loss, `(params, batch, key, *extra) -> scalar`. In the paper it is reconstruction.
        style: The second, of the same form.
        inner_lr: As for `maml`, as are `steps` and the keywords.

    Returns:
        A task loss, as `maml` gives.

    >>> rec, style = (lambda w, batch, key: (w - batch) ** 2), (lambda w, batch, key: w**2)
    >>> float(daml(rec, style, inner_lr=0.25)(1.0, 3.0, 0.0, jax.random.key(0)))
    6.25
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
        memory_budget=memory_budget,
    )
    return TaskLoss((rec, style), (rec, style), steps, per_step, options)


def adapt(
    loss: Loss,
    params: PyTree,
    support: PyTree,
    key: jax.Array,
    *extra: Any,
    inner_lr: PyTree = None,
    steps: int = 1,
    method: str = "auto",
    per_step: bool = False,
    has_aux: bool = False,
    mask: PyTree = True,
    inner_optimizer: Optimizer | None = None,
    momentum: Scalar | None = 0.0,
    weight_decay: Scalar | None = 0.0,
    clip_norm: Scalar | None = None,
    memory_budget: int | None = None,
) -> PyTree:
    """The parameters after the inner steps that `maml` takes with these options, as an ordinary pytree.

    For DAML's `new`, pass the sum of its two losses.

    Args:
        loss: `(params, batch, key, *extra) -> scalar`.
        params: Where the steps start.
        support: The batch that they are taken on.
        key: Step k gets `fold_in(key, k)`.
        *extra: Further arguments of the loss. The keywords are those of `maml`.

    Returns:
        The adapted parameters, in the structure of `params`.

    >>> float(adapt(lambda w, target, key: (w - target) ** 2, 0.0, 2.0, jax.random.key(0), inner_lr=0.25, steps=2))
    1.5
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
        memory_budget=memory_budget,
    )
    spec, fit = TaskLoss((loss,), (), steps, per_step, options)._start(params, support, key, extra)
    adapted = fits.materialise(inner_loop.run(spec._replace(will_materialise=True), fit).fit)
    return adapted.layout.as_params(adapted.weights, adapted.frozen)
