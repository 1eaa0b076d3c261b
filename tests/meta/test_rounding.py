"""In 32 and 16 bits the fast paths are as near to the float64 truth as the reference is, and keep the user's types."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dam_jax import meta
from tests.meta.helpers import KEY, by_hand, normal, worst_error


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def centred(h):
    return (h - h.mean(0)) * jax.lax.rsqrt(h.var(0) + 1e-5)


LOSSES = {
    "inputs": lambda p, x, key: ((jnp.tanh(centred((1000 + x) @ p["w"])) @ p["v"] - 1) ** 2).mean(),
    "differences": lambda p, x, key: jnp.cos(((1000 + x) @ p["w"])[:, None] - (1000 + x) @ p["w"]).mean(),
    "targets": lambda p, x, key: ((centred(x @ p["w"]) @ p["v"] - 1000) ** 2).mean(),
    "one large row": lambda p, x, key: jnp.tanh(x.at[0].mul(1e6) @ p["w"] @ p["v"]).mean(),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", LOSSES)
def test_factors_of_badly_scaled_rows(name):
    single = cast(
        ({"w": normal(32, 32) / 4, "v": normal(32, 32, seed=1) / 4}, normal(8, 32), normal(8, 32, seed=1)), "float32"
    )

    def gradient(method, dtype):
        return jax.jit(jax.grad(meta.maml(LOSSES[name], 0.1, 2, clip_norm=1.0, method=method)))(
            *cast(single, dtype), KEY
        )

    truth = gradient("autodiff", "float64")
    assert (
        worst_error(gradient("factored", "float32"), truth)
        < 20 * worst_error(gradient("autodiff", "float32"), truth) + 1e-5
    )


def line(w, x, key):
    return ((x @ w.astype(x.dtype) - 1) ** 2).mean()


@pytest.mark.parametrize("max_microbatch", [1, None])
def test_a_bfloat16_gradient_is_summed_over_tasks_in_float32(max_microbatch):
    w, x = jnp.zeros(4, jnp.bfloat16), 0.5 + normal(1024, 5, 4).astype("float32") / 2
    step = jax.jit(meta.value_and_grad(meta.maml(line, 0.1), tasks_per_pass=max_microbatch))
    (_, narrow), (_, wide) = step(w, x, x, KEY), step(w.astype("float32"), x, x, KEY)
    assert narrow.dtype == jnp.bfloat16 and worst_error(narrow.astype("float32"), wide) < 0.02


def test_the_gradient_of_a_frozen_bfloat16_leaf_is_summed_over_steps_in_float32():
    learner = meta.learner(
        lambda p, x, key: line(p["w"] + p["frozen"].astype("float32"), x, key), 1e-5, mask={"w": True, "frozen": False}
    )

    @jax.jit
    @jax.grad
    def gradient(frozen):
        return learner.run(learner.init({"w": jnp.zeros(4), "frozen": frozen}), jnp.ones((5, 4)), KEY, steps=2000)[1][
            0
        ].mean()

    assert worst_error(gradient(jnp.zeros(4, jnp.bfloat16)).astype("float32"), gradient(jnp.zeros(4))) < 0.02


@pytest.mark.parametrize("limit", [100_000, 10**30, np.int32(50_000), np.float16(1000), np.inf])
def test_a_clip_norm_whose_square_would_overflow(limit):
    task = normal(4), normal(5, 4), normal(3, 4), KEY
    assert (
        worst_error(*(jax.jit(jax.grad(f))(*task) for f in (meta.maml(line, 0.2, clip_norm=limit), by_hand([line], 1))))
        < 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        lambda rate: {"inner_lr": rate, "momentum": rate, "clip_norm": 1.0},
        lambda rate: {"inner_optimizer": optax.adam(rate)},
    ],
)
@pytest.mark.parametrize("steps", [1, 9])
def test_a_python_float_does_not_upcast_a_bfloat16_model(options, steps):
    def loss(params, x, key):
        return (jnp.tanh(params["scale"] * (x @ params["w"])) ** 2).mean()

    def value(rate):
        learner, x = meta.learner(loss, **options(rate)), jnp.ones((5, 4), jnp.bfloat16)
        fit, info = learner.run(learner.init({"w": x.T, "scale": 0.5}), x, KEY, steps=steps)
        return learner.evaluate(fit, x, KEY), info.inner_losses

    assert {found.dtype for found in jax.eval_shape(value, 0.1)} == {jnp.dtype("bfloat16")}


def normalised(h):
    h = h - h.mean(-1, keepdims=True)
    return h * jax.lax.rsqrt((h**2).mean(-1, keepdims=True) + 1e-5)


# Each maps (the layer, small rows, an offset for each row) to features in which the offsets cancel.
CANCELLATIONS = {
    "between two uses": lambda layer, x, large: layer(large + x) - layer(large + x[::-1]),
    "over time": lambda layer, x, large: normalised(jnp.diff(layer(large[0] + x), axis=0)),
    "channels first": lambda layer, x, large: normalised(layer(large[0] + x).T).T,
    "in two clusters": lambda layer, x, large: centred(layer(large[:2] + x.reshape(4, 2, -1))).reshape(x.shape),
    "of opposite signs": lambda layer, x, large: layer(large[0] + x) + layer(x[::-1] - large[0]),
    "behind a norm": lambda layer, x, large: 1e3 * jnp.diff(layer(normalised(large[0] + x)), axis=0),
}


@settings(max_examples=10)
@given(st.sampled_from(list(CANCELLATIONS)), st.sampled_from([1, 2, 9]), st.booleans(), st.integers(0, 99))
def test_large_parts_may_cancel_anywhere(name, steps, two_losses, seed):
    def loss(p, batch, key):
        return ((jnp.tanh(CANCELLATIONS[name](lambda x: x @ p["w"], *batch)) @ p["v"] - 1) ** 2).mean()

    def gradient(method, dtype):
        losses = (loss, lambda *arguments: loss(*arguments) / 2)[: 1 + two_losses]
        task_loss = (meta.daml if two_losses else meta.maml)(*losses, 0.02, steps, method=method)
        return jax.jit(meta.value_and_grad(task_loss))(*cast(single, dtype), KEY)[1]

    batches = [(normal(2, 8, 32, seed=seed + i), 1000 * normal(2, 8, 32, seed=seed + i + 2)) for i in range(2)]
    single = cast(({"w": normal(32, 32) / 4, "v": normal(32) / 4}, *batches), "float32")
    with jax.enable_x64():
        truth = gradient("autodiff", "float64")
    ours, plain = (worst_error(gradient(method, "float32"), truth) for method in ("factored", "autodiff"))
    assert ours < 10 * plain


def test_a_maximum_of_one_factored_row():
    def loss(w, x, key):
        return ((x @ w).max(-1) ** 2).mean()

    task = cast((normal(64, 64) / 8, normal(16, 1, 64), normal(16, 1, 64, seed=1)), "float32")
    ours, plain = (jax.jit(meta.value_and_grad(f))(*task, KEY) for f in (meta.maml(loss, 0.2, 2), by_hand([loss], 2)))
    assert worst_error(ours, plain) < 1e-4
