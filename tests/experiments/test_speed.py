import json

import jax
import pytest

from dam_jax import meta
from experiments import common
from experiments.speed import contenders, h100, jax_peer, long_context, mlp, precision, race, report
from experiments.speed.points import Point, Race
from tests.experiments.helpers import RESULTS_PAGES, experiment
from tests.meta import helpers


@pytest.mark.slow
def test_the_sweep_writes_its_json_its_plot_and_its_table(tmp_path):
    printed = experiment("speed", "--preset", "tiny", "--out", tmp_path)
    ((name, point),) = json.loads((tmp_path / "speed_tiny.json").read_text())["points"].items()
    assert list(point) == ["auto", "jax_scan"] and len(point["jax_scan"]["seconds"]) == 2
    assert point["jax_scan"]["grad_norm"] == pytest.approx(point["auto"]["grad_norm"], rel=1e-4)
    assert point["auto"]["kernels"]["all"]["launches"] > 10
    assert name in printed and (tmp_path / "speed_tiny.png").read_bytes().startswith(b"\x89PNG")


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
def test_a_contender_that_sees_no_accelerator_is_not_timed_on_the_cpu():
    found = race.run(Race(Point("mlp"), ("jax_vmap",)), on_accelerator=True)
    assert found == {"auto": {"skipped": "its framework sees no accelerator"}}


def test_operands_are_rounded_as_an_accelerator_rounds_them():
    x, stack = (helpers.normal(*shape).astype("float32") for shape in ((4, 5), (3, 5, 5)))

    def layers(x, stack, narrow=lambda x: x):
        return jax.lax.scan(lambda h, w: (narrow(h) @ narrow(w), None), x, stack)[0]

    imitated = precision.imitating(layers)
    expected = layers(x, stack, lambda x: jax.lax.reduce_precision(x, 8, 7))
    assert (
        helpers.worst_error(imitated(7, x, stack), expected)
        < 1e-6
        < 1e-3
        < helpers.worst_error(expected, layers(x, stack))
    )
    assert helpers.worst_error(imitated(23, x, stack), layers(x, stack)) < 1e-6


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


@pytest.mark.parametrize(
    ("stepping", "peer"), [(("mlps", "adam"), "jax_mixflow"), (("lora", "descent"), "jax_checkpoint")]
)
@pytest.mark.slow
def test_the_decoders_peers_give_our_gradient(stepping, peer):
    point = Point("llama-32", 1, 1, 8, 2, stepping=stepping)
    ours, theirs = (contenders.prepare(name, point, 0.05).step() for name in ("auto", peer))
    assert helpers.worst_error(theirs, ours) < 1e-2


def test_the_pages_show_the_stored_results():
    for name in ("decoder", "examples"):
        assert (
            report.against_hand_written(common.load(common.RESULTS / f"speed_{name}.json")["points"]) in RESULTS_PAGES
        )
    assert long_context.table(common.load(common.RESULTS / "long_context.json")) in RESULTS_PAGES
