import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dam_jax.errors import Diverged
from dam_jax.training import loop


def noisy_step(state, batch, key):
    weight = 0.9 * state["weight"] + batch.mean() + jax.random.normal(key)
    return {"weight": weight}, {"loss": weight}


def train(folder, batch_at=lambda step: np.full(2, step, "float32"), step=noisy_step):
    return loop.train(loop.Stage("only", 7, step, batch_at), {"weight": jnp.zeros(())}, jax.random.key(0), folder, 2)


def logged(folder):
    return [
        (entry["step"], entry["loss"]) for entry in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    ]


def test_a_non_finite_loss_stops_the_run_and_resuming_repeats_a_clean_one(tmp_path):
    clean, broken = tmp_path / "clean", tmp_path / "broken"
    expected = train(clean)
    with pytest.raises(Diverged, match="loss is nan at step 6 of only; the checkpoint of step 4 is kept"):
        train(broken, lambda step: np.full(2, np.nan if step == 5 else step, "float32"))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "on')
    asked = []
    assert train(broken, lambda step: asked.append(step) or np.full(2, step, "float32")) == expected
    assert min(asked) == 4
    assert logged(broken) == logged(clean) and [step for step, _ in logged(clean)] == list(range(1, 8))


def test_one_trace_per_batch_shape_and_none_for_a_finished_stage(tmp_path):
    traced = []

    def step(state, batch, key):
        traced.append(batch.shape)
        return noisy_step(state, batch, key)

    first = train(tmp_path, lambda step: np.ones(1 + step % 2, "float32"), step)
    assert train(tmp_path, step=lambda *arguments: step(*arguments)) == first
    assert traced == [(1,), (2,)]
