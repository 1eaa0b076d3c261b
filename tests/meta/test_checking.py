"""`check` fails on a wrong gradient and only then; `implicit_maml` converges or says that it has not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from dam_jax import meta
from tests.meta.cases import halved_slope
from tests.meta.helpers import KEY, normal, worst_error
from tests.meta.test_dense import equilibrium, settle

CURVATURE = np.array([0.2, 1.0, 3.0, 8.0], np.float32)
BOWL = normal(4), normal(4, seed=1), normal(4, seed=2), KEY


def bowl(w, target, key):
    return (CURVATURE * (w - target) ** 2).sum() / 2


def worst(task_loss, *task, **options):
    return max(meta.check(task_loss, *task, **options).values())


def test_implicit_maml_converges_by_default():
    task_loss = meta.implicit_maml(bowl, 0.05, proximal=1.0)
    w, support, query, _ = BOWL
    expected = jax.grad(lambda w: bowl((CURVATURE * support + w) / (CURVATURE + 1), query, KEY))(w)
    _, grads = jax.jit(meta.value_and_grad(task_loss))(w, support[None], query[None], KEY)
    assert worst_error(grads, expected) < 1e-3
    assert max(jax.jit(task_loss.residuals)(*BOWL)) < 1e-4 and worst(task_loss, *BOWL) < 1e-4
    assert jax.jit(jax.grad(task_loss))(support, support, support, KEY).tolist() == [0] * 4


@pytest.mark.parametrize(("options", "unconverged"), [({"steps": 2}, "descent"), ({"solver_steps": 1}, "solver")])
def test_too_few_steps_show_in_their_own_residual_and_fail_the_check(options, unconverged):
    task_loss = meta.implicit_maml(bowl, 0.05, proximal=1.0, **options)
    residuals = jax.jit(task_loss.residuals)(*BOWL)._asdict()
    assert residuals.pop(unconverged) > 0.05 > 1e-4 > residuals.popitem()[1]
    assert worst(task_loss, *BOWL) > 0.05


def cap(w, target, key):
    """Its curvature cancels the proximal term's, so the linear system has no solution."""
    return -((w - target) ** 2).sum() / 2


@pytest.mark.parametrize(
    ("loss", "options", "search"),
    [(bowl, {"inner_lr": 1.0}, "descent"), (cap, {"inner_lr": 0.05, "steps": 1}, "conjugate gradients")],
)
def test_a_search_that_cannot_converge_is_an_error(loss, options, search):
    with pytest.raises(Exception, match=f"{search} did not converge"):
        jax.block_until_ready(jax.jit(jax.grad(meta.implicit_maml(loss, proximal=1.0, **options)))(*BOWL))


def of(activation):
    return meta.maml(lambda p, x, key: jnp.sin(activation(x @ p["w"] + p["b"]) + 0.3).sum(), 0.2)


TASK = {"w": normal(5, 3), "b": np.zeros(3)}, normal(4, 5) * (np.arange(4) > 0)[:, None], normal(3, 5), KEY


def test_a_wrong_rule_is_found_although_the_reference_shares_it():
    assert worst(of(halved_slope), *TASK, finite_differences=False) < 1e-4 < 0.05 < worst(of(halved_slope), *TASK)


@pytest.mark.parametrize(
    ("activation", "limit"),
    [
        (lambda h: jax.nn.relu(h) - 3 * jnp.abs(h) + jnp.sort(h), 1e-4),
        (lambda h: lax.scan(lambda c, _: (c * lax.stop_gradient(c + 1), None), h, length=2)[0], 1e-4),
        (lambda h: h + jnp.tanh(h.astype("bfloat16")).astype(h.dtype), 0.02),
        (lambda h: lax.scan(lambda c, _: (jnp.tanh(c + h), None), jnp.zeros(h.shape, "float32"), length=2)[0], 1e-4),
    ],
    ids=["on kinks and ties", "stop_gradient", "rounded inside", "only in float32"],
)
def test_no_false_alarm(activation, limit):
    assert worst(of(activation), *TASK) < limit


@pytest.mark.usefixtures("float64")
def test_no_false_alarm_where_a_pool_has_tied_maxima():
    def loss(params, x, key):
        h = lax.conv_general_dilated(x, params["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        pooled = lax.reduce_window(h, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        return ((jnp.tanh(pooled).reshape(len(x), -1) @ params["head"] - 1) ** 2).mean()

    params = {"kernel": np.round(normal(3, 3, 1, 2)) / 4, "head": normal(32) / 4}
    assert worst(meta.maml(loss, 0.1), params, 1.0 * (normal(4, 8, 8, 1) > 0.3), normal(4, 8, 8, 1), KEY) < 1e-9


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_loss_that_plain_jax_cannot_differentiate_twice_is_checked_by_differences():
    task = 0.2 * normal(3, 3), normal(4, 3), normal(4, 3, seed=1), KEY
    assert worst(meta.maml(equilibrium(settle, 0.0, 0.0), 0.2), *task) < 1e-9
    with pytest.raises(ValueError, match="while_loop"):  # with no reference left, it must not pass
        worst(meta.maml(equilibrium(settle, 0.0, 0.0), 0.2), *task, finite_differences=False)


@settings(max_examples=6)
@given(st.sampled_from([1, 30, 100]), st.integers(0, 99))
def test_implicit_maml_under_bad_conditioning(scale, seed):
    def loss(w, batch, key):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2

    xs = normal(2, 20, 4, seed=seed) * [scale, 1, 1, 1]
    support, query = ((x, x @ normal(4, seed=seed)) for x in xs)
    w, hessian = normal(4, seed=seed + 1), xs[0].T @ xs[0] / 20 + np.eye(4)
    solution = np.linalg.solve(hessian, xs[0].T @ support[1] / 20 + w)
    expected = np.linalg.solve(hessian, xs[1].T @ (xs[1] @ solution - query[1]) / 20)
    task_loss = meta.implicit_maml(loss, float(1 / np.linalg.eigvalsh(hessian).max()), proximal=1.0)
    assert worst_error(jax.jit(jax.grad(task_loss))(w, support, query, KEY), expected) < 1e-3


@pytest.mark.usefixtures("float64")
def test_implicit_maml_with_an_asymmetric_hessian():
    halved = jax.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))

    def loss(p, x, key):
        return jnp.mean((halved(jnp.tanh(x @ p["w"])) @ p["v"] - 1) ** 2)

    def unrolled(start, support, query, key):
        def step(p, _):
            return jax.tree.map(
                lambda a, g, b: a - 0.1 * (g + 2 * (a - b)), p, jax.grad(loss)(p, support, key), start
            ), None

        return loss(jax.lax.scan(step, start, length=500)[0], query, key)

    task = {"w": normal(4, 4), "v": normal(4)}, normal(12, 4), normal(12, 4, seed=1), KEY
    assert (
        worst_error(*(jax.jit(jax.grad(f))(*task) for f in (meta.implicit_maml(loss, 0.1, proximal=2.0), unrolled)))
        < 1e-7
    )
