"""A folder never gives one call the result of another, and a passing error costs it nothing."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from dam_jax import meta, training
from dam_jax.errors import InputError

KEY, START = jax.random.key(0), np.zeros((3, 3), "float32")
ROWS = np.cos(np.arange(96, dtype="float32")).reshape(32, 3)
BATCHES, SGD = list(np.arange(32).reshape(8, 4)), optax.sgd(0.5)


def weighted(weights=1.0):
    weights = jnp.ones(32) * weights
    return lambda w, rows, key: weights[rows] * -jax.nn.log_softmax(jnp.asarray(ROWS)[rows] @ w)[:, 1]


def train(folder, losses=None, optimizer=SGD, batches=BATCHES, steps=8, **options):
    gradient = jax.value_and_grad(lambda *given: (losses or weighted())(*given).mean())
    return training.train(
        gradient, START, lambda n: (batches[n],), KEY, optimizer=optimizer, steps=steps, folder=folder, **options
    )


def attribute(folder, losses=None, optimizer=SGD, batches=BATCHES, label=0):
    def measure(w):
        return jax.nn.log_softmax(ROWS[0] @ w)[label]

    return training.attribute(
        losses or weighted(), START, batches, measure, KEY, optimizer=optimizer, folder=folder
    ).scores


def clipped(norm):
    return optax.chain(optax.clip_by_global_norm(norm), SGD)


@pytest.mark.parametrize("call", [train, attribute])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("losses", weighted(), weighted(np.arange(32) != 20)),
        ("batches", BATCHES, [*BATCHES[:5], BATCHES[0], *BATCHES[6:]]),
        ("optimizer", clipped(1.0), clipped(0.1)),
        ("optimizer", *(optax.MultiSteps(optax.sgd(rate), 4) for rate in (0.5, 0.05))),
        ("optimizer", *(optax.sgd(optax.piecewise_constant_schedule(0.5, {step: 0.1})) for step in (4, 7))),
    ],
)
def test_a_change_that_the_first_step_does_not_show_is_refused(tmp_path, call, name, first, second):
    found = call(tmp_path, **{name: first})
    record = (tmp_path / "training.json").read_bytes()
    with pytest.raises(InputError, match="holds another run"):
        call(tmp_path, **{name: second})
    assert (tmp_path / "training.json").read_bytes() == record
    np.testing.assert_array_equal(call(tmp_path, **{name: first}), found)


def test_measures_that_are_alike_before_training_are_told_apart(tmp_path):
    attribute(tmp_path)
    with pytest.raises(InputError, match="its measure"):
        attribute(tmp_path, label=2)


@pytest.mark.parametrize("call", [train, attribute])
def test_another_device_may_round_otherwise_but_not_change_the_loss(tmp_path, call):
    found = call(tmp_path)
    with meta.target("h100"):
        with pytest.raises(InputError, match="holds another run"):
            call(tmp_path, weighted(1.5))
        np.testing.assert_array_equal(call(tmp_path, weighted(1.004)), found)


def test_a_meta_gradient_has_the_same_digest_in_every_process():
    program = """
import jax, optax
from dam_jax import meta, models
from dam_jax.models import language
from dam_jax.runs import host_arrays
from dam_kernels.jaxprs import digests

model = models.load("llama-tiny")
rows = jax.tree.map(lambda leaf: leaf[:, None], language.encode(model, ["soup", "tea"], 8))
for options in ({"inner_lr": 0.1, "method": "factored"}, {"inner_optimizer": optax.adam(0.1), "steps": 3}):
    step = meta.value_and_grad(meta.maml(language.loss(model), **options))
    print(digests.of(jax.make_jaxpr(step)(model.params, rows, rows, jax.random.key(0)), host_arrays.checksum))
"""
    options = {"capture_output": True, "text": True, "check": True, "cwd": Path(__file__).parents[2]}
    first, second = (
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, **options).stdout
        for seed in "12"
    )
    assert first == second and len(set(first.split())) == 2


@pytest.mark.parametrize("error", [MemoryError(), PermissionError("denied"), ValueError("UNAVAILABLE: timed out")])
def test_an_error_that_may_pass_sets_no_checkpoint_aside(tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    train(tmp_path, steps=4, checkpoint_every=2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="left as it is"):
        patch.setattr(ocp.Checkpointer, "restore", fail)
        train(tmp_path)
    logged = {}
    train(tmp_path, log=logged.__setitem__)
    assert list(logged) == [5, 6, 7, 8]


def test_a_resumed_run_holds_no_more_arrays_than_a_fresh_one(tmp_path):
    def count(*_):
        gc.collect()
        counts.append(len({each.unsafe_buffer_pointer() for each in jax.live_arrays() if each.shape == START.shape}))

    counts = []
    for steps in (1, 2):
        train(tmp_path, optimizer=optax.adam(0.1), steps=steps, log=count)
    assert counts[1] <= counts[0]
