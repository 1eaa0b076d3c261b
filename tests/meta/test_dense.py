"""Forward-over-reverse HVPs, where they give the same gradient; and losses that plain JAX cannot reverse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from dam_jax import meta
from dam_kernels.jaxprs import symmetry, tracing
from tests.meta.cases import halved_slope
from tests.meta.helpers import (
    KEY,
    by_hand,
    clip_gradient,
    finite_difference_error,
    mlp,
    mlp_params,
    normal,
    worst_error,
)

pytestmark = pytest.mark.usefixtures("float64")
TASK = normal(4, 5, seed=1), normal(3, 5, seed=2), KEY


def forward_hvp(task_loss, *arguments):
    tangent = tracing.trace(lambda p: jax.jvp(lambda p: task_loss(p, *arguments[1:]), (p,), (p,)), arguments[0])
    return any(eqn.primitive.name == "tangent_with_own_transpose" for eqn in tracing.walk(tangent.body.jaxpr))


@jax.custom_jvp
def surrogate(x):
    return jnp.tanh(x)


surrogate.defjvp(lambda xs, ts: (jnp.tanh(xs[0]), 0.3 * ts[0]))  # its value has another derivative than it states


@jax.custom_jvp
def mixing(x):
    return x


mixing.defjvp(lambda xs, ts: (mixing(xs[0]), ts[0] * xs[0][::-1]))

ACTIVATIONS = {
    "relu and softplus": (lambda h: jax.nn.relu(h) * jax.nn.softplus(h), True),
    "softmax": (jax.nn.log_softmax, True),
    "straight through": (lambda h: h + lax.stop_gradient(jnp.round(h) - h), True),
    "times its own constant": (lambda h: h * lax.stop_gradient(h[::-1]), True),
    "a rule that calls itself": (halved_slope, True),
    "a rule that does not": (surrogate, False),
    "a rule across elements": (mixing, False),
    "a backward rule": (lambda h: clip_gradient(5 * h), False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_forward_mode_is_taken_only_where_it_gives_the_references_gradient(name):
    activation, is_symmetric = ACTIVATIONS[name]

    def loss(params, x, key):
        layer = jax.checkpoint(lambda h: activation(h @ params["w"] + params["b"]))
        return jnp.sin(layer(x) @ params["v"]).sum()

    task_loss = meta.maml(loss, 0.2, 2, mask={"w": False, "b": True, "v": False})
    assert forward_hvp(task_loss, mlp_params(), *TASK) == is_symmetric
    expected = meta.maml(loss, 0.2, 2, mask={"w": False, "b": True, "v": False}, method="autodiff")
    assert worst_error(*(jax.jit(jax.grad(f, (0, 1)))(mlp_params(), *TASK) for f in (task_loss, expected))) < 1e-9


def test_a_side_effect_or_an_unknown_operation_is_not_proven_symmetric():
    def obstacle(function):
        return symmetry.obstacle(tracing.trace(function, np.eye(2)).body.jaxpr)

    assert obstacle(lambda x: jax.debug.print("{}", x)) == "a side effect"
    assert obstacle(jnp.linalg.cholesky) == "cholesky"


@pytest.mark.parametrize(
    "optimizer", [optax.adamw(0.05, eps_root=1e-4), optax.contrib.muon(0.05, adam_eps_root=1e-4)], ids=["adamw", "muon"]
)
def test_over_tasks_with_an_optimiser_a_state_and_every_output(optimizer):
    def loss(params, total, x, key, gain):
        value = mlp(params, gain * x / (1 + total[0] + jnp.sqrt(total[1])), key)
        return value, ((total[0] + value, lax.stop_gradient(total[1] + value)), (value**2, x.argmax()))

    def gradient(**options):
        learner = meta.learner(loss, inner_optimizer=optimizer, has_state=True, has_aux=True, **options)

        def task_loss(params, support, query, key, gain):
            fit, info = learner.run(learner.init(params, (jnp.zeros(()),) * 2), support, key, gain)
            return learner.evaluate(fit, query, key, gain)[0] + info.inner_losses.sum() + info.inner_aux[0].sum()

        task = mlp_params(), normal(2, 2, 4, 5), normal(2, 3, 5), KEY, 1.1
        assert forward_hvp(task_loss, task[0], task[1][0], task[2][0], *task[3:]) == ("memory_budget" in options)
        return jax.jit(meta.value_and_grad(task_loss, (0, 1, 4)))(*task)

    assert worst_error(gradient(memory_budget=3000), gradient(method="autodiff")) < 1e-9


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        lambda f: jax.grad(lambda b: jax.grad(f)(b) @ b),
        lambda f: jax.grad(lambda b: jax.jvp(f, (b,), (b,))[1]),
    ],
    ids=["forward", "third order", "reverse over forward"],
)
def test_other_derivatives_pass_through(transform):
    loss = jax.checkpoint(lambda b, x, key: mlp(mlp_params() | {"b": b}, x, key))
    actual, expected = (
        jax.jit(transform(lambda b, f=f: f(b, *TASK)))(normal(6)) for f in (meta.maml(loss, 0.2), by_hand([loss], 1))
    )
    assert worst_error(actual, expected) < 1e-9


@pytest.mark.parametrize("activation", [jax.nn.gelu, clip_gradient], ids=["forward", "reverse"])
def test_a_checkpoint_keeps_its_effect_under_the_second_derivative(activation):
    def temporary_bytes(depth):
        def loss(layers, x, key):
            block = jax.checkpoint(lambda h, own: (h + jnp.tanh(activation(h @ own[0])) @ own[1], None))
            return (lax.scan(block, x, layers)[0] ** 2).mean()

        layers, x = (np.ones((depth, 4, 64)), np.ones((depth, 64, 4))), np.ones((2048, 4))
        step = jax.jit(jax.grad(meta.maml(loss, 0.1))).lower(layers, x, x, KEY).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(24) - temporary_bytes(8) < 16 * 2048 * 64 * 8  # less than one hidden array for each layer


def settle(update, start):
    def condition(state):
        return (jnp.abs(state[1] - state[0]).max() > 1e-14) & (state[2] < 900)

    return lax.while_loop(
        condition, lambda state: (state[1], update(state[1]), state[2] + 1), (start, update(start), 0)
    )[1]


def equilibrium(solve, damping, skew):
    def layer(w, x, z):
        return damping * z + (1 - damping) * jnp.tanh(z @ w + x)

    def forward(w, x):
        z = solve(lambda z: layer(w, x, z), jnp.zeros_like(x))
        return z, (w, x, z)

    def backward(kept, cotangent):
        pullback = jax.vjp(layer, *kept)[1]
        of_w, of_x, _ = pullback(solve(lambda u: cotangent + pullback(u)[2], cotangent))
        return of_w + skew * of_w[::-1], of_x

    function = jax.custom_vjp(lambda w, x: forward(w, x)[0])
    function.defvjp(forward, backward)
    return lambda w, x, key: ((jax.vmap(function, (None, 0))(w, x) - 0.5) ** 2).mean()


@pytest.mark.parametrize(
    ("damping", "skew"), [(0.0, 0.5), (0.9, 0.0)], ids=["a rule that is not a slope", "hundreds of iterations"]
)
def test_a_while_loop_in_a_backward_rule(damping, skew):
    counted = equilibrium(lambda update, start: lax.fori_loop(0, 900, lambda _, z: update(z), start), damping, skew)
    task = 0.2 * normal(3, 3), normal(2, 4, 3), normal(2, 4, 3, seed=1), KEY
    actual = jax.jit(meta.value_and_grad(meta.maml(equilibrium(settle, damping, skew), 0.2)))(*task)
    assert worst_error(actual, jax.jit(meta.value_and_grad(by_hand([counted], 1)))(*task)) < 1e-8


@pytest.mark.slow
def test_an_optimiser_with_a_line_search():
    task_loss = meta.maml(lambda w, x, key: ((jnp.tanh(x @ w) - 0.5) ** 2).mean(), inner_optimizer=optax.lbfgs())
    step = jax.jit(lambda w: jax.value_and_grad(task_loss)(w, *TASK))
    assert finite_difference_error(step, normal(5), step(normal(5))[1]) < 1e-6


def test_a_ref_that_the_loss_makes_and_writes_in_its_scan():
    def with_ref(w, x, key):
        depth = jax.new_ref(jnp.zeros(()))

        def layer(h, _):
            depth[...] += 1
            return jnp.tanh(h @ w) / depth[...], None

        return (lax.scan(layer, x, length=2)[0] ** 2).mean()

    def plain(w, x, key):
        return ((jnp.tanh(jnp.tanh(x @ w) @ w) / 2) ** 2).mean()

    actual, expected = (
        jax.jit(jax.grad(f))(normal(5, 5), *TASK) for f in (meta.maml(with_ref, 0.2, 5), by_hand([plain], 5))
    )
    assert worst_error(actual, expected) < 1e-9


@pytest.mark.parametrize("method", ["auto", "first_order"])
def test_a_ref_from_outside_is_written_once_for_each_step_and_task(method):
    calls = jax.new_ref(jnp.zeros(()))

    def loss(w, x, key):
        calls[...] += 1
        return (jnp.tanh(x @ w) ** 2).mean() * (1 + 0.1 * calls[...])

    support, query = normal(2, 4, 5), normal(2, 3, 5)
    step = meta.value_and_grad(meta.maml(loss, 0.2, 5, method=method, memory_budget=0))
    value, grads = jax.jit(step)(normal(5, 5), support, query, KEY)
    assert calls[...] == 12
    calls[...] = 0.0
    expected = jax.jit(
        jax.value_and_grad(lambda w: sum(by_hand([loss], 5)(w, *task, KEY) for task in zip(support, query)) / 2)
    )(normal(5, 5))
    assert worst_error(value, expected[0]) < 1e-9 and (worst_error(grads, expected[1]) < 1e-9) == (method == "auto")


@pytest.mark.four_devices
def test_forward_mode_on_a_mesh():
    def loss(w, x, key):
        return jax.checkpoint(lambda w: (jnp.tanh(jnp.tanh(x @ w["in"]) @ w["out"]) ** 2).mean())(w)

    params, x = {"in": normal(5, 3), "out": normal(3)}, normal(4, 6, 5)
    mesh, options = jax.make_mesh((4,), ("tasks",)), {"inner_optimizer": optax.sgd(0.2), "steps": 2}
    actual = jax.jit(meta.value_and_grad(meta.maml(loss, **options), mesh=mesh))(params, x, x, KEY)
    assert worst_error(actual, jax.jit(meta.value_and_grad(by_hand([loss], 2)))(params, x, x, KEY)) < 1e-9

    rows = jax.P("rows")
    averaged = meta.maml(lambda *task: lax.pmean(loss(*task), "rows"), **options)
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(averaged, mesh=mesh, in_specs=(jax.P(), rows, rows, jax.P()), out_specs=jax.P())
    assert worst_error(*(jax.jit(jax.grad(f))(params, x, x, KEY) for f in (split, by_hand([loss], 2)))) < 1e-9
