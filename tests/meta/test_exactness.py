"""In float64: finite differences = autodiff = factored = auto, and first_order is none of them."""

import jax
import numpy as np
import pytest

from dam_jax import meta
from tests.meta.cases import CASES
from tests.meta.helpers import (
    KEY,
    check,
    factored_leaves,
    finite_difference_error,
    mlp,
    mlp_params,
    normal,
    other_mlp,
    worst_error,
)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_maml(name, steps):
    check(lambda method: meta.maml(CASES[name].loss, 0.3, steps, method=method), CASES[name])


@pytest.mark.parametrize(
    ("name", "steps"),
    [("dropout", 1), ("dropout", 3), ("dropout", 7), ("ids_unchecked", 3), ("tied_with_repeated_ids", 5)],
)
def test_daml(name, steps):
    case = CASES[name]
    check(lambda method: meta.daml(case.loss, lambda *a: case.loss(*a) ** 2, 0.3, steps, method=method), case)


@pytest.mark.parametrize("steps", [1, 3])
def test_learned_rates_and_closed_over_tracers(steps):
    # Five tokens of width five: broadcasting would hide a per-element rate applied to the factors.
    batches = normal(5, 5, seed=1), normal(5, 5, seed=2), KEY
    everything = {"model": mlp_params(), "gain": 1.3, "rates": {"w": 0.3 + normal(5, 6) / 9, "v": 0.2, "b": 0.1}}

    def objective(everything, method):
        def loss(params, x, key):
            return mlp(params, everything["gain"] * x, key)

        return meta.daml(loss, other_mlp, everything["rates"], steps, method=method)

    def gradient(method):
        return jax.jit(jax.value_and_grad(lambda e: objective(e, method)(e["model"], *batches)))

    expected = gradient("autodiff")(everything)
    assert factored_leaves(objective(everything, "factored"), mlp_params(), *batches) == {"v"}
    assert worst_error(gradient("factored")(everything), expected) < 1e-9
    assert worst_error(gradient("auto")(everything), expected) < 1e-9
    assert finite_difference_error(gradient("autodiff"), everything, expected[1]) < 1e-6


@pytest.mark.parametrize("mapped", [jax.vmap, pytest.param(jax.pmap, marks=pytest.mark.four_devices)])
@pytest.mark.parametrize("name", ["dropout", "tied_with_repeated_ids", "scan_over_layers"])
@pytest.mark.slow
def test_under_vmap_and_pmap(name, mapped):
    case = CASES[name]
    support, query = (np.stack([batch, batch[::-1] // 2]) for batch in (case.support, case.query))

    def gradient(method):
        return jax.grad(meta.maml(case.loss, 0.3, 2, method=method))

    actual = mapped(gradient("factored"), in_axes=(None, 0, 0, None))(case.params, support, query, KEY)
    expected = jax.jit(jax.vmap(gradient("autodiff"), (None, 0, 0, None)))(case.params, support, query, KEY)
    assert worst_error(actual, expected) < 1e-9


def test_forward_mode_and_third_order():
    def curvature(method):
        gradient = jax.grad(meta.maml(mlp, 0.3, method=method))
        params = mlp_params()
        return jax.jit(lambda: jax.jvp(lambda p: gradient(p, normal(4, 5), normal(3, 5), KEY), (params,), (params,)))()

    assert worst_error(curvature("factored"), curvature("autodiff")) < 1e-9
