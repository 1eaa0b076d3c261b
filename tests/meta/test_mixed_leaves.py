"""Frozen layers, masks over stacked layers and merged adapters: the reference's gradient, at hand-written cost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from dam_jax import meta
from dam_kernels.jaxprs import footprint, tracing
from tests.meta.helpers import KEY, by_hand, clip_gradient, factored_leaves, normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")
WIDTH = 16
PARAMS = {"stack": normal(6, WIDTH, WIDTH) / 2, "gain": 1 + normal(6, WIDTH), "head": normal(WIDTH)}
TASK = normal(4, WIDTH, seed=1), normal(3, WIDTH, seed=2), KEY


def flop(task_loss, *arguments):
    return footprint.flop(tracing.without_dead_code(jax.grad(task_loss), *arguments).body.jaxpr)


def layer(h, own):
    h = jnp.tanh(h @ own[0]) * own[1]
    return h, h.mean()


def scanned(params, x, key, **options):
    h, means = lax.scan(layer, x, (params["stack"], params["gain"]), **options)
    return jnp.sin(h @ params["head"]).sum() + means @ np.arange(6.0)


def looped(params, x, key):
    for i in range(6):
        x, _ = layer(x, (params["stack"][i], params["gain"][i]))
    return jnp.sin(x @ params["head"]).sum()


@pytest.mark.parametrize(
    ("loss", "rows"),
    [
        (scanned, [0, 0, 0, 0, 1, 1]),
        (jax.jit(lambda *a: scanned(*a, reverse=True)), [0, 1, 0, 0, 1, 1]),
        (looped, [0, 0, 1, 1, 0, 0]),
    ],
)
def test_a_mask_that_picks_layers_is_a_learning_rate_of_zero_on_the_others(loss, rows):
    rows, rates = np.array(rows, bool), np.linspace(0.1, 0.2, 6)[:, None]
    masked = meta.maml(
        loss, {"stack": 0.1, "gain": rates, "head": 0.1}, 2, mask={"stack": rows, "gain": ~rows, "head": False}
    )
    zeroed = {"stack": 0.1 * rows[:, None, None], "gain": rates * ~rows[:, None], "head": 0.0}
    actual, expected = (
        jax.jit(jax.value_and_grad(f))(PARAMS, *TASK) for f in (masked, meta.maml(loss, zeroed, 2, method="autodiff"))
    )
    assert worst_error(actual, expected) < 1e-9


def test_picked_layers_can_be_factored_and_come_back_in_their_places():
    mask = {"stack": np.arange(6) >= 4, "gain": False, "head": False}
    assert factored_leaves(meta.maml(scanned, 0.1, mask=mask, method="factored"), PARAMS, *TASK) == {"stack"}
    for options in ({"inner_lr": 0.1, "method": "factored"}, {"inner_optimizer": optax.sgd(0.1)}):
        adapted = jax.jit(lambda p, own=options: meta.adapt(scanned, p, TASK[0], KEY, mask=mask, **own))(PARAMS)
        expected = (
            PARAMS["stack"] - 0.1 * mask["stack"][:, None, None] * jax.grad(scanned)(PARAMS, TASK[0], KEY)["stack"]
        )
        assert worst_error(adapted, PARAMS | {"stack": expected}) < 1e-12


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_the_layers_before_the_stepped_ones_run_once_with_one_derivative(per_step, wrap):
    def cost(depth):
        params = {"stack": np.ones((depth, WIDTH, WIDTH)), "last": np.ones((WIDTH, WIDTH))}
        loss = wrap(
            lambda p, x, key: jnp.tanh(
                lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p["stack"])[0] @ p["last"]
            ).sum()
        )
        task_loss = meta.maml(
            loss,
            steps=7,
            inner_optimizer=optax.adam(0.1),
            mask={"stack": False, "last": True},
            per_step=per_step,
            memory_budget=2**22,
        )
        return flop(task_loss, params, np.ones((7, 4, WIDTH) if per_step else (4, WIDTH)), np.ones((4, WIDTH)), KEY)

    one_pass = 2 * 4 * WIDTH * WIDTH
    assert cost(3) - cost(2) == 3 * one_pass * (8 if per_step else 2)


@pytest.mark.parametrize(
    "between",
    [lambda h, key: clip_gradient(9 * h), lambda h, key: h * jax.random.bernoulli(key, 0.7, h.shape)],
    ids=["rule", "dropout"],
)
@pytest.mark.parametrize("per_step", [False, True])
def test_work_that_is_done_ahead_keeps_each_steps_rule_and_key(between, per_step):
    def loss(params, x, key):
        return jnp.sin(
            jnp.tanh(between(x @ between(params["stack"][0], key), key) @ params["stack"][1]) @ params["head"]
        ).sum()

    options = {"mask": {"stack": False, "gain": False, "head": True}, "per_step": per_step}
    task = PARAMS, normal(3, 4, WIDTH) if per_step else TASK[0], *TASK[1:]
    actual, expected = (
        jax.jit(jax.grad(meta.maml(loss, 0.3, 3, method=method, **options), (0, 1)))(*task)
        for method in ("auto", "autodiff")
    )
    assert worst_error(actual, expected) < 1e-9


FROZEN = normal(3, WIDTH, WIDTH, seed=3) / 2
ADAPTERS = {"a": normal(3, WIDTH, 2), "b": normal(3, 2, WIDTH)}


def over_layers(x, weights, times):
    return jnp.sin(lax.scan(jax.checkpoint(lambda h, own: (jnp.tanh(times(h, own)), None)), x, weights)[0]).sum()


MERGED = {
    "before the scan": lambda p, x, w: over_layers(x, w + 0.5 * (p["a"] @ p["b"]), jnp.matmul),
    "within it": lambda p, x, w: over_layers(x, (w, p), lambda h, own: h @ (own[0] - own[1]["a"] @ own[1]["b"] / 3)),
    "transposed": lambda p, x, w: over_layers(
        x, jnp.einsum("lro,lir->loi", p["b"], p["a"]) + w, lambda h, own: h @ own.T
    ),
    "on the left": lambda p, x, w: over_layers(
        x.T, (p["a"] @ p["b"]).mT - w, lambda h, own: jax.jit(jnp.matmul)(own, h)
    ),
    "in heads": lambda p, x, w: over_layers(
        x,
        (w + p["a"] @ p["b"]).reshape(3, WIDTH, 4, 4),
        lambda h, own: jnp.einsum("td,dhk->tkh", h, own).reshape(h.shape),
    ),
}


@pytest.mark.parametrize("name", MERGED)
def test_a_merged_adapter_is_never_formed(name):
    def loss(params, x, key):
        return MERGED[name](params, x, FROZEN)

    task_loss = meta.maml(loss, 0.2)
    program = tracing.without_dead_code(jax.grad(task_loss), ADAPTERS, *TASK).body.jaxpr
    products = [
        eqn.outvars[0].aval.size
        for eqn in tracing.walk(program)
        if tracing.has_matmuls(eqn) and "jaxpr" not in eqn.params
    ]
    assert max(products) < WIDTH * WIDTH
    assert worst_error(*(jax.jit(jax.grad(f))(ADAPTERS, *TASK) for f in (task_loss, by_hand([loss], 1)))) < 1e-9


@pytest.mark.parametrize(
    "use",
    [lambda w: w / jnp.linalg.norm(w, axis=0), lambda w: w.astype("float32").astype(w.dtype)],
    ids=["normalised", "rounded"],
)
def test_a_merged_adapter_that_is_needed_whole_is_formed(use):
    def loss(params, x, key):
        return jnp.sin(x @ use(FROZEN[0] + params["a"][0] @ params["b"][0])).sum()

    assert (
        worst_error(*(jax.jit(jax.grad(f))(ADAPTERS, *TASK) for f in (meta.maml(loss, 0.2), by_hand([loss], 1))))
        < 1e-12
    )
