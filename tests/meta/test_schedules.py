"""However the steps are laid out, in several scans or materialised in chunks, the derivatives are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dam_jax import meta
from dam_jax.meta.engine import probes
from dam_jax.meta.engine.policies import Choice, Schedule
from dam_kernels.scans import deferral
from tests.meta.cases import CASES
from tests.meta.helpers import KEY, mlp, mlp_params, normal, worst_error

pytestmark = pytest.mark.usefixtures("float64")


def laid_out(schedule):
    return probes.overrides(probes.Overrides(choose=lambda works, _: Choice(schedule, frozenset(works))))


@pytest.mark.parametrize(
    ("name", "steps", "schedule"),
    [
        ("dropout", 5, Schedule(4)),
        ("dropout", 5, Schedule(1, materialise_every=2)),
        ("tied_with_repeated_ids", 4, Schedule(1, materialise_every=2)),
        ("scan_over_layers", 4, Schedule(2)),
    ],
)
@pytest.mark.slow
def test_daml_over_tasks(name, steps, schedule):
    case = CASES[name]
    losses = (lambda p, x, key: case.loss(p, x, key)), (lambda p, x, key: case.loss(p, x[::-1] // 2, key) ** 2)
    support, query = (np.stack([batch, batch[::-1]]) for batch in (case.support, case.query))

    def gradient(method):
        def task_loss(params, support, query, key, rate):
            options = {"weight_decay": 0.1, "clip_norm": 0.5, "method": method}
            return meta.daml(*losses, lambda step: rate * 0.9 ** step.astype(float), steps, **options)(
                params, support, query, key
            )

        return jax.jit(meta.value_and_grad(task_loss, (0, 4)))(case.params, support, query, KEY, 0.3)

    with laid_out(schedule):
        actual = gradient("auto")
    assert worst_error(actual, gradient("autodiff")) < 1e-9


@pytest.mark.parametrize("schedule", [Schedule(1), Schedule(1, materialise_every=2)])
@pytest.mark.slow
def test_third_order_with_the_query_after_each_step(schedule):
    def curvature(method):
        def value(params):
            learner = meta.learner(mlp, 0.2, method=method)
            _, info = learner.run(learner.init(params), normal(4, 4, 5), KEY, query=normal(3, 5))
            return info.query_losses.sum()

        return jax.jit(lambda p: jax.jvp(jax.grad(value), (p,), (p,)))(mlp_params())

    with laid_out(schedule):
        actual = curvature("auto")
    assert worst_error(actual, curvature("autodiff")) < 1e-9


def test_a_state_that_only_the_data_moves_needs_no_derivative():
    def loss(params, total, x, key):
        scale = 1 + lax.nextafter(total, total)  # which has no derivative
        return mlp(params, x / scale, key), total + (x**2).mean()

    def gradient(method):
        learner = meta.learner(loss, 0.2, method=method, has_state=True)
        return jax.jit(
            jax.grad(lambda p: learner.run(learner.init(p, jnp.zeros(())), normal(5, 4, 5), KEY)[1][0].sum())
        )

    assert worst_error(*(gradient(method)(mlp_params()) for method in ("factored", "autodiff"))) < 1e-9


@pytest.mark.falls_back
def test_a_rule_that_breaks_gives_way_to_the_plain_scans(monkeypatch, caplog):
    monkeypatch.setattr(deferral, "early_matmuls", None)  # as a change in JAX might
    task = mlp_params(), normal(4, 5), normal(3, 5), KEY
    assert (
        worst_error(*(jax.jit(jax.grad(meta.maml(mlp, 0.2, 5, method=m)))(*task) for m in ("factored", "autodiff")))
        < 1e-9
    )
    assert "keeps no copy of the factors cannot be traced" in caplog.text


def wide_loss(w, x, key):
    return jnp.tanh(x @ w).mean()


def test_the_backward_pass_keeps_the_factors_once_and_writes_the_gradient_outside_the_loop():
    steps, x, w = 12, np.ones((2, 128)), np.ones((128, 128))
    task_loss = meta.maml(wide_loss, 0.1, steps, method="factored")
    with laid_out(Schedule(1)):
        kept = jax.eval_shape(lambda w: jax.vjp(lambda w: task_loss(w, x, x, KEY), w)[1], w)
        scans = [eqn for eqn in jax.make_jaxpr(jax.grad(task_loss))(w, x, x, KEY).eqns if eqn.primitive is lax.scan_p]
    assert max(leaf.size for leaf in jax.tree.leaves(kept) if leaf.shape != w.shape) == steps * x.size
    assert scans and all(var.aval.shape != w.shape for eqn in scans for var in eqn.outvars)


def test_auto_materialises_a_long_loop_and_says_so():
    x, w = np.ones((8, 256)), np.ones((256, 256))
    way, reason = meta.explain(meta.maml(wide_loss, 0.1, 512), w, x, x, KEY)[""]
    assert way == "factored" and "materialised every" in reason
