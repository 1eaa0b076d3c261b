import itertools
import json
import os
import subprocess
import sys

import jax
import pytest

from dam_jax import meta
from experiments import common
from experiments.speed import contenders, depth, h100, jax_peer, long_context, mlp, modelled, points, precision, report
from experiments.speed.jobs import catalogue, gpu, running
from experiments.speed.jobs import report as jobs_report
from experiments.speed.jobs.catalogue import Job
from experiments.speed.points import Point
from tests.experiments.helpers import RESULTS_PAGES, ROOT, experiment
from tests.meta import helpers


@pytest.mark.slow
def test_the_sweep_writes_its_json_its_plot_and_its_table(tmp_path):
    printed = experiment("speed", "--preset", "tiny", "--out", tmp_path)
    ((name, point),) = json.loads((tmp_path / "speed_tiny.json").read_text())["points"].items()
    assert list(point) == ["auto", "jax_scan"] and len(point["jax_scan"]["seconds"]) == 2
    assert point["jax_scan"]["grad_norm"] == pytest.approx(point["auto"]["grad_norm"], rel=1e-4)
    assert "| 1 | an MLP | 4 | 1 | 16 | 1 |" in printed
    assert name == "mlp:4x1x16:1" and (tmp_path / "speed_tiny.png").read_bytes().startswith(b"\x89PNG")


def test_factoring_saves_three_of_twelve_passes():
    point = Point("mlp", tasks=2, sentences=1, tokens=2)
    one_pass = 2 * (2 * 2 * 2) * mlp.DEPTH * mlp.WIDTH**2
    plain, ours = (contenders.prepare(name, point).facts["flop"] / one_pass for name in ("jax_scan", "factored"))
    # The first layer's input needs no cotangent, which spares a quarter of six passes, or of five.
    assert (plain, ours) == pytest.approx((12 - 6 / 4, 9 - 5 / 4), abs=0.05)


@pytest.mark.parametrize("differentiate", [jax.value_and_grad, jax_peer.forward_over_reverse])
@pytest.mark.parametrize("steps", [2, 7])
@pytest.mark.usefixtures("float64")
def test_the_jax_peer_gives_our_gradient(steps, differentiate):
    def without_dropout(loss):
        return lambda params, batch, key: loss(params, batch, helpers.KEY)

    losses = type("Losses", (), {"rec": without_dropout(helpers.mlp), "style": without_dropout(helpers.other_mlp)})
    arguments = helpers.mlp_params(), helpers.normal(4, 5), helpers.normal(3, 5), helpers.KEY
    both = jax_peer.daml(losses, 0.2, steps, differentiate), meta.daml(losses.rec, losses.style, 0.2, steps)
    assert helpers.worst_error(*(jax.jit(jax.grad(task_loss))(*arguments) for task_loss in both)) < 1e-9


def test_a_rival_is_compared_with_our_time_in_its_own_rounds():
    assert report.slowdown({"seconds": [6, 8, 70], "auto_seconds": [2, 4, 5]}) == 2


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_the_gpu_preset_checks_gradients_with_few_packages_and_times_nothing_on_a_cpu(tmp_path):
    (tmp_path / "missing").mkdir()
    for name in ("sentencex", "pydantic", "tokenizers", "jaxtyping", "sklearn", "typer"):
        (tmp_path / "missing" / f"{name}.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "missing")}

    def run(*words):
        return subprocess.run([sys.executable, "-m", *words], cwd=ROOT, env=environment, capture_output=True, text=True)

    done = run("experiments.speed", "--preset", "gpu", "--out", str(tmp_path))
    assert done.returncode == 1 and "sees no accelerator" in done.stderr and done.stdout.count("passed") == 3
    assert "seconds" in run("experiments.speed.jobs.worker", "ours", "tiny:all:sgd:2:8:1:float32:maml").stdout


@pytest.mark.slow
def test_a_job_that_failed_is_tried_again_and_one_that_ran_is_not(tmp_path):
    job, path = Job("tiny", tokens=8), tmp_path / "jobs.json"
    kept = {"seconds": [7.0], "compile_seconds": 1, "norm": 1e9, "peak_bytes": 0, "matmul_peak": 1e9}
    common.save(path, {"machine": {}, "jobs": {job.name: {"ours": {"failed": "a crash"}, "jax_unrolled": kept}}})
    result = running.run([job], 1, path, False, 10, ["ours", "jax_unrolled"])
    assert result == common.load(path) and result["jobs"][job.name]["jax_unrolled"] == kept
    assert len(result["jobs"][job.name]["ours"]["seconds"]) in (5, 20)  # the more, the shorter a step
    assert "gave a result of another norm" in jobs_report.tables(result)


def test_a_draw_follows_its_seed_and_covers_every_model_and_interface():
    first, again, other = (list(itertools.islice(catalogue.drawn(seed), 12)) for seed in (1, 1, 2))
    assert first == again != other and [Job.named(job.name) for job in first] == first
    assert len({job.model for job in first}) == 5 and len({job.interface for job in first}) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "peers"),
    [
        ("tiny:lora:adam:2:8:2:float32:learner", ("jax_task_by_task", "torch_func")),
        ("tiny:last:sgd:1:8:7:float32:attribute", ("jax_mixflow", "torch_autograd")),
    ],
)
def test_a_jobs_peers_give_our_result(job, peers):
    pytest.importorskip("torch")
    from experiments.speed.jobs import in_jax, in_torch

    job = Job.named(job)
    ours, by_hand = (in_jax.run(name, job, jax.jit).norm for name in ("ours", peers[0]))
    assert (by_hand, in_torch.run(peers[1], job).norm) == pytest.approx((ours, ours), rel=1e-4)


