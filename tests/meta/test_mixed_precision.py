"""Under bfloat16 the large matmuls of both derivatives stay in it, and small steps survive the rounding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dam_jax import meta
from dam_jax.meta.engine import targets
from dam_kernels import dithering
from dam_kernels.jaxprs.shared_product import shared_product
from experiments.speed import precision
from tests.meta.helpers import KEY, normal, worst_error

NARROW = jnp.bfloat16
WEIGHTS = [jnp.asarray(normal(128, 128, seed=i) / 8, NARROW).astype("float32") for i in range(2)]
ROWS = normal(64, 128).astype("float32")


def loss_in(dtype):
    def loss(layers, x, key):
        for w in layers:
            x = jnp.tanh(jnp.matmul(x.astype(dtype), w.astype(dtype), preferred_element_type="float32"))
        return jnp.mean((x - 1) ** 2)

    return loss


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's kernels")
@pytest.mark.parametrize("options", [{"inner_optimizer": optax.sgd(0.1)}, {"inner_lr": 0.1, "method": "factored"}])
def test_every_matmul_of_both_derivatives_has_bfloat16_operands(options):
    gradient = jax.jit(jax.grad(meta.maml(loss_in(NARROW), steps=2, **options)))
    types = re.findall(
        r"dot_general.*DEFAULT\] : \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)",
        gradient.lower(WEIGHTS, ROWS, ROWS, KEY).as_text(),
    )
    assert len(types) > 3 and set(types) == {("bf16", "bf16")}


def gain(task_loss_at, weights=WEIGHTS):
    """How far steps that are far below a unit in the last place lower the loss."""
    value = jax.jit(lambda weights, rate: task_loss_at(rate)(weights, ROWS, ROWS, KEY))
    return float(value(weights, 0.0) - value(weights, 0.004))


def dense(loss, **options):
    return lambda rate: meta.maml(loss, inner_optimizer=optax.sgd(rate), steps=3, **options)


def in_two_calls(rate):
    learner = meta.learner(loss_in(NARROW), inner_optimizer=optax.sgd(rate))
    return lambda w, s, q, key: learner.evaluate(learner.run(learner.init(w), s, key, steps=3)[0], q, key)


def on_tensor_cores(task_loss_at):
    """On an accelerator the tests ask for the highest precision, which would leave nothing to imitate."""
    return lambda rate: jax.default_matmul_precision("default")(precision.imitating(task_loss_at(rate), 7))


@pytest.mark.parametrize(
    ("ours", "plain", "dtype"),
    [
        (dense(loss_in(NARROW)), dense(loss_in(NARROW), method="autodiff"), "float32"),
        (dense(loss_in(NARROW), memory_budget=0), dense(loss_in(NARROW), method="autodiff"), "float32"),
        (in_two_calls, dense(loss_in(NARROW), method="autodiff"), "float32"),
        (dense(loss_in(NARROW)), dense(loss_in(NARROW), method="autodiff"), NARROW),
        (*map(on_tensor_cores, (dense(loss_in("float32")), dense(loss_in("float32"), method="autodiff"))), "float32"),
    ],
    ids=["a cast", "rematerialised", "run and evaluate", "narrow weights", "the device"],
)
def test_small_dense_steps_survive(ours, plain, dtype):
    truth, weights = gain(dense(loss_in("float32"), method="autodiff")), optax.tree.cast(WEIGHTS, dtype)
    assert gain(ours, weights) / truth == pytest.approx(1, abs=0.2) and gain(plain, weights) / truth < 0.4


def test_weights_that_take_no_step_round_as_the_loss_rounds_them():
    weights, loss = [normal(128, 128, seed=i).astype("float32") / 8 for i in range(2)], loss_in(NARROW)
    unmoved = jax.jit(dense(loss)(0.0))(weights, ROWS, ROWS, KEY)
    assert unmoved == pytest.approx(float(jax.jit(loss)(weights, ROWS, KEY)), rel=1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="plans for a device that is not there")
def test_a_cpu_that_plans_for_tensor_cores_dithers_nothing():
    gradient = jax.jit(jax.grad(dense(loss_in("float32"))(0.004)))
    with meta.target("h100"):
        planned = gradient(WEIGHTS, ROWS, ROWS, KEY)
    assert worst_error(planned, gradient(WEIGHTS, ROWS, ROWS, KEY)) < 1e-5


def test_dithering_keeps_what_is_exact_or_not_finite():
    values = jnp.array([0.0, -0.0, 1.5, -3.0, np.inf, -np.inf, np.nan], "float32")
    np.testing.assert_array_equal(dithering.downcast(values, NARROW).astype("float32"), values)


@pytest.mark.parametrize(
    ("kind", "capability", "name", "bits"),
    [
        ("Tesla T4", "7.5", "t4", 23),
        ("Quadro RTX 6000", "7.5", "Quadro RTX 6000", 23),
        ("NVIDIA L4", "8.9", "l4", 10),
        ("NVIDIA L40S", "8.9", "NVIDIA L40S", 10),
        ("NVIDIA B200", "10.0", "b200", 10),
    ],
)
def test_only_a_gpu_from_ampere_on_rounds_to_tf32(kind, capability, name, bits):
    found = targets.describe("gpu", kind, None, capability)
    assert (found.name, found.mantissa_bits("high"), found.mantissa_bits("highest")) == (name, bits, 23)


@settings(max_examples=20)
@given(*[st.sampled_from([1, 3, 32, 33, 160])] * 3, st.booleans(), st.booleans(), st.sampled_from([NARROW, "float32"]))
def test_a_bfloat16_matmul_of_any_shape_and_its_gradient(count, width, outputs, axis, is_stacked, dtype):
    rows, matrix = (
        jnp.asarray(normal(*[2] * is_stacked, n, width, seed=i), NARROW) for i, n in enumerate((count, outputs))
    )

    def ours(rows, matrix):
        return shared_product(rows, matrix if axis else matrix.mT, int(axis), None, dtype, int(is_stacked))

    def both(function, *operands):
        result, pull_back = jax.vjp(function, *operands)
        return optax.tree.cast((result, pull_back(result)), "float32")

    expected = both(lambda rows, matrix: rows @ matrix.mT, *optax.tree.cast((rows, matrix), "float32"))
    assert worst_error(jax.jit(lambda *operands: both(ours, *operands))(rows, matrix), expected) < 0.03
