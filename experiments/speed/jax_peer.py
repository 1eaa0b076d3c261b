"""The same objectives in plain JAX, with every saving that is not ours.

Under DAML, steps before the last take one gradient of the summed losses. Past five, steps run in a scan that
recomputes them. The peers share our models, our `value_and_grad` and our compiler options.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax

_MAX_UNROLLED_STEPS = 5

Loss = Callable[..., jax.Array]
Differentiate = Callable[[Loss], Callable[..., tuple[jax.Array, Any]]]  # as `jax.value_and_grad`


def forward_over_reverse(loss: Loss, differentiable: int = 1) -> Callable[..., tuple[jax.Array, Any]]:
    """`jax.value_and_grad` as in MixFlow-MG (Kemaev et al. 2025). Only the first few arguments get a cotangent.

    The Hessian is symmetric, so its product with a cotangent can be taken in forward mode, and nothing of the inner
    backward pass is stored.
    """
    plain = jax.value_and_grad(loss)

    def backward(inputs: tuple[Any, ...], cotangents: tuple[jax.Array, Any]) -> tuple[Any, ...]:
        (point, *rest), (of_value, of_gradient) = inputs, cotangents

        def gradient(point: Any, weight: jax.Array) -> Any:
            return jax.grad(lambda *each: weight * loss(*each), tuple(range(differentiable)))(point, *rest)

        _, products = jax.jvp(gradient, (point, jax.numpy.ones_like(of_value)), (of_gradient, of_value))
        return *products, *[None] * (len(inputs) - differentiable)

    def whole(*inputs: Any) -> tuple[jax.Array, Any]:
        # A gradient that is zero for all tasks would make `value_and_grad` take them one by one.
        value, grads = plain(*inputs)
        return value, jax.tree.map(lambda grad: jax.numpy.where(value == value, grad, 0), grads)

    mixed = jax.custom_vjp(whole)
    mixed.defvjp(lambda *inputs: (whole(*inputs), inputs), backward)
    return mixed


def scan(
    way: str,
    optimizer: Any,
    loss: Loss,
    start: Any,
    shared: Any,
    states: Any,
    batches: Any,
    fixed: Any,
    length: int | None = None,
    unrolled: bool = False,
) -> tuple[Any, jax.Array]:
    """Steps on `loss(stepped, shared, state, batch, fixed)`, of which the first three arguments get a meta-gradient.

    Returns the last point, and the loss before each step.
    """
    differentiate, update = jax.value_and_grad, optimizer.update
    if way == "jax_mixflow":
        differentiate, update = (
            partial(forward_over_reverse, differentiable=3),
            jax.checkpoint(update, prevent_cse=False),
        )

    def step(carry: Any, own: Any) -> tuple[Any, jax.Array]:
        value, grads = differentiate(loss)(carry[0], shared, *own, fixed)
        changes, moments = update(grads, carry[1])
        return (optax.apply_updates(carry[0], changes), moments), value

    if unrolled:  # under jit, the steps are traced and differentiated once
        carry, values, step = (start, optimizer.init(start)), [], jax.jit(step)
        for batch in batches:
            carry, value = step(carry, (None, batch))
            values.append(value)
        return carry[0], jax.numpy.stack(values)
    body = jax.checkpoint(step, prevent_cse=False) if way == "jax_checkpoint" else step
    (last, _), values = jax.lax.scan(body, (start, optimizer.init(start)), (states, batches), length)
    return last, values


def _repeat(
    step: Callable[[Any, Any], tuple[Any, Any]], point: Any, xs: Any, steps: int, recompute: bool
) -> tuple[Any, Any]:
    """The last point, and the sum of what the steps return."""
    if steps > _MAX_UNROLLED_STEPS:
        point, values = jax.lax.scan(jax.checkpoint(step, prevent_cse=False) if recompute else step, point, xs, steps)
        return point, values.sum()
    total = 0.0
    for number in range(steps):
        point, value = step(point, None if xs is None else xs[number])
        total += value
    return point, total


def _descend(differentiate: Differentiate, rate: float, loss: Loss, point: Any, *inputs: Any) -> tuple[Any, jax.Array]:
    value, grads = differentiate(loss)(point, *inputs)
    return optax.tree.add_scale(point, -rate, grads), value


def daml(losses: Any, rate: float, steps: int, differentiate: Differentiate = jax.value_and_grad) -> Loss:
    descend = partial(_descend, differentiate, rate)

    def both(*inputs: Any) -> jax.Array:
        return losses.rec(*inputs) + losses.style(*inputs)

    def task_loss(params: Any, support: Any, query: Any, *rest: Any) -> jax.Array:
        def early_step(point: Any, _: None) -> tuple[Any, jax.Array]:
            return descend(both, point, support, *rest)

        params, _ = _repeat(early_step, params, None, steps - 1, differentiate is jax.value_and_grad)
        old, _ = descend(losses.rec, params, support, *rest)
        new = optax.tree.add_scale(old, -rate, differentiate(losses.style)(params, support, *rest)[1])
        return losses.rec(old, query, *rest) + losses.style(new, query, *rest)

    return task_loss


def conv4(rate: float, steps: int, differentiate: Differentiate) -> Loss:
    from dam_jax.tools import bench_models

    def task_loss(params: Any, support: Any, query: Any, key: jax.Array) -> jax.Array:
        def step(point: Any, _: None) -> tuple[Any, jax.Array]:
            return _descend(differentiate, rate, bench_models.conv4_loss, point, support, key)

        adapted, _ = _repeat(step, params, None, steps, differentiate is jax.value_and_grad)
        return bench_models.conv4_loss(adapted, query, key)

    return task_loss


def stream(rate: float, steps: int, differentiate: Differentiate) -> Loss:
    from dam_jax.tools import bench_models

    def task_loss(params: Any, chunks: jax.Array, _: None, key: jax.Array) -> jax.Array:
        def step(blocks: Any, words: jax.Array) -> tuple[Any, jax.Array]:
            value, grads = differentiate(bench_models.stream_loss)(params | {"blocks": blocks}, words, key)
            return optax.tree.add_scale(blocks, -rate, grads["blocks"]), value

        return _repeat(step, params["blocks"], chunks, steps, differentiate is jax.value_and_grad)[1]

    return task_loss