def test_operands_are_rounded_as_an_accelerator_rounds_them():
    x, stack = (helpers.normal(*shape).astype("float32") for shape in ((4, 5), (3, 5, 5)))

    def layers(x, stack, narrow=lambda x: x):
        return jax.lax.scan(lambda h, w: (narrow(h) @ narrow(w), None), x, stack)[0]

    expected = layers(x, stack, lambda x: jax.lax.reduce_precision(x, 8, 7))
    assert (
        helpers.worst_error(precision.imitating(layers, 7)(x, stack), expected)
        < 1e-6
        < 1e-3
        < helpers.worst_error(expected, layers(x, stack))
    )
    assert helpers.worst_error(precision.imitating(layers, 23)(x, stack), layers(x, stack)) < 1e-6


HLO = """
%sliced (stack: f32[4,1000,750], at: s32[]) -> f32[1,1000,750] {
  %stack = f32[4,1000,750]{2,1,0} parameter(0)
  %at = s32[] parameter(1)
  ROOT %part = f32[1,1000,750]{2,1,0} dynamic-slice(%stack, %at, %at, %at), dynamic_slice_sizes={1,1000,750}
}
%body (stack: f32[4,1000,750]) -> f32[10000,10000] {
  %stack = f32[4,1000,750]{2,1,0} parameter(0)
  %at = s32[] constant(0)
  %x = f32[10000,1950]{1,0} constant({...})
  %copy = f32[1,1000,750]{2,1,0} fusion(%stack, %at), kind=kLoop, calls=%sliced
  ROOT %y = (f32[10000,10000]{1,0}, s8[8]{0}) custom-call(%x, %x), cublas {"lhs_contracting_dimensions":["1"]}
}
ENTRY %main (stack: f32[4,1000,750]) -> f32[] {
  %stack = f32[4,1000,750]{2,1,0} parameter(0)
  ROOT %loop = f32[] while(%stack), condition=%more, body=%body, backend_config={"known_trip_count":{"n":"10"}}
}
"""


def test_the_model_of_an_h100_counts_a_slice_by_its_bytes_and_a_product_by_its_arithmetic():
    found = h100.model(HLO)
    assert (found["kernels"], found["flop"]) == (20, 10 * 390e9)
    assert found["modelled_ms_by_kind"] == {"copies": 0.02, "products": 10.0}


def test_the_page_shows_the_stored_results():
    def stored(name):
        return common.load(common.RESULTS / f"{name}.json")

    (draw,) = common.RESULTS.glob("speed_jobs_*.json")
    tables = [
        report.against_hand_written(stored("speed_examples")["points"]),
        report.tables(stored("speed_cpu"), points.PRESETS["cpu"]),
        modelled.table(stored("speed_h100-model")),
        long_context.table(stored("long_context")),
        precision.table(stored("precision")["rows"]),
        depth.table(stored("speed_depth")),
        gpu.table(stored("speed_gpu")),
        jobs_report.tables(stored(draw.stem)),
    ]
    assert [table for table in tables if table not in RESULTS_PAGES] == []
