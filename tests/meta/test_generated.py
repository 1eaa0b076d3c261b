"""Generated losses, alone and in pairs, against a loop with nothing of `meta` in it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from dam_jax import meta
from tests.meta.helpers import KEY, by_hand, clip_gradient, factored_leaves, normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")
PARAMS = {"a": normal(4, 4), "b": normal(4, 4, seed=1), "bias": normal(4)}

# Each maps (h, w) to a new h; h is [tokens, 4] and w is [4, 4].
FACTORABLE = [
    lambda h, w: h @ w,
    lambda h, w: (w @ h.T).T,
    lambda h, w: jnp.einsum("tab,abc->tc", h.reshape(-1, 2, 2), w.reshape(2, 2, 4)),
    lambda h, w: jnp.einsum("tab,cba->tc", h.reshape(-1, 2, 2), w.reshape(4, 2, 2)),
    lambda h, w: jnp.einsum("tc,cab->tba", h, w.reshape(4, 2, 2)).reshape(h.shape),
    lambda h, w: h * w[np.arange(len(h)) // 2],
    lambda h, w: h + w.T[np.arange(len(h)) % 4],
    lambda h, w: h + w[2 * np.arange(len(h))],  # partly out of range
]
AWKWARD = [
    lambda h, w: h * w.sum(0),
    lambda h, w: h @ w[::-1],
    lambda h, w: h @ w.reshape(2, 2, 2, 2).transpose(0, 2, 1, 3).reshape(4, 4),
    lambda h, w: h @ w.reshape(2, 8).T.reshape(4, 4),
    lambda h, w: lax.scan(lambda c, _: (jnp.sin(c), None), h @ w, w)[0],
    lambda h, w: h @ w.astype("float32").astype(h.dtype),
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda h, w: lax.scan(lambda c, _: (jnp.tanh(f(c, w)), None), h, length=2)[0],
]


def layer_lists(choices, most):
    layer = st.tuples(st.sampled_from(choices), st.sampled_from(WRAPPERS), st.sampled_from("ab"))
    return st.lists(layer, min_size=2, max_size=most)


@settings(max_examples=16)
@given(layer_lists(FACTORABLE + AWKWARD, 4), st.integers(1, 2), st.booleans())
def test_one_loss_in_reverse_and_forward_mode(layers, steps, forward):
    def loss(params, h, key):
        for layer, wrap, leaf in layers:
            h = jnp.tanh(wrap(layer)(h, params[leaf]))
        return jnp.sin(h + 0.3).sum()

    def derivative(task_loss):
        def value(params):
            return task_loss(params, *task)

        return jax.jit(lambda p: jax.jvp(value, (p,), (p,)) if forward else jax.value_and_grad(value)(p))(PARAMS)

    task, fast = (normal(4, 4, seed=2), normal(3, 4), KEY), meta.maml(loss, 0.2, steps, method="factored")
    plainly_used = {leaf for _, _, leaf in layers} - {leaf for layer, _, leaf in layers if layer in AWKWARD}
    assert factored_leaves(fast, PARAMS, *task) >= plainly_used
    assert worst_error(derivative(fast), derivative(by_hand([loss], steps))) < 1e-9


@jax.custom_jvp
def steepened(x):
    return x


steepened.defjvp(lambda xs, ts: (steepened(xs[0]), (1 + xs[0] ** 2) * ts[0]))

# Each maps (h, bias, key) to a new h.
BETWEEN = [
    lambda h, bias, key: h + bias,
    lambda h, bias, key: h + clip_gradient(bias),
    lambda h, bias, key: clip_gradient(3 * h),
    lambda h, bias, key: h * steepened(bias),
    lambda h, bias, key: h * jax.random.bernoulli(key, 0.7, h.shape),
]


@settings(max_examples=16)
@given(
    layer_lists(FACTORABLE, 2),
    st.sampled_from(BETWEEN),
    st.sampled_from(["threefry2x32", "rbg", "unsafe_rbg"]),
    st.sampled_from([1.0, 0.0, np.nan, np.inf]),
    st.integers(1, 2),
    st.booleans(),
)
@pytest.mark.slow
def test_pairs_of_losses_with_rules_keys_and_values_that_one_ignores(layers, between, impl, ignored, steps, jitted):
    def network(params, h, divisor, key):
        for layer, wrap, leaf in layers:
            h = between(jnp.tanh(wrap(layer)(h, params[leaf])), params["bias"], key)
        return jnp.sin((h / divisor) @ params["a"]).sum(), jnp.cos(h).sum()

    shared = jax.jit(network) if jitted else network
    losses = [lambda p, batch, key, i=i: shared(p, *batch[i])[i] for i in range(2)]
    support, query = (
        [
            (normal(3, 4, seed=seed + i), divisor, jax.random.key(i, impl=impl))
            for i, divisor in enumerate([2.0, ignored])
        ]
        for seed in (2, 4)
    )
    actual, expected = (
        jax.jit(jax.value_and_grad(task_loss))(PARAMS, support, query, KEY)
        for task_loss in (meta.daml(*losses, 0.2, steps, method="factored"), by_hand(losses, steps))
    )
    assert worst_error(actual, expected) < 1e-9


ACTIVATIONS = [
    jnp.tanh,
    jax.nn.softplus,
    lambda h: jax.nn.softmax(h) + h,
    lambda h: h * lax.stop_gradient(jnp.cos(h)),
    lambda h: (h - h.mean(0)) / jnp.sqrt(h.var(0) + 0.1),
    steepened,
]
OPTIONS = [
    {"inner_lr": 0.1, "method": "factored"},
    {"inner_lr": 0.1, "momentum": 0.5, "clip_norm": 0.3, "method": "factored"},
    {"inner_lr": lambda step: 0.1 / (1 + step), "weight_decay": 0.1},
    {"inner_optimizer": optax.adamw(0.05, eps_root=1e-3)},
]
MASKS = [True, {"a": False, "b": True, "bias": True}, {"a": np.arange(4)[:, None] > 1, "b": False, "bias": False}]
TRANSFORMATIONS = [
    lambda f: jax.grad(f, (0, 1)),
    lambda f: lambda p, *task: jax.jvp(lambda p: f(p, *task), (p,), (p,)),
    lambda f: lambda p, s, q, key: meta.value_and_grad(f)(p, jnp.stack([s, s[..., ::-1]]), jnp.stack([q, q]), key),
]


@settings(max_examples=14)
@given(
    layer_lists(FACTORABLE[:5] + AWKWARD[:2], 3),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from([(1.0, 0.0), (1e-3, 0.0), (1.0, 300.0), (np.array([1e3, 1, 1e-3, 1]), 0.0)]),
    st.sampled_from(OPTIONS),
    st.sampled_from(MASKS),
    st.sampled_from([None, 0]),
    st.sampled_from([2, 1, 4]),
    st.sampled_from(TRANSFORMATIONS),
)
@pytest.mark.slow
def test_any_options_and_transformation_on_badly_scaled_data(
    layers, activation, scaling, options, mask, budget, steps, transform
):
    def loss(params, h, key):
        for layer, wrap, leaf in layers:
            h = jnp.tanh(activation(wrap(layer)(h, params[leaf]) + params["bias"]))
        return jnp.sin(h + 0.3).mean()

    def result(dtype, **changes):
        task_loss = meta.maml(loss, steps=steps, mask=mask, per_step=True, memory_budget=budget, **options | changes)
        task = PARAMS, normal(steps, 4, 4) * scaling[0] + scaling[1], normal(3, 4) * scaling[0] + scaling[1]
        arrays = jax.tree.map(lambda leaf: leaf.astype("float32").astype(dtype), task)
        return jax.jit(transform(task_loss))(*arrays, KEY)

    truth = result("float64", method="autodiff")
    assert worst_error(result("float64"), truth) < 1e-8
    # One rounding is as likely as another, so the reference's own error is only a rough measure of what is due.
    assert worst_error(result("float32"), truth) < 20 * worst_error(result("float32", method="autodiff"), truth) + 1e-4
