"""Losses that a rewrite does not understand keep the gradient that plain JAX gives them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from dam_jax import meta
from tests.meta.cases import TWO
from tests.meta.helpers import KEY, by_hand, clip_gradient, factored_leaves, normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")
PARAMS = {**TWO, "b": normal(5)}
SUPPORT, QUERY = normal(2, 3, 5, seed=1), normal(2, 3, 5, seed=2)


def error(losses, support=SUPPORT, query=QUERY, steps=1, **options):
    ours = (meta.maml if len(losses) == 1 else meta.daml)(*losses, 0.2, steps, method="factored", **options)
    gradients = (jax.jit(jax.value_and_grad(f))(PARAMS, support, query, KEY) for f in (ours, by_hand(losses, steps)))
    return worst_error(*gradients)


def on_own_batches(network):
    return [lambda p, x, key: (network(p, x[0]) ** 2).sum(), lambda p, x, key: jnp.sin(network(p, x[1])).sum()]


@jax.custom_jvp
def clips_within_its_rule(x):
    return x


clips_within_its_rule.defjvp(lambda xs, ts: (clip_gradient(xs[0]), ts[0]))


@pytest.mark.parametrize("rule", [clip_gradient, clips_within_its_rule])
def test_stacking_sums_no_cotangents_before_a_backward_rule(rule):
    network = jax.jit(lambda p, x: jnp.tanh(jnp.tanh(x @ p["w"] + rule(p["b"])) @ p["v"]))
    assert error(on_own_batches(network), steps=2) < 1e-9


def test_stacking_leaves_an_unknown_primitive_alone():
    def network(p, x):
        return lax.ragged_dot(jnp.tanh(x @ p["w"]), normal(2, 5, 5), jnp.array([1, 2], jnp.int32)) @ p["v"]

    assert error(on_own_batches(network)) < 1e-9


def test_stacking_draws_each_loss_its_own_bits():
    def network(p, batch):
        x, key = batch
        return (jnp.tanh(x @ p["w"]) * jax.random.bernoulli(key, 0.5, x.shape)) @ p["v"]

    support, query = ([(x, jax.random.key(i, impl="rbg")) for i, x in enumerate(xs)] for xs in (SUPPORT, QUERY))
    assert error(on_own_batches(network), support, query) < 1e-9


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_stacking_sends_no_zero_back_through_an_ignored_nan(wrap):
    @wrap
    def both(p, x, mask):
        hidden = jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]
        return ((hidden**2).sum(-1) * mask).sum() / mask.sum(), jnp.sin(hidden).mean()

    support, query = ([(xs[0], np.ones(3)), (xs[1], np.zeros(3))] for xs in (SUPPORT, QUERY))
    assert error([lambda p, b, key, i=i: both(p, *b[i])[i] for i in range(2)], support, query) < 1e-9


@pytest.mark.parametrize("scanned", [False, True])
def test_an_ignored_use_of_a_weight_may_see_nan(scanned):
    def loss(p, x, key):
        def layer(h, _):
            return jnp.tanh(h @ p["w"]), (h / 0) @ p["w"]

        hidden, _ = lax.scan(layer, x[0], length=2) if scanned else layer(x[0], None)
        return jnp.sin(hidden).sum()

    assert factored_leaves(meta.maml(loss, 0.2, method="factored"), PARAMS, SUPPORT, QUERY, KEY) == {"w"}
    assert error([loss], steps=2) < 1e-9


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (lambda x, w: x @ w.astype(jnp.float8_e4m3fn).astype(float), "is cast to float8_e4m3fn"),
        (lambda x, w: x @ w.astype("bfloat16").T.astype(float), "is rounded and then used in a higher precision"),
        (lambda x, w: x @ w.astype("float16"), "is rounded and then used in a higher precision"),
        (lambda x, w: jnp.dot(x, w, precision="F64_F64_F64"), "enters a matmul with the algorithm F64_F64_F64"),
        (
            lambda x, w: lax.scan(lambda h, _: (jnp.tanh(h), None), x @ w, w)[0],
            "is both sliced by a scan and used whole",
        ),
    ],
)
def test_factoring_leaves_these_weights_dense(product, reason):
    def loss(p, x, key):
        return ((jnp.tanh(product(x[0], p["w"])) @ p["v"]) ** 2).sum()

    methods = meta.explain(meta.maml(loss, 0.2, method="factored"), PARAMS, SUPPORT, QUERY, KEY)
    assert methods["['w']"] == ("dense", reason) and methods["['v']"][0] == "factored"
    assert error([loss]) < 1e-9


def test_an_index_out_of_range_has_plain_jaxs_derivative_in_every_mode():
    def loss(p, ids, key):
        return ((jnp.tanh(p["w"][ids] @ p["v"]) @ p["w"].T) ** 2).sum()

    def derivatives(task_loss):
        def value_and_grad(p):
            return jax.value_and_grad(task_loss)(p, np.array([1, 9, 3]), np.array([3, 9, 2]), KEY)

        return jax.jit(lambda p: jax.jvp(value_and_grad, (p,), (p,)))(PARAMS)

    assert worst_error(derivatives(meta.maml(loss, 0.2, method="factored")), derivatives(by_hand([loss], 1))) < 1e-9


def closing_over_its_mask(calls_itself):
    def loss(p, x, key):
        mask = jax.random.bernoulli(key, 0.5, (3, 5))

        @jax.custom_vjp
        def drop_gradient(h):
            return h

        drop_gradient.defvjp(lambda h: (drop_gradient(h) if calls_itself else h, None), lambda _, g: (g * mask,))
        return (drop_gradient(jnp.tanh(x[0] @ p["w"])) ** 2).sum()

    return loss


@pytest.mark.falls_back
@pytest.mark.parametrize(("steps", "calls_itself"), [(1, False), (5, False), (5, True)])
def test_a_rule_may_close_over_a_value_of_the_loss(steps, calls_itself):
    loss = closing_over_its_mask(calls_itself)
    task_loss = meta.maml(loss, 0.2, steps)
    assert "closes over a value" in meta.explain(task_loss, PARAMS, SUPPORT, QUERY, KEY)["['w']"][1]
    assert error([loss], steps=steps) < 1e-9
    mean = jax.jit(meta.value_and_grad(task_loss))(PARAMS, SUPPORT[None], QUERY[None], KEY)
    expected = jax.value_and_grad(by_hand([loss], steps))(PARAMS, SUPPORT, QUERY, jax.random.fold_in(KEY, 0))
    assert worst_error(mean, expected) < 1e-9


@pytest.mark.falls_back
def test_python_may_branch_on_a_value_or_index_with_the_step():
    def loss(w, target, key):
        return (w - target) ** 2 if w < 1 else 2 * (w - target) ** 2

    rates = [0.1] * 6
    actual = jax.value_and_grad(meta.maml(loss, lambda step: rates[step], 6))(0.0, 2.0, 3.0, KEY)
    assert worst_error(actual, jax.value_and_grad(by_hand([loss], 6, 0.1))(0.0, 2.0, 3.0, KEY)) < 1e-12


def opaque(function, x):
    return function(lax.nextafter(x, x))  # which, like an external kernel, has no derivative


@jax.custom_vjp
def foreign_sine(x):
    return opaque(jnp.sin, x)


foreign_sine.defvjp(lambda x: (foreign_sine(x), x), lambda x, g: (g * opaque(jnp.cos, x),))


@pytest.mark.parametrize("steps", [1, 5])
def test_first_order_needs_no_second_derivative(steps):
    def loss(p, x, key, gain):
        return (foreign_sine(gain * x[0] @ p["w"] + p["b"]) ** 2).sum()

    point = PARAMS
    for _ in range(steps):
        point = jax.tree.map(lambda leaf, grad: leaf - 0.1 * grad, point, jax.grad(loss)(point, SUPPORT, KEY, 1.5))
    task_loss = meta.maml(loss, 0.1, steps, method="first_order")
    actual = jax.jit(jax.grad(task_loss, (0, 4)))(PARAMS, SUPPORT, QUERY, KEY, 1.5)
    assert worst_error(actual, jax.grad(loss, (0, 3))(point, QUERY, KEY, 1.5)) < 1e-9


def table_loss(p, ids, key):
    return jnp.sin(p["w"][ids] @ p["b"]).sum()  # most rows of w, and all of v, get no gradient


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda root, rate, beta: optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, b2=beta, eps_root=root)),
        lambda root, rate, beta: optax.inject_hyperparams(optax.adamw)(rate, beta, beta, eps_root=root),
        lambda root, rate, beta: optax.apply_if_finite(optax.adam(rate, beta, eps_root=root), 1),
    ],
    ids=["clipped", "injected", "in_a_cond"],
)
def test_adam_has_finite_gradients_in_everything(optimizer):
    def gradient(root):
        def value(params, rate, beta):
            task_loss = meta.maml(table_loss, steps=2, inner_optimizer=optimizer(root, rate, beta))
            return task_loss(params, np.array([0, 1]), np.array([1, 2]), KEY)

        return jax.jit(jax.grad(value, (0, 1, 2)))(PARAMS, 0.05, 0.9)

    assert worst_error(gradient(0.0), gradient(1e-60)) < 1e-7


@pytest.mark.parametrize("method", ["autodiff", "factored"])
@pytest.mark.parametrize("way", ["own", "optax"])
def test_clipping_a_gradient_of_zero_is_finite(way, method):
    def loss(w, x, key):
        return ((x @ w) ** 2).sum()

    own = {"inner_lr": 0.1, "clip_norm": 1.0}
    options = own if way == "own" else {"inner_optimizer": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))}
    objectives = [
        meta.maml(loss, query_loss=lambda w, x, key: jnp.sin(x @ w).sum(), **each)
        for each in (options | {"method": method}, {"inner_lr": 0.1})
    ]
    assert worst_error(*(jax.grad(f)(np.zeros((5, 5)), SUPPORT[0], QUERY[0], KEY) for f in objectives)) < 1e-12
