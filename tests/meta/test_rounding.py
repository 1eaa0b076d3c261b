"""In 32 and 16 bits the fast paths are as near to the float64 truth as the definition is, and keep the user's types."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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


@pytest.mark.parametrize("per_pass", [1, None])
def test_a_bfloat16_gradient_is_summed_over_tasks_in_float32(per_pass):
    w, x = jnp.zeros(4, jnp.bfloat16), 0.5 + normal(1024, 5, 4).astype("float32") / 2
    step = jax.jit(meta.value_and_grad(meta.maml(line, 0.1), tasks_per_pass=per_pass))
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
def test_a_python_float_does_not_widen_a_bfloat16_model(options, steps):
    def loss(params, x, key):
        return (jnp.tanh(params["scale"] * (x @ params["w"])) ** 2).mean()

    def value(rate):
        learner, x = meta.learner(loss, **options(rate)), jnp.ones((5, 4), jnp.bfloat16)
        fit, info = learner.run(learner.init({"w": x.T, "scale": 0.5}), x, KEY, steps=steps)
        return learner.evaluate(fit, x, KEY), info.inner_losses

    assert {found.dtype for found in jax.eval_shape(value, 0.1)} == {jnp.dtype("bfloat16")}
