import dataclasses
import re

import jax
import numpy as np
import pytest

from dam_jax import meta, style
from dam_jax.style import stages
from dam_jax.style.baselines import infill
from dam_jax.style.records import Example
from dam_jax.training.precision import of_inner_steps
from tests.style.test_stored_run import STORED


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.slow
def test_every_product_of_a_training_step_has_the_settings_precision(precision):
    model = style.load(STORED)
    model = model.with_settings(dataclasses.replace(model.settings, precision=precision, method="factored"))
    examples = [Example(["pie", "is", "good"], 1), Example(["a", "bad", "egg"], 0)]
    one_task = infill.SYSTEM.batch(model, examples, 0, 24, np.random.default_rng(0), True)
    batch = jax.tree.map(lambda leaf: leaf[None], one_task)
    stage, state = stages.start(stages.META, model, [], 1, 0)
    program = jax.jit(stage.step).lower(state, (batch, batch), jax.random.key(0)).as_text()
    # A product that stands in for a look-up is always exact.
    assert set(re.findall(r"precision = \[(\w+)", program)) == {precision.upper(), "HIGHEST"}


@pytest.mark.parametrize(
    ("target", "method", "setting", "expected"),
    [
        ("h100", "auto", "high", "high"),
        ("h100", "autodiff", "high", "highest"),
        ("h100", "autodiff", "default", "default"),
        ("tpu-v5e", "autodiff", "high", "high"),
    ],
)
def test_dense_matrices_are_kept_from_tf32(target, method, setting, expected):
    task_loss = meta.maml(lambda w, x, key: jax.numpy.tanh(x @ w).mean(), 0.1, method=method)
    w, x = np.ones((256, 256), "float32"), np.ones((2, 4, 256), "float32")
    with meta.target(target):
        assert of_inner_steps(setting, task_loss, w, x, x, jax.random.key(0)) == expected
