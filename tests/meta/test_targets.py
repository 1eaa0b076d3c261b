"""Choices follow the target device, need only shapes, and never change the gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from dam_jax import meta
from dam_jax.meta.engine import cost_model, probes, targets
from dam_jax.meta.engine.policies import Choice, Schedule
from dam_jax.style import Settings
from dam_jax.tools import bench
from dam_kernels.jaxprs import footprint, tracing
from tests.meta.cases import CASES
from tests.meta.helpers import KEY, normal, worst_error
from tests.meta.test_tasks import one_by_one

SUPPORT, QUERY = normal(3, 4, 5), normal(3, 3, 5)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def deep(stack, x, key, wrap=lambda layer: layer):
    return jnp.mean(lax.scan(wrap(lambda h, w: (jnp.tanh(h @ w), None)), x, stack)[0] ** 2)


def scan_lengths(function, *arguments):
    jaxpr = tracing.trace(function, *arguments).body.jaxpr
    return {eqn.params["length"] for eqn in tracing.walk(jaxpr) if eqn.primitive.name == "scan"}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "steps", "options"),
    [
        ("scan_over_layers", 2, {"inner_lr": 0.3, "method": "factored", "momentum": 0.5, "clip_norm": 0.4}),
        ("scan_over_layers", 2, {"inner_optimizer": optax.adam(0.05, eps_root=1e-8)}),
        ("scan_over_layers", 5, {"inner_lr": 0.3, "method": "factored", "memory_budget": 2**20}),
        ("remat_in_scan", 4, {"inner_lr": 0.3, "method": "factored", "memory_budget": 0}),
        ("time_within_layers", 1, {"inner_lr": 0.3, "method": "factored"}),
        ("layers_within_time", 1, {"inner_lr": 0.3, "method": "factored"}),
    ],
)
def test_unrolled_layers_keep_the_gradient(name, steps, options):
    case = CASES[name]
    fast = meta.daml(case.loss, lambda *a: case.loss(*a) ** 2, steps=steps, **options)
    plain = meta.daml(case.loss, lambda *a: case.loss(*a) ** 2, steps=steps, **options | {"method": "autodiff"})
    step, arguments = jax.jit(meta.value_and_grad(fast)), (case.params, SUPPORT, QUERY, KEY)
    with meta.target("h100"):
        actual, lengths = step(*arguments), scan_lengths(step, *arguments)
    assert worst_error(actual, one_by_one(plain, *arguments[:3])) < 1e-9
    if name.endswith(("scan", "over_layers")):
        assert len(case.params["stack"]) not in lengths


@pytest.mark.usefixtures("float64")
def test_materialised_steps_in_microbatches_keep_the_gradient_of_unrolled_layers():
    case = CASES["scan_over_layers"]
    folding = probes.Overrides(choose=lambda works, _: Choice(Schedule(1, materialise_every=2), frozenset(works)))
    step = meta.value_and_grad(meta.maml(case.loss, 0.3, 4), tasks_per_pass=2)
    with meta.target("tpu-v5e"), probes.overrides(folding):
        actual = jax.jit(step)(case.params, SUPPORT, QUERY, KEY)
    expected = one_by_one(meta.maml(case.loss, 0.3, 4, method="autodiff"), case.params, SUPPORT, QUERY)
    assert worst_error(actual, expected) < 1e-9


@pytest.mark.usefixtures("float64")
def test_a_long_loop_with_padded_checkpoints_keeps_the_gradient_of_unrolled_layers():
    arguments = normal(7, 5, 5), SUPPORT, QUERY, KEY
    step = jax.jit(meta.value_and_grad(meta.maml(deep, steps=23, inner_optimizer=optax.sgd(0.01), memory_budget=0)))
    with meta.target("h100"):
        program = tracing.trace(step, *arguments)
        actual = step(*arguments)
        assert "cond" in str(program.body.jaxpr) and 7 not in scan_lengths(step, *arguments)
    with meta.target("cpu"):
        assert worst_error(actual, step(*arguments)) < 1e-9


@pytest.mark.parametrize("budget", [None, 2**30])
def test_an_accelerator_splits_the_weights_once_and_makes_no_other_stack(budget):
    arguments = shaped(7, 64, 64), shaped(2, 4, 64), shaped(2, 4, 64), KEY
    step = jax.jit(meta.value_and_grad(meta.maml(deep, 0.1, 5, method="factored", memory_budget=budget)))
    with meta.target("cpu"):
        assert 7 in scan_lengths(step, *arguments)
    with meta.target("h100"):  # the same jitted function, so the target is in its cache's key
        eqns = tracing.walk(tracing.without_dead_code(step, *arguments).body.jaxpr)
        stacking = [eqn.primitive.name for eqn in eqns if any({7, 64} <= {*var.aval.shape} for var in eqn.outvars)]
    assert stacking == ["jit", "concatenate"]


def test_layers_stay_in_a_scan_where_a_second_copy_of_the_weights_would_not_fit():
    step = meta.value_and_grad(meta.maml(deep, 0.1))
    with meta.target("tpu-v5e"):
        assert 13 in scan_lengths(step, shaped(13, 8192, 8192), shaped(1, 4, 8192), shaped(1, 4, 8192), KEY)


def test_a_checkpointed_layer_is_still_rematerialised_once_it_is_unrolled():
    loss = functools.partial(deep, wrap=functools.partial(jax.checkpoint, prevent_cse=False))
    step = jax.jit(meta.value_and_grad(lambda stack, x, _, key: loss(stack, x, key)))
    with meta.target("h100"):
        jaxpr = tracing.trace(step, shaped(3, 8, 8), shaped(2, 4, 8), None, KEY).body.jaxpr
    names = [eqn.primitive.name for eqn in tracing.walk(jaxpr)]
    assert "scan" not in names and names.count("optimization_barrier") == 3


def test_explain_needs_only_shapes_and_follows_the_targets_unit_costs():
    task_loss, x = meta.maml(lambda w, x, key: jnp.tanh(x @ w).mean(), 0.1), shaped(900, 2048)

    def way(precision):
        with meta.target("h100"), jax.default_matmul_precision(precision):
            return meta.explain(task_loss, shaped(2048, 2048), x, x, KEY)[""][0]

    assert (way("high"), way("highest")) == ("factored", "dense")  # slow matmuls make copies cheap


def test_unit_costs_come_from_the_data_sheet():
    with meta.target("h100"):
        assert (
            cost_model.unit_costs().copy == pytest.approx(48 * 495e12 / 2 / 3.35e12)
            and not cost_model.unit_costs().patches
        )
    with pytest.raises(ValueError, match="one of cpu, t4"):
        meta.target("h1000")


@pytest.mark.parametrize(
    ("platform", "kind", "name"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "h100"),
        ("gpu", "NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("gpu", "NVIDIA A10G", "NVIDIA A10G"),
        ("tpu", "TPU v5 lite", "tpu-v5e"),
        ("tpu", "TPU v5", "tpu-v5p"),
    ],
)
def test_a_local_device_is_recognised_and_keeps_its_own_memory(platform, kind, name):
    assert targets.describe(platform, kind, 123)[:3] == (name, platform, 123)


@pytest.mark.parametrize(("steps", "rows"), [(1, 512), (16, 128)])
def test_the_estimate_is_near_the_compilers_memory_and_a_microbatch_keeps_its_limit(steps, rows):
    arguments = shaped(12, 2048, 2048), shaped(8, rows, 2048), shaped(8, rows, 2048), KEY
    task_loss = meta.maml(deep, 1e-2, steps)
    with meta.target("cpu"):
        found = meta.estimate(task_loss, *arguments, methods=["auto"])["auto"]
        one = meta.estimate(task_loss, *arguments, methods=["auto"], tasks_per_pass=1)["auto"]
        compiled = jax.jit(meta.value_and_grad(task_loss)).lower(*arguments).compile()
    assert 1 / 1.5 < found["temp_bytes"] / compiled.memory_analysis().temp_size_in_bytes < 1.5
    assert found["temp_bytes"] <= max(one["temp_bytes"], 1.1 * targets.TARGETS["cpu"].pass_bytes)
    with meta.target("h200"):
        assert (
            meta.estimate(task_loss, *arguments, methods=["auto"])["auto"]["tasks_per_pass"] > found["tasks_per_pass"]
        )


def test_the_estimate_counts_nine_forward_passes_factored_and_twelve_dense():
    found = meta.estimate(meta.maml(deep, 0.1), shaped(8, 1024, 1024), shaped(3, 2, 1024), shaped(3, 2, 1024), KEY)
    one_pass = 2 * 3 * 2 * 8 * 1024**2
    assert [found[name]["flops"] / one_pass for name in ("factored", "autodiff")] == pytest.approx([9, 12], abs=0.1)


def test_flop_counts_every_iteration_of_a_scan():
    traced = tracing.trace(deep, np.ones((5, 3, 3)), np.ones((2, 3)), None)
    assert footprint.flop(traced.body.jaxpr) == 5 * 2 * 2 * 3 * 3


def test_benchmark_refuses_shapes():
    with pytest.raises(TypeError, match="benchmark needs real arrays"):
        meta.benchmark(meta.maml(deep, 0.1), shaped(2, 4, 4), shaped(2, 3, 4), shaped(2, 3, 4), KEY)


@pytest.mark.parametrize(("platform", "target"), [("tpu", "tpu-v5e"), ("cuda", "h100")])
@pytest.mark.parametrize(("model", "steps"), [("t5-tiny", 1), ("conv4", 2), ("stream", 16)])
def test_the_main_steps_lower_for_accelerators(platform, target, model, steps):
    work = bench.workload(model, Settings(tasks=2, inner_steps=steps), tokens=8)
    with meta.target(target), jax.default_matmul_precision(Settings().precision):
        exported = jax.export.export(jax.jit(meta.value_and_grad(work.task_loss)), platforms=[platform])(
            *work.arguments
        )
    assert exported.platforms == (platform,) and "stablehlo.dot_general" in exported.mlir_module()
    assert ("stablehlo.convolution" in exported.mlir_module()) == (model == "conv4")
