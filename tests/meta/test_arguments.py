"""Masks, learning rates and leaves mean what a user of Optax or Equinox expects."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dam_jax import meta
from tests.meta.helpers import KEY, factored_leaves, mlp, mlp_params, normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")
X = normal(4, 5, seed=1)


def adapted(**options):
    return meta.adapt(mlp, mlp_params(), X, KEY, **options)


@pytest.mark.parametrize(
    "mask",
    [lambda p: jax.tree.map(lambda leaf: leaf.ndim > 1, p), {"w": 1, "b": 0, "v": np.True_}],
    ids=["function", "numbers"],
)
def test_a_mask_may_be_a_function_or_numbers_and_bounds_decay_and_clipping(mask):
    options = {"inner_lr": 0.2, "weight_decay": 0.3, "clip_norm": 0.1}
    actual, bias = adapted(mask=mask, **options), mlp_params()["b"]
    matrices = {name: mlp_params()[name] for name in "wv"}
    expected = meta.adapt(lambda p, *a: mlp(p | {"b": bias}, *a), matrices, X, KEY, **options)
    assert worst_error(actual, expected | {"b": bias}) < 1e-12


def test_a_mask_function_meant_for_one_leaf_is_refused():
    with pytest.raises(ValueError, match="lets no leaf take a step"):
        adapted(inner_lr=0.2, mask=eqx.is_array)


def test_a_schedule_may_return_a_tree_or_be_a_leaf_of_one():
    rates = jnp.array([0.3, 0.2, 0.1])
    whole = adapted(inner_lr=lambda step: {"w": rates[step], "b": 0.1, "v": rates[step]}, steps=3, method="factored")
    inside = adapted(inner_lr={"w": lambda step: rates[step], "b": 0.1, "v": lambda step: rates[step]}, steps=3)
    assert worst_error(whole, inside) < 1e-12 and worst_error(whole, adapted(inner_lr=0.1, steps=3)) > 1e-3


def test_an_optax_schedule_is_read_as_optax_reads_it():
    schedule = optax.linear_schedule(0.5, 0.0, 4)
    actual = adapted(inner_lr=schedule, steps=6, method="factored")
    assert worst_error(actual, adapted(inner_optimizer=optax.sgd(schedule), steps=6)) < 1e-12


def test_a_learning_rate_that_could_be_per_step_is_refused_and_shows_how_to_say_each():
    def step(rate, steps, params=None):
        params = np.zeros((8, 3)) if params is None else params
        return meta.adapt(
            lambda p, *_: sum(map(jnp.sum, jax.tree.leaves(p))), params, X, KEY, inner_lr=rate, steps=steps
        )

    rates = jnp.array([1.0, 2.0, 4.0])
    with pytest.raises(ValueError, match=r"lambda step: rates\[step\].*lambda step: rates\."):
        step(rates, 3)
    with pytest.raises(ValueError, match=r"does not fit.*rates\[step\]"):
        step(rates[:2], 2)
    np.testing.assert_array_equal(step(lambda k: rates[k], 3)[0], [-7, -7, -7])
    np.testing.assert_array_equal(step(lambda k: rates, 3)[0], [-3, -6, -12])
    np.testing.assert_array_equal(step(rates, 2)[0], [-2, -4, -8])
    step(mlp_params(), 5, mlp_params())  # Meta-SGD, where one leaf happens to have five rows


class Tempered(eqx.Module):
    layers: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    temperature: float


def tempered_loss(net, x, key):
    return ((net.dropout(jax.vmap(net.layers)(x), key=key) / net.temperature - 1) ** 2).mean()


def test_python_numbers_are_constants_in_an_equinox_module_and_leaves_outside():
    net = Tempered(eqx.nn.MLP(5, 2, 6, 1, key=KEY), eqx.nn.Dropout(0.1), 0.5)

    def loss(params, x, key):
        return params["gain"] * tempered_loss(params["net"], x, key)

    params = {"net": net, "gain": 1.0}
    moved = meta.adapt(loss, params, X, KEY, inner_lr=0.1, steps=5)
    assert moved["net"].temperature == 0.5 and moved["net"].dropout.p == 0.1 and moved["gain"] != 1
    methods = meta.explain(meta.maml(loss, 0.1), params, X, X, KEY)
    assert methods["['net'].temperature"] == ("dense", "is a constant of an Equinox module, so never stepped")

    rates = jax.tree.map(lambda _: 0.1, eqx.filter(net, eqx.is_array))  # callable, but no schedule
    task_loss = meta.maml(tempered_loss, rates, 2, method="factored")
    assert len(factored_leaves(task_loss, net, X, X, KEY)) == 2
    _, grads = eqx.filter_jit(meta.value_and_grad(task_loss))(net, X[None], X[None], KEY)
    plain = meta.maml(tempered_loss, 0.1, 2, method="autodiff")
    assert worst_error(grads, eqx.filter_jit(eqx.filter_grad(plain))(net, X, X, jax.random.fold_in(KEY, 0))) < 1e-9


def test_a_fit_of_an_equinox_module_passes_through_jit():
    net, learner = Tempered(eqx.nn.MLP(5, 2, 6, 1, key=KEY), eqx.nn.Dropout(0.1), 0.5), meta.learner(tempered_loss, 0.1)
    fit, _ = jax.jit(learner.run)(learner.init(net), X[None], KEY)
    expected = meta.adapt(tempered_loss, net, X, KEY, inner_lr=0.1)
    assert eqx.tree_equal(learner.params(fit), expected, rtol=1e-12)


@pytest.mark.parametrize("method", ["autodiff", "auto"])
@pytest.mark.parametrize(
    "way", [{"inner_lr": 0.1}, {"inner_lr": 0.1, "clip_norm": 9.0}, {"inner_optimizer": optax.sgd(0.1)}]
)
def test_complex_leaves_descend(way, method):
    def loss(w, target, key):
        return (jnp.abs(w - target) ** 2).sum()

    actual = meta.adapt(loss, np.array([1 + 2j]), 0.0, KEY, steps=3, method=method, **way)
    np.testing.assert_allclose(actual, 0.8**3 * (1 + 2j))
