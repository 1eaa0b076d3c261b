"""Input that would otherwise give a wrong gradient in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec

from dam_jax import meta
from tests.meta.helpers import KEY, mlp, mlp_params, normal

TASK = normal(4, 5, seed=1), normal(3, 5, seed=2), KEY


@pytest.mark.parametrize(
    "schedule",
    [
        lambda rates: lambda step: rates[step],
        lambda rates: {"w": lambda step: jnp.take(rates, step), "b": 0.1, "v": 0.1},
        lambda rates: lambda step: rates[step % 4],
    ],
)
def test_too_few_rates_are_refused_while_tracing(schedule):
    def trace(steps):
        return jax.eval_shape(lambda rates: meta.maml(mlp, schedule(rates), steps)(mlp_params(), *TASK), np.ones(3))

    assert trace(3).shape == ()
    with pytest.raises(ValueError, match="inner_lr looks up an index out of bounds"):
        trace(5)


def test_a_look_up_that_means_to_stop_at_the_last_rate_is_left_alone():
    clipped = meta.maml(mlp, lambda step: jnp.take(jnp.array([0.1]), step, mode="clip"), 2)
    assert jax.jit(clipped)(mlp_params(), *TASK) == pytest.approx(jax.jit(meta.maml(mlp, 0.1, 2))(mlp_params(), *TASK))


@pytest.mark.parametrize("name", ["inner_lr", "inner_optimizer"])
def test_too_few_rates_for_a_traced_count_are_refused_when_the_steps_run(name):
    def schedule(step):
        return jnp.array([0.1, 0.2, 0.3])[step]

    learner = meta.learner(mlp, **{name: schedule if name == "inner_lr" else optax.sgd(schedule)})
    two_steps = jax.jit(jax.vmap(lambda fit: learner.fold(learner.run(fit, TASK[0], KEY, steps=2)[0])))
    fit = two_steps(jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), learner.init(mlp_params())))
    assert fit.count.tolist() == [2, 2]
    with pytest.raises(Exception, match=f"{name} looks up an index out of bounds"):
        jax.block_until_ready(two_steps(fit))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"momentum": 0.9}),
        ({}, {"mask": {"w": True, "b": False, "v": True}}),
        (
            {"mask": {"w": np.arange(5) > 1, "b": True, "v": True}},
            {"mask": {"w": np.arange(5) < 3, "b": True, "v": True}},
        ),
        ({"momentum": 0.9}, {"inner_lr": None, "inner_optimizer": optax.adam(0.1)}),
    ],
)
def test_the_fit_of_a_learner_that_remembers_other_things(first, second):
    fit = meta.learner(mlp, 0.1, **first).init(mlp_params())
    assert jax.eval_shape(lambda: meta.learner(mlp, 0.3, **first).run(fit, TASK[0], KEY, steps=1)[1][0]).shape == (1,)
    with pytest.raises(ValueError, match="fit comes from a learner with another"):
        meta.learner(mlp, **{"inner_lr": 0.1} | second).run(fit, TASK[0], KEY, steps=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: meta.maml(mlp, 0.1, 10**9),
        lambda: meta.implicit_maml(mlp, 0.1, 10**9, proximal=1.0),
        lambda: meta.learner(mlp, 0.1).run(meta.learner(mlp, 0.1).init(mlp_params()), TASK[0], KEY, steps=10**9),
        lambda: meta.maml(mlp, 0.1, 10**6, method="autodiff")(mlp_params(), *TASK),
    ],
)
def test_more_steps_than_could_be_traced(call):
    with pytest.raises(ValueError, match=r"at most 10,000"):
        call()


def averaged(w, x, key):
    return lax.pmean((jnp.tanh(x @ w) ** 2).mean(), "rows")


@pytest.mark.four_devices
@pytest.mark.parametrize("method", ["auto", "autodiff"])
def test_a_mean_over_devices_that_jax_does_not_track(method):
    mesh, rows = jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows")
    specs = {"in_specs": (PartitionSpec(), rows, rows, PartitionSpec()), "out_specs": PartitionSpec()}
    second = meta.daml(lambda w, x, key: (x @ w).sum(), averaged, 0.1, method=method)
    for task_loss in (meta.maml(averaged, 0.1, method=method), second):
        split = jax.shard_map(task_loss, mesh=mesh, check_vma=False, **specs)
        with pytest.raises(ValueError, match="check_vma=True"):
            jax.eval_shape(split, normal(5, 3), TASK[0], TASK[0], KEY)


def test_a_mean_over_a_named_vmap_unless_it_is_only_of_the_data():
    def trace(loss):
        mapped = jax.vmap(meta.maml(loss, 0.1), (None, 0, 0, None), axis_name="rows")
        return jax.eval_shape(mapped, normal(5, 3), TASK[0], TASK[0], KEY)

    assert trace(lambda w, x, key: jnp.tanh((x - lax.pmean(x, "rows")) @ w).sum()).shape == (4,)
    with pytest.raises(ValueError, match="its own rows alone"):
        trace(averaged)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.arange(3) > 0, "first or the last axis"),
        (np.eye(3, dtype=bool), "inner_lr of zero"),
        (np.arange(3), "booleans"),
    ],
)
def test_an_array_as_a_mask_must_clearly_pick_layers(mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        meta.learner(mlp, 0.1, mask=mask).init(np.ones((3, 3)))
