"""The gradient of an inner loss, with a choice of how the meta-gradient differentiates it.

Reverse mode needs vᵀ·∂g, where g is the gradient of the loss L in the leaves w, and z is everything else that L reads.
Its part in w is the Hessian-vector product (HVP; Pearlmutter 1994). There are two ways to compute it.

- `reverse_over_reverse` lets JAX transpose the gradient's own program, which saves the activations of every step's
  forward and backward pass. It is right for any loss.
- `forward_over_reverse` keeps only w and z. If second derivatives are symmetric, then

      vᵀ·∂g/∂(w, z)  =  d/dε ∇_(w, z) L(w + εv, z)

  which is one `jvp` of a gradient (MixFlow-MG, Kemaev et al. 2025). The loss is then differentiated in reverse only
  once, so its own `jax.checkpoint` works as it does in plain training.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dam_kernels.hvp import while_loops
from dam_kernels.jaxprs import activity, tracing, transposition
from dam_kernels.jaxprs import equations as eq
from dam_kernels.jaxprs.transposition import Arrays, Some, replaced

# Maps a traced loss's arguments (leaves first) to (its result, whose first leaf is its value; the gradient).
ValueAndGrad = Callable[..., tuple[Any, Arrays]]


def reverse_over_reverse(loss: tracing.Staged, leaves: int) -> ValueAndGrad:
    gradient = _Gradient.of(loss, leaves)

    @jax.jit  # so that many steps trace and differentiate it once
    def run(inputs: Arrays) -> Arrays:
        if not while_loops.are_in_a_rule(loss):
            return gradient(inputs)
        return while_loops.REVERSIBLE.run(tracing.trace(gradient, inputs).body, inputs)

    return partial(_call, loss, leaves, run)


def forward_over_reverse(loss: tracing.Staged, leaves: int) -> ValueAndGrad:
    """Only for a loss in which `symmetry.obstacle` finds nothing."""
    gradient, jaxpr = _Gradient.of(loss, leaves), loss.body.jaxpr

    def active_outputs(inputs: Sequence[bool]) -> list[bool]:
        results = activity.active_outputs(jaxpr, inputs[: len(jaxpr.invars)], inputs[len(jaxpr.invars) :])
        return [*results, *[results[0]] * leaves]

    return partial(_call, loss, leaves, jax.jit(lambda inputs: transposition.call(gradient, inputs, active_outputs)))


def first_order(loss: tracing.Staged, leaves: int) -> ValueAndGrad:
    """The first-order approximation: the gradient has no derivative, so the loss needs no second one."""
    gradient = _Gradient.of(loss, leaves)

    @jax.jit
    def run(inputs: Arrays) -> Arrays:
        if activity.has_external_effects(loss.body.jaxpr):  # the effects must happen only once
            outputs = gradient(inputs)
            return [*outputs[:-leaves], *lax.stop_gradient(outputs[-leaves:])]
        return [*gradient.loss(inputs), *lax.stop_gradient(gradient(lax.stop_gradient(inputs))[-leaves:])]

    return partial(_call, loss, leaves, run)


def _call(loss: tracing.Staged, leaves: int, run: Callable[[Arrays], Arrays], *arguments: Any) -> tuple[Any, Arrays]:
    outputs = run([*jax.tree.leaves(arguments), *loss.body.consts])
    return loss.unflatten(outputs[: len(outputs) - leaves]), outputs[len(outputs) - leaves :]


@dataclass(frozen=True, eq=False, repr=False)  # see `Staged` for why it has no repr
class _Gradient:
    """A `transposition.Function` that gives the loss's results, and then its gradient in each leaf.

    Under `vmap`, each task has its own value and its own leaves. So one backward pass serves all tasks, and sums the
    cotangents of shared inputs without materialising one per task.
    """

    loss: Callable[[Arrays], Arrays]
    leaves: int
    jaxpr: core.Jaxpr  # of one task's loss

    @classmethod
    def of(cls, loss: tracing.Staged, leaves: int) -> "_Gradient":
        """What the loss closes over becomes its last inputs."""
        jaxpr, count = loss.body.jaxpr, len(loss.body.jaxpr.invars)
        return cls(lambda inputs: eq.run(eq.Body(jaxpr, inputs[count:]), inputs[:count]), leaves, jaxpr)

    def __call__(self, inputs: Arrays) -> Arrays:
        value, backward, results = self._differentiate(inputs, range(self.leaves))
        return [*results, *backward(jnp.ones_like(value))[0].values()]

    def _differentiate(self, inputs: Arrays, active: Sequence[int]) -> Any:
        def value(some: Some) -> tuple[jax.Array, Arrays]:
            results = self.loss(replaced(inputs, some))
            return results[0], results

        return jax.vjp(value, {i: inputs[i] for i in active}, has_aux=True)

    def pullback(self, inputs: Arrays, active: Sequence[int], cotangents: Some) -> Some:
        # Without the barrier, XLA would merge this with the forward computation (CSE), and keep all its activations.
        leaves, cotangents = lax.optimization_barrier((inputs[: self.leaves], cotangents))
        inputs = [*leaves, *inputs[self.leaves :]]
        count = len(self.jaxpr.outvars)
        of_consts, of_inputs = activity.needed(self.jaxpr, [i in cotangents or not i for i in range(count)])
        active = [i for i, is_needed in enumerate((*of_inputs, *of_consts)) if is_needed and i in active]
        direction = {i - count: cotangent for i, cotangent in cotangents.items() if i >= count}
        of_value = [cotangents.pop(0)] if direction and 0 in cotangents else []
        of_results = {i: cotangent for i, cotangent in cotangents.items() if i < count}

        def gradient(point: Some, seed: Arrays) -> Some:
            value, backward, _ = self._differentiate(replaced(inputs, point), active)
            return backward(seed[0] if seed else jnp.ones_like(value))[0]

        def results(some: Some) -> Some:
            found = self.loss(replaced(inputs, some))
            return {i: found[i] for i in of_results}

        terms = []
        if direction:  # the value's cotangent enters as a tangent of the seed, at no extra cost
            start = {i: inputs[i] for i in direction}, [jnp.ones_like(each) for each in of_value]
            terms.append(jax.jvp(gradient, start, (direction, of_value))[1])
        if of_results:
            terms.append(jax.vjp(results, {i: inputs[i] for i in active})[1](of_results)[0])
        return jax.tree.map(jnp.add, *terms) if len(terms) > 1 else terms[0]

    def mapped(self, inputs: Sequence[bool]) -> tuple["_Gradient", Sequence[bool]]:
        flags = [is_mapped or i < self.leaves for i, is_mapped in enumerate(inputs)]
        return replace(self, loss=jax.vmap(self.loss, ([0 if flag else None for flag in flags],))), flags
