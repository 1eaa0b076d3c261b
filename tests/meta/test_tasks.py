"""Many tasks give one gradient, however they are split over microbatches and devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Jaxpr
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from dam_jax import meta
from dam_jax.meta.engine import task_batching
from dam_kernels.scans import lean_scans
from tests.meta.cases import CASES
from tests.meta.helpers import KEY, clip_gradient, factored_leaves, mlp, mlp_params, normal, other_mlp, worst_error

pytestmark = pytest.mark.usefixtures("float64")
SUPPORT, QUERY = normal(7, 4, 5), normal(7, 3, 5)


def mesh(kind=AxisType.Auto):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    return jax.make_mesh((4,), ("any_name",), (kind,))


def one_by_one(task_loss, params, support, query):
    single = jax.jit(jax.value_and_grad(task_loss))
    each = [single(params, s, q, jax.random.fold_in(KEY, t)) for t, (s, q) in enumerate(zip(support, query))]
    return jax.tree.map(lambda *leaves: np.mean(leaves, 0), *each)


@pytest.mark.parametrize(
    ("kind", "max_microbatch", "tasks"),
    [(None, None, 7), (None, 3, 7), (AxisType.Auto, None, 7), (AxisType.Auto, 1, 7), (AxisType.Explicit, None, 3)],
)
def test_microbatches_and_devices_keep_the_gradient_the_keys_and_the_order(kind, max_microbatch, tasks):
    def with_key(loss):
        return lambda p, x, key, gain: (loss(p, gain * x, key), jax.random.key_data(key))

    task_loss = meta.daml(with_key(mlp), with_key(other_mlp), 0.2, method="factored", has_aux=True)
    step = meta.value_and_grad(task_loss, has_aux=True, mesh=kind and mesh(kind), tasks_per_pass=max_microbatch)
    support, query = SUPPORT[:tasks], QUERY[:tasks]
    (value, info), grads = jax.jit(step)(mlp_params(), support, query, KEY, 2.0)
    expected = one_by_one(meta.daml(mlp, other_mlp, 0.2, method="autodiff"), mlp_params(), 2 * support, 2 * query)
    assert worst_error((value, grads), expected) < 1e-9
    keys = [jax.random.key_data(jax.random.fold_in(jax.random.fold_in(KEY, t), 1)) for t in range(tasks)]
    np.testing.assert_array_equal(info.query_aux[0], keys)


@pytest.mark.parametrize("devices", [False, True])
@pytest.mark.parametrize("name", ["scan_over_layers", "remat_in_scan", "linen_rnn", "custom_vjp", "cond"])
def test_scans_and_custom_rules(name, devices):
    case = CASES[name]
    fast, plain = (meta.daml(case.loss, case.loss, 0.3, method=method) for method in ("factored", "autodiff"))
    actual = jax.jit(meta.value_and_grad(fast, mesh=mesh() if devices else None))(case.params, SUPPORT, QUERY, KEY)
    assert worst_error(actual, one_by_one(plain, case.params, SUPPORT, QUERY)) < 1e-9


@pytest.mark.parametrize("way", [{"inner_lr": 0.1}, {"inner_optimizer": optax.adam(0.05)}], ids=["sgd", "adam"])
def test_long_inner_loops_in_microbatches(way):
    fast, plain = (meta.maml(mlp, steps=6, method=method, **way) for method in ("factored", "autodiff"))
    actual = jax.jit(meta.value_and_grad(fast, tasks_per_pass=4))(mlp_params(), SUPPORT, QUERY, KEY)
    assert worst_error(actual, one_by_one(plain, mlp_params(), SUPPORT, QUERY)) < 1e-9


def mean_by_python_loop(task_loss):
    def mean(params, support, query, key, *extra):
        tasks = enumerate(zip(support, query))
        return sum(task_loss(params, s, q, jax.random.fold_in(key, t), *extra) for t, (s, q) in tasks) / len(support)

    return mean


@pytest.mark.parametrize(("devices", "max_microbatch"), [(False, None), (False, 2), (True, None)])
def test_argnums_reaches_data_and_extra(devices, max_microbatch):
    def task_loss(params, support, query, key, rate, gain):
        return meta.maml(mlp, rate, method="factored")(params, gain["of"] * support, query, key)

    arguments = mlp_params(), SUPPORT[:3], QUERY[:3], KEY, 0.2, {"of": normal(5)}
    step = meta.value_and_grad(
        task_loss, (-1, 1, 2, 4), mesh=mesh() if devices else None, tasks_per_pass=max_microbatch
    )
    expected = jax.jit(jax.value_and_grad(mean_by_python_loop(task_loss), (5, 1, 2, 4)))(*arguments)
    assert worst_error(jax.jit(step)(*arguments), expected) < 1e-9


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_every_type_of_key_gives_a_task_its_own_bits(impl):
    task_loss, arguments = meta.maml(mlp, 0.2), (mlp_params(), SUPPORT[:3], QUERY[:3], jax.random.key(1, impl=impl))
    expected = jax.jit(jax.value_and_grad(mean_by_python_loop(task_loss)))(*arguments)
    for max_microbatch in (None, 2):
        actual = jax.jit(meta.value_and_grad(task_loss, tasks_per_pass=max_microbatch))(*arguments)
        assert worst_error(actual, expected) < 1e-9


@jax.custom_vjp
def shift_gradient(x):
    return x


shift_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent + 0.01,))


@pytest.mark.parametrize(("devices", "max_microbatch"), [(False, None), (False, 2), (True, None)])
@pytest.mark.parametrize("place", ["shared", "own"])
def test_a_nonlinear_backward_rule_sees_each_task_alone_and_no_padding(place, devices, max_microbatch):
    def task_loss(p, x, query, key):
        bias = clip_gradient(p["b"]) if place == "shared" else p["b"]
        return jnp.sin(shift_gradient(x @ p["w"]) + bias).sum()

    arguments = mlp_params(), SUPPORT[:3], QUERY[:3], KEY
    step = meta.value_and_grad(task_loss, mesh=mesh() if devices else None, tasks_per_pass=max_microbatch)
    assert worst_error(jax.jit(step)(*arguments), jax.value_and_grad(mean_by_python_loop(task_loss))(*arguments)) < 1e-9


@pytest.mark.falls_back
def test_a_rewrite_that_breaks_gives_way_to_plain_differentiation(monkeypatch, caplog):
    monkeypatch.setattr(lean_scans, "_summands", None)  # as a change in JAX might
    case = CASES["scan_over_layers"]
    task_loss = meta.maml(case.loss, 0.3)
    actual = jax.jit(meta.value_and_grad(task_loss))(case.params, SUPPORT, QUERY, KEY)
    assert "the rewrite of scans cannot be traced" in caplog.text
    assert worst_error(actual, one_by_one(task_loss, case.params, SUPPORT, QUERY)) < 1e-9


def test_gradients_are_reduced_once():
    step = jax.jit(meta.value_and_grad(meta.maml(mlp, 0.2, 2), mesh=mesh(), tasks_per_pass=1))
    compiled = step.lower(mlp_params(), SUPPORT, QUERY, KEY).compile().as_text()
    assert len(re.findall(r" all-reduce(?:-start)?\(", compiled)) == 1


def test_tasks_that_do_not_fit_are_split_unasked(monkeypatch):
    arguments = mlp_params(), normal(16, 64, 5), normal(16, 64, 5, seed=1), KEY

    def compiled():
        return jax.jit(meta.value_and_grad(meta.maml(mlp, 0.2))).lower(*arguments).compile()

    whole = compiled()
    monkeypatch.setattr(task_batching, "_microbatch_bytes", lambda weights: 1)
    split = compiled()
    assert split.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes / 4
    assert worst_error(split(*arguments), whole(*arguments)) < 1e-9


@pytest.mark.parametrize("method", ["autodiff", "factored"])
@pytest.mark.parametrize(("name", "steps"), [("dropout", 2), ("dropout", 5), ("scan_over_layers", 1)])
def test_inside_a_users_own_shard_map(name, steps, method):
    case = CASES[name]
    task_loss = meta.maml(case.loss, 0.2, steps, method=method)

    @functools.partial(jax.shard_map, mesh=mesh(), in_specs=(P(), P("any_name"), P("any_name")), out_specs=P())
    def mean_loss(params, support, query):
        task = params, support[0], query[0], jax.random.fold_in(KEY, lax.axis_index("any_name"))
        assert factored_leaves(task_loss, *task) == (case.factored if method == "factored" else set())
        return lax.pmean(task_loss(*task), "any_name")

    actual = jax.jit(jax.value_and_grad(mean_loss))(case.params, SUPPORT[:4], QUERY[:4])
    plain = meta.maml(case.loss, 0.2, steps, method="autodiff")
    assert worst_error(actual, one_by_one(plain, case.params, SUPPORT[:4], QUERY[:4])) < 1e-9


def test_stacked_losses_inside_a_users_own_shard_map():
    case = CASES["scan_over_layers"]
    losses = (lambda p, x, key: case.loss(p, x[0], key)), (lambda p, x, key: case.loss(p, x[1], key) ** 2)
    fast, plain = (meta.daml(*losses, 0.2, 2, method=method) for method in ("factored", "autodiff"))

    @functools.partial(jax.shard_map, mesh=mesh(), in_specs=(P(), P("any_name"), P("any_name")), out_specs=P())
    def mean_loss(params, support, query):
        return lax.pmean(fast(params, *jax.tree.map(lambda leaf: leaf[0], (support, query)), KEY), "any_name")

    batches = (SUPPORT[:4], 2 * SUPPORT[:4]), (QUERY[:4], -QUERY[:4])
    actual = jax.jit(jax.value_and_grad(mean_loss))(case.params, *batches)
    assert worst_error(actual, jax.jit(meta.value_and_grad(plain))(case.params, *batches, KEY)) < 1e-9


def test_one_task_whose_loss_averages_over_devices_takes_the_dense_step():
    def loss(params, x, key):
        return jnp.sin(x @ params["w"]).mean()

    spread = meta.maml(lambda *a: lax.pmean(loss(*a), "any_name"), 0.5, method="factored")
    sharded = jax.shard_map(spread, mesh=mesh(), in_specs=(P(), P("any_name"), P("any_name"), P()), out_specs=P())
    arguments = {"w": normal(5, 6)}, normal(8, 5), normal(4, 5), KEY
    assert worst_error(jax.jit(jax.grad(sharded))(*arguments), jax.grad(meta.maml(loss, 0.5))(*arguments)) < 1e-9


def test_one_loss_may_average_over_devices_while_the_other_does_not():
    def loss(params, x, key):
        return jnp.sin(x @ params["w"]).mean()

    def gradient(method):
        task_loss = meta.daml(loss, lambda *a: lax.pmean(loss(*a) ** 2, "any_name"), 0.5, 2, method=method)

        @functools.partial(jax.shard_map, mesh=mesh(), in_specs=(P(), P("any_name"), P("any_name")), out_specs=P())
        def mean_loss(*task):
            return lax.pmean(task_loss(*task, KEY), "any_name")

        return jax.jit(jax.grad(mean_loss))({"w": normal(5, 6)}, normal(8, 5), normal(4, 5))

    assert worst_error(gradient("factored"), gradient("autodiff")) < 1e-9


@pytest.mark.four_devices
def test_inside_a_users_own_pmap():
    step = meta.value_and_grad(meta.maml(mlp, 0.2))
    support, query = SUPPORT[:6].reshape(2, 3, 4, 5), QUERY[:6].reshape(2, 3, 3, 5)
    actual = jax.pmap(step, in_axes=(None, 0, 0, None))(mlp_params(), support, query, KEY)
    expected = one_by_one(meta.maml(mlp, 0.2, method="autodiff"), mlp_params(), support[1], query[1])
    assert worst_error(jax.tree.map(lambda leaf: leaf[1], actual), expected) < 1e-9


def test_any_function_of_a_task_with_integer_leaves_and_no_jit():
    def learned(params, support, query, key):
        return meta.maml(mlp, params["rate"])(params["model"], support, query, key)

    params = {"model": mlp_params(), "rate": 0.2}
    value, grads = meta.value_and_grad(learned)(params | {"count": np.arange(3)}, SUPPORT, QUERY, KEY)
    np.testing.assert_array_equal(grads.pop("count"), [0, 0, 0])
    assert worst_error((value, grads), one_by_one(learned, params, SUPPORT, QUERY)) < 1e-9


@pytest.mark.falls_back
@pytest.mark.four_devices
def test_mistakes_are_named():
    task_loss = meta.maml(mlp, 0.2)
    with pytest.raises(ValueError, match="one leading task axis"):
        meta.value_and_grad(task_loss)(mlp_params(), SUPPORT, QUERY[:2], KEY)
    with pytest.raises(TypeError, match="has_aux"):
        meta.value_and_grad(task_loss, has_aux=True)(mlp_params(), SUPPORT, QUERY, KEY)
    for argnums, message in [(3, "names the key"), (4, "4 arguments"), ((), "argnums must name")]:
        with pytest.raises(ValueError, match=message):
            meta.value_and_grad(task_loss, argnums)(mlp_params(), SUPPORT, QUERY, KEY)
    with pytest.raises(ValueError, match="more than one axis needs task_axis"):
        meta.value_and_grad(task_loss, mesh=jax.make_mesh((2, 2), ("a", "b")))
    with pytest.raises(ValueError, match="not among the mesh's axes"):
        meta.value_and_grad(task_loss, mesh=mesh(), task_axis="tasks")
    with pytest.raises(ValueError, match="which was not given"):
        meta.value_and_grad(task_loss, task_axis="tasks")


def test_tracing_prints_no_jaxpr(monkeypatch):
    """JAX calls `str` on a callable object that it transforms, and a real model's jaxpr takes seconds to print."""
    printed = []
    monkeypatch.setattr(Jaxpr, "pretty_print", lambda self, **options: printed.append(self) or "")
    step = meta.value_and_grad(meta.daml(mlp, other_mlp, 0.2, method="factored"))
    jax.eval_shape(step, mlp_params(), SUPPORT, QUERY, KEY)
    assert not printed
