import json

import jax
import jax.numpy as jnp
import pytest

from dam_jax import meta
from experiments import bfloat16
from experiments.speed import contenders, jax_peer, mlp, report
from experiments.speed.points import Point
from tests.experiments.helpers import experiment, in_process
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


def test_flop_counts_every_iteration_of_a_scan():
    def layers(x, stack):
        return jax.lax.scan(lambda h, w: (h @ w, None), x, stack)[0]

    traced = jax.make_jaxpr(layers)(jnp.ones((2, 3)), jnp.ones((5, 3, 3)))
    assert contenders.count_flop(getattr(traced, "jaxpr", traced)) == 5 * 2 * 2 * 3 * 3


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
def test_bfloat16_is_set_against_float32(tmp_path, monkeypatch):
    quick_to_compile = [("float32", "first_order"), ("bfloat16", "first_order")]
    monkeypatch.setattr(bfloat16, "WAYS", quick_to_compile)
    in_process("bfloat16", f"--model t5-tiny --out {tmp_path}")
    rows = json.loads((tmp_path / "bfloat16.json").read_text())["rows"]
    assert [row["weights"] for row in rows] == ["float32", "rounded"]
    assert all(0 < row["gradient_error"] < 0.5 for row in rows)
